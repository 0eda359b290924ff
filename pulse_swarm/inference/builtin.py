"""The built-in engine: continuous batching over a transformers model, drawing by Gumbel-max with keyed noise.

The noise depends only on (seed, sample, position, token). So a job gives the same tokens however it is batched, and
a trainer can replay a rollout node's work on other hardware.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence

import torch

from pulse_swarm.inference.engine import generate, noise_keys
from pulse_swarm.inference.running_batch import RunningBatch, Sample
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion, SamplingJob


def sample(policy: Policy, job: SamplingJob, raise_if_cancelled: Callable[[], None] = lambda: None) -> list[Completion]:
    """Returns a job's completions: those of the first prompt, then of the second, and so on."""
    return generate(BuiltinEngine(policy, raise_if_cancelled), job)


class BuiltinEngine:
    """An `InferenceEngine` that schedules groups, first come first served, into a batch that keeps running."""

    max_length = math.inf

    def __init__(self, policy: Policy, raise_if_cancelled: Callable[[], None] = lambda: None) -> None:
        self._policy, self._raise_if_cancelled = policy, raise_if_cancelled
        self.stop_tokens = policy.stop_tokens
        self._jobs: dict[int, list[Sample]] = {}
        self._waiting: deque[list[Sample]] = deque()  # each list has one prompt, and tokens of one length
        self._batch: RunningBatch | None = None

    @property
    def max_samples(self) -> int:
        return self._policy.limits.samples

    def problem_with(self, sequences: Sequence[Sequence[int]], new_tokens: int) -> str | None:
        return self._policy.problem_with(sequences, new_tokens)

    def add(self, number: int, job: SamplingJob) -> None:
        keys, size = noise_keys(job).tolist(), job.samples_per_prompt
        samples = self._jobs[number] = [Sample(job, job.prompts[n // size], key) for n, key in enumerate(keys)]
        self._waiting.extend(samples[start : start + size] for start in range(0, len(samples), size))

    def abort(self, number: int) -> None:
        for each in self._jobs.pop(number, ()):
            each.is_finished = each.is_aborted = True
        self._waiting = deque(group for group in self._waiting if not group[0].is_finished)
        self._retire()

    @torch.inference_mode()
    def step(self) -> dict[int, list[Completion]]:
        """Prefills the groups that have room, and decodes. After any error, the jobs can still go on."""
        self._policy.limits.run_sampling(self._advance)
        done = [number for number, samples in self._jobs.items() if all(each.is_finished for each in samples)]
        return {number: [each.completion() for each in self._jobs.pop(number)] for number in done}

    def flush_prefix_cache(self) -> None:
        self._preempt()

    def _advance(self) -> None:
        try:
            self._admit()
            self._retire()
            if self._batch and self._batch.samples:
                self._batch.decode()
                self._retire()
        except BaseException:
            self._preempt()
            raise

    def _admit(self) -> None:
        """Moves waiting groups into the batch. Only one that is larger than the whole batch is split."""
        if not self._waiting:
            return
        if self._batch and not self._batch.samples and not self._batch.admits(self._waiting[0][0]):
            self._batch = None
        batch = self._batch = self._batch or RunningBatch(self._policy, self._waiting[0][0], self._raise_if_cancelled)
        room, admitted = self._policy.limits.samples - len(batch.samples), list[Sample]()
        if not batch.samples and len(self._waiting[0]) > room:
            group = self._waiting.popleft()
            self._waiting.extendleft([group[room:], group[:room]])
        while self._waiting and len(admitted) + len(self._waiting[0]) <= room and batch.admits(self._waiting[0][0]):
            admitted += self._waiting.popleft()
        if admitted:
            batch.prefill(admitted)

    def _retire(self) -> None:
        """Takes finished samples out of the batch, and queues those that need other rotary frequencies."""
        if self._batch:
            self._waiting.extend([each] for each in self._batch.retire())
            if not (self._batch.samples or self._batch.has_prefixes):
                self._batch = None  # which frees the KV cache

    def _preempt(self) -> None:
        """Frees the KV cache. The samples keep their tokens, and are prefilled again."""
        if self._batch:
            self._waiting.extendleft([each] for each in reversed(self._batch.samples) if not each.is_finished)
            self._batch = None
