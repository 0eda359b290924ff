"""The terms of the GRPO objective and its variants, as TRL's `GRPOTrainer` defines them."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group, rewards_in, without_nan

ADVANTAGE_EPSILON = 1e-4
MAX_LOG_RATIO = 20  # keeps infinity out of the gradient


class TokenLosses(NamedTuple):
    """Each token's loss, and whether its ratio was clipped from below or from above. All are [tokens]."""

    losses: Tensor
    clipped_low: Tensor
    clipped_high: Tensor


def advantages(groups: Sequence[Group], scale: str = "group") -> list[list[float]]:
    """Returns each reward less its group's mean, over the deviation of the group or the batch, or unscaled.

    A completion without a reward gets 0, and affects no other.
    """

    def of(group: Group) -> list[float]:
        if not group.has_signal:
            return [0.0] * len(group.rewards)
        known = without_nan(group.rewards)
        divisor = 1.0 if scale == "none" else (batch_deviation or stdev(known)) + ADVANTAGE_EPSILON
        return [(reward - fmean(known)) / divisor if reward in known else 0.0 for reward in group.rewards]

    batch_deviation = stdev(rewards) if scale == "batch" and len(rewards := rewards_in(groups)) > 1 else None
    return list(map(of, groups))


def token_weights(lengths: Sequence[int], settings: GrpoSettings) -> list[float]:
    """Returns the weight of a token's loss in each of a batch's completions. A masked one has the length 0."""
    match settings.loss_type:
        case "grpo":
            return [length and 1 / (length * len(lengths)) for length in lengths]
        case "dr_grpo":
            tokens = len(lengths) * settings.max_completion_length
        case _:
            tokens = sum(lengths)
    return [length and 1 / tokens for length in lengths]


def policy_losses(logprobs: Tensor, log_ratio: Tensor, advantage: Tensor, settings: GrpoSettings) -> TokenLosses:
    """Returns the clipped policy loss, from the log importance ratios of the trainer over the sampler."""
    ratio, is_good = log_ratio.clamp(max=MAX_LOG_RATIO).exp(), advantage > 0
    if settings.loss_type == "cispo":
        losses = -ratio.detach().clamp(max=settings.epsilon_high) * advantage * logprobs
        return TokenLosses(losses, torch.zeros_like(is_good), is_good & (ratio > settings.epsilon_high))
    low, high = 1 - settings.epsilon, 1 + settings.epsilon_high
    # Without `delta` a bad token's loss is unbounded, and one false log-prob would rule the step.
    clipped = torch.where(is_good, ratio.clamp(max=high), ratio.clamp(low, max(settings.delta, high)))
    return TokenLosses(-advantage * clipped, (advantage < 0) & (ratio < low), is_good & (ratio > high))


def kl_estimates(log_ratio: Tensor) -> Tensor:
    """Returns Schulman's estimate of KL(p, q) from each log(q / p) of tokens that p has drawn."""
    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1


def kl_penalties(logprobs: Tensor, reference: Tensor, log_ratio: Tensor, settings: GrpoSettings) -> Tensor:
    """Returns the KL from the reference model, corrected for who drew the tokens by a ratio that `delta` caps."""
    return kl_estimates(reference - logprobs) * log_ratio.clamp(max=MAX_LOG_RATIO).exp().clamp(max=settings.delta)
