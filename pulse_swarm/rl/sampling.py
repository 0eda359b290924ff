"""Batched sampling with a KV cache, by Gumbel-max with keyed noise.

The noise depends only on (seed, sample, position, token). So a job gives the same tokens however it is batched, and
a trainer can replay a rollout node's work on other hardware.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pulse_kernels.splitmix import splitmix
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Completion, SamplingJob

MAX_BATCH_ROWS = 256


@torch.inference_mode()
def sample(policy: Policy, job: SamplingJob, check_in: Callable[[], None] = lambda: None) -> list[Completion]:
    """The completions of the first prompt, then of the second, and so on. `check_in` may raise to stop the work."""
    prompts_per_batch = max(1, MAX_BATCH_ROWS // job.samples_per_prompt)
    completions = []
    for first in range(0, len(job.prompts), prompts_per_batch):
        completions += _sample_batch(policy, job, first, first + prompts_per_batch, check_in)
    return completions


def gumbel_noise(seed: int, samples: Tensor, position: int, vocabulary_size: int) -> Tensor:
    """Standard Gumbel noise, [samples, vocabulary], for the samples with these numbers."""
    tokens = torch.arange(vocabulary_size, device=samples.device)
    return noise_at(seed, samples, torch.full_like(samples, position), tokens)


def noise_at(seed: int, samples: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """For each of n draws, the noise of some tokens. `samples` and `positions` are [n], and `tokens` [k] or [n, k]."""
    keys = splitmix(splitmix(torch.full_like(samples, seed), samples), positions)
    bits = splitmix(keys[:, None], tokens)
    uniform = ((bits & (2**23 - 1)).float() + 0.5) * 2.0**-23  # exact in FP32, and never 0 or 1
    return uniform.log_().neg_().log_().neg_()


def _sample_batch(
    policy: Policy, job: SamplingJob, first: int, last: int, check_in: Callable[[], None]
) -> list[Completion]:
    prompts = job.prompts[first:last]
    stops = torch.tensor(sorted(policy.stop_tokens), dtype=torch.long, device=policy.device)
    rows = torch.arange(len(prompts) * job.samples_per_prompt, device=policy.device)  # those still running
    tokens = rows.new_zeros(len(rows), job.max_tokens)
    log_probs = torch.zeros(tokens.shape, device=policy.device)
    lengths = torch.zeros_like(rows)

    # Samples with the same tokens so far share one row of the cache; `branch` says which.
    logits, context = policy.read_prompts(prompts)
    branch = rows // job.samples_per_prompt
    for position in range(job.max_tokens):
        check_in()
        scores = (logits[:, 0] / job.temperature).log_softmax(dim=-1)[branch]
        noise = gumbel_noise(job.seed, rows + first * job.samples_per_prompt, position, scores.shape[1])
        picks = (scores + noise).argmax(dim=-1)
        tokens[rows, position] = picks
        log_probs[rows, position] = scores.gather(1, picks[:, None])[:, 0]
        lengths[rows] += 1

        running = ~torch.isin(picks, stops)
        if position + 1 == job.max_tokens or not running.any():
            break
        rows = rows[running]
        forks, branch = torch.stack([branch, picks], dim=1)[running].unique(dim=0, return_inverse=True)
        context.select(forks[:, 0])
        logits = policy.extend(context, forks[:, 1:])

    return [
        Completion(tokens=row_tokens[:length], log_probs=row_log_probs[:length])
        for row_tokens, row_log_probs, length in zip(tokens.tolist(), log_probs.tolist(), lengths.tolist(), strict=True)
    ]
