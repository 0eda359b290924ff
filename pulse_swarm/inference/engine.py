"""The interfaces of an inference engine and of its weights."""

from collections.abc import Sequence
from typing import IO, Protocol

import torch
from torch import Tensor

from pulse_kernels.inference import sample_keys
from pulse_swarm.protocol.sampling import Completion, SamplingJob


class InferenceEngine(Protocol):
    """Generates the completions of many jobs at once, in a running batch. It knows nothing of rewards or peers.

    One thread calls its methods. Its weights change only while it has no job.
    """

    @property
    def stop_tokens(self) -> frozenset[int]: ...

    @property
    def max_samples(self) -> int:
        """How many samples it decodes at once. More would only wait. Any thread may read it."""

    @property
    def max_length(self) -> float:
        """The most tokens that it has room for in one sequence, which may be fewer than the model's context."""

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        """Returns why the model cannot read these sequences and add `new_tokens` to each, if it cannot. Any thread."""

    def add(self, number: int, job: SamplingJob) -> None:
        """Queues a job under a number that no other unfinished job has."""

    def abort(self, number: int) -> None:
        """Drops a job, unless it has finished. It works after any error of `step`."""

    def step(self) -> dict[int, list[Completion]]:
        """Decodes for a moment, and returns the jobs that have finished, by number, each with its groups end to end.

        Raises `NotFiniteError` if the log-probs are NaN, and `CorruptStateError` if it has lost its weights.
        """

    def flush_prefix_cache(self) -> None:
        """Forgets the KV cache of finished jobs. It must be called before the weights change."""


class RolloutWeights(Protocol):
    """The weights that a rollout node's engine computes with, which patches move from commit to commit."""

    def reset(self) -> None:
        """Goes back to the base model, from any state."""

    def apply(self, patch: bytes, result_hash: str) -> None:
        """Applies a patch that leads to `result_hash`, or raises `PatchError` and changes nothing.

        It may also raise `CorruptStateError`, which calls for a `reset`.
        """

    def weights_hash(self) -> str:
        """Hashes what the engine computes with now."""

    def write_weights(self, file: IO[bytes]) -> None:
        """Writes the patch from the base model to these weights."""


def noise_keys(job: SamplingJob) -> Tensor:
    """Returns the key of the noise with which each of a job's samples must be drawn."""
    return sample_keys(job.seed, torch.arange(job.first_sample, job.first_sample + job.samples))


def generate(engine: InferenceEngine, *jobs: SamplingJob) -> list[Completion]:
    """Runs jobs on an engine that has no other, and returns their completions end to end."""
    finished: dict[int, list[Completion]] = {}
    try:
        for number, job in enumerate(jobs):
            engine.add(number, job)
        while len(finished) < len(jobs):
            finished |= engine.step()
    finally:
        for number in set(range(len(jobs))) - finished.keys():
            engine.abort(number)
    return [completion for number in range(len(jobs)) for completion in finished[number]]
