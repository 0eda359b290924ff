"""Batched sampling with a KV cache, by Gumbel-max with keyed noise.

The noise depends only on (seed, sample, position, token). So a job gives the same tokens however it is batched, and
a trainer can replay a rollout node's work on other hardware.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pulse_kernels.splitmix import splitmix
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.rl.policy import Policy

_NOISE_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 24}  # at a time; on a CPU, what stays in the cache


@torch.inference_mode()
def sample(policy: Policy, job: SamplingJob, check_in: Callable[[], None] = lambda: None) -> list[Completion]:
    """The completions of the first prompt, then of the second, and so on. `check_in` may raise to stop the work."""
    completions: list[Completion] = []
    numbers = range(len(job.prompts) * job.samples_per_prompt)
    while rest := numbers[len(completions) :]:
        completions += policy.budget.sampling(partial(_sample_some, policy, job, rest, check_in))
    return completions


def draw(table: Tensor, places: Tensor, seed: int, samples: Tensor, positions: Tensor) -> Tensor:
    """The winning token of each of n draws. `places` has each one's row in `table`, which holds log-probs."""
    tokens = torch.arange(table.shape[1], device=table.device)
    size = max(1, _NOISE_ELEMENTS[table.device.type] // len(tokens))
    pieces = zip(*(column.split(size) for column in (places, samples, positions)), strict=True)
    return torch.cat([(table[at] + noise_at(seed, who, when, tokens)).argmax(dim=1) for at, who, when in pieces])


def noise_at(seed: int, samples: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Gumbel noise of some tokens in n draws. `samples` and `positions` are [n], and `tokens` [k] or [n, k]."""
    keys = splitmix(splitmix(torch.full_like(samples, seed), samples), positions)
    bits = splitmix(keys[:, None], tokens)
    uniform = ((bits & (2**23 - 1)).float() + 0.5) * 2.0**-23  # exact in FP32, and never 0 or 1
    return uniform.log_().neg_().log_().neg_()


def _sample_some(policy: Policy, job: SamplingJob, numbers: range, check_in: Callable[[], None]) -> list[Completion]:
    """The first of the samples with these numbers, as many as the budget allows."""
    numbers, size = numbers[: policy.budget.samples], job.samples_per_prompt
    stops = torch.tensor(sorted(policy.stop_tokens), dtype=torch.long, device=policy.device)
    rows = torch.arange(len(numbers), device=policy.device)  # those still running
    tokens = rows.new_zeros(len(rows), job.max_tokens)
    log_probs = torch.zeros(tokens.shape, device=policy.device)
    lengths = torch.zeros_like(rows)

    # Samples with the same tokens so far share one row of the cache; `branch` says which.
    reading = policy.reading_logits()
    logits = reading.begin(job.prompts[numbers[0] // size : numbers[-1] // size + 1])
    branch = (rows + numbers[0]) // size - numbers[0] // size
    for position in range(job.max_tokens):
        check_in()
        table = (logits[:, 0] / job.temperature).log_softmax(dim=-1)
        picks = draw(table, branch, job.seed, rows + numbers[0], torch.full_like(rows, position))
        tokens[rows, position] = picks
        log_probs[rows, position] = table[branch, picks]
        lengths[rows] += 1

        running = ~torch.isin(picks, stops)
        if position + 1 == job.max_tokens or not running.any():
            break
        rows = rows[running]
        forks, branch = torch.stack([branch, picks], dim=1)[running].unique(dim=0, return_inverse=True)
        reading.select(forks[:, 0])
        logits = reading.extend(forks[:, 1:])

    return [
        Completion(tokens=row_tokens[:length], log_probs=row_log_probs[:length])
        for row_tokens, row_log_probs, length in zip(tokens.tolist(), log_probs.tolist(), lengths.tolist(), strict=True)
    ]
