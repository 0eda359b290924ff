"""Batched sampling with a KV cache, by Gumbel-max with keyed noise.

The noise depends only on (seed, sample, position, token). So a job gives the same tokens however it is batched, and
a trainer can replay a rollout node's work on other hardware.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pulse_kernels.splitmix import splitmix
from pulse_swarm.errors import NotFiniteError
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion, SamplingJob

_NOISE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}  # at a time; on a CPU, what stays in the cache


@torch.inference_mode()
def sample(policy: Policy, job: SamplingJob, raise_if_cancelled: Callable[[], None] = lambda: None) -> list[Completion]:
    """Returns a job's completions: those of the first prompt, then of the second, and so on."""
    completions: list[Completion] = []
    numbers = range(len(job.prompts) * job.samples_per_prompt)
    while rest := numbers[len(completions) :]:
        completions += policy.limits.run_sampling(partial(_sample_some, policy, job, rest, raise_if_cancelled))
    return completions


def draw(table: Tensor, places: Tensor, seed: int, samples: Tensor, positions: Tensor) -> Tensor:
    """Returns the winning token of each of n draws. `places` has each one's row in `table`, which holds log-probs."""
    tokens = torch.arange(table.shape[1], device=table.device)
    size = max(1, _NOISE_ELEMENTS[table.device.type] // len(tokens))
    pieces = zip(*(column.split(size) for column in (places, samples, positions)), strict=True)
    return torch.cat([(table[at] + noise_at(seed, who, when, tokens)).argmax(dim=1) for at, who, when in pieces])


def noise_at(seed: int, samples: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Returns tokens' Gumbel noise in n draws. `samples` and `positions` are [n], and `tokens` [k] or [n, k]."""
    keys = splitmix(splitmix(torch.full_like(samples, seed), samples), positions)
    bits = splitmix(keys[:, None], tokens)
    uniform = ((bits & (2**23 - 1)).float() + 0.5) * 2.0**-23  # exact in FP32, and never 0 or 1
    return uniform.log_().neg_().log_().neg_()


def _sample_some(
    policy: Policy, job: SamplingJob, numbers: range, raise_if_cancelled: Callable[[], None]
) -> list[Completion]:
    """Generates the first of the samples with these numbers, as many as the batch limits allow."""
    batch = _Batch(policy, job, numbers[: policy.limits.samples])
    while batch.is_running.any():  # more than once only if rows cross a switch of rotary frequencies
        batch.decode(raise_if_cancelled)
    return batch.completions()


class _Batch:
    """Samples that are drawn together. Each tensor has a row for each of them."""

    def __init__(self, policy: Policy, job: SamplingJob, numbers: range) -> None:
        self._policy, self._job, self._first = policy, job, numbers[0]
        self._prompts = [job.prompts[number // job.samples_per_prompt] for number in numbers]
        self._prompt_lengths = torch.tensor([len(prompt) for prompt in self._prompts], device=policy.device)
        self._tokens = self._prompt_lengths.new_zeros(len(numbers), job.max_tokens)
        self._logprobs = torch.zeros(self._tokens.shape, device=policy.device)
        self._lengths = torch.zeros_like(self._prompt_lengths)
        self.is_running = torch.ones_like(self._lengths, dtype=torch.bool)

    def decode(self, raise_if_cancelled: Callable[[], None]) -> None:
        """Extends the rows that share the shortest one's rotary frequencies, until each ends or outgrows them."""
        policy, job, totals = self._policy, self._job, self._prompt_lengths + self._lengths
        stops = torch.tensor(sorted(policy.stop_tokens), dtype=torch.long, device=policy.device)
        limit = policy.rope.limit(int(totals[self.is_running].min()))
        rows = (self.is_running & (totals <= limit)).nonzero()[:, 0]

        # Samples with the same tokens so far share one row of the cache; `branch` says which.
        decoder = policy.logits_decoder()
        sequences, branch = self._distinct_sequences(rows)
        logits = decoder.prefill(sequences)
        while True:
            raise_if_cancelled()
            positions = self._lengths[rows]
            table = (logits[:, 0] / job.temperature).log_softmax(dim=-1)
            picks = draw(table, branch, job.seed, rows + self._first, positions)
            self._tokens[rows, positions] = picks
            self._logprobs[rows, positions] = table[branch, picks]
            self._lengths[rows] += 1
            self.is_running[rows] = ~torch.isin(picks, stops) & (positions + 1 < job.max_tokens)

            staying = self.is_running[rows] & (self._prompt_lengths[rows] + positions < limit)
            if not staying.any():
                return
            rows = rows[staying]
            forks, branch = torch.stack([branch, picks], dim=1)[staying].unique(dim=0, return_inverse=True)
            decoder.reorder(forks[:, 0])
            logits = decoder.decode(forks[:, 1:])

    def completions(self) -> list[Completion]:
        if not self._logprobs.isfinite().all():
            raise NotFiniteError
        columns = self._tokens.tolist(), self._logprobs.tolist(), self._lengths.tolist()
        return [
            Completion(tokens=tokens[:length], logprobs=logprobs[:length])
            for tokens, logprobs, length in zip(*columns, strict=True)
        ]

    def _distinct_sequences(self, rows: Tensor) -> tuple[list[tuple[int, ...]], Tensor]:
        """Returns the rows' prompts and tokens so far without repeats, and each row's place among those."""
        columns = rows.tolist(), self._tokens[rows].tolist(), self._lengths[rows].tolist()
        sequences = [(*self._prompts[row], *tokens[:length]) for row, tokens, length in zip(*columns, strict=True)]
        places = {sequence: place for place, sequence in enumerate(dict.fromkeys(sequences))}
        return list(places), rows.new_tensor([places[sequence] for sequence in sequences])
