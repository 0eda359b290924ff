"""Keyed Gumbel noise. It depends only on (seed, sample, position, token), so any machine can repeat a draw."""

import torch
from torch import Tensor

from pulse_kernels.splitmix import splitmix

NOISE_BITS = 23
"""A uniform number is so many random bits and a half, over 2 to this power: exact in FP32, and never 0 or 1."""


def sample_keys(seed: int, samples: Tensor) -> Tensor:
    """Returns the noise keys of the samples with these numbers."""
    return splitmix(torch.full_like(samples, seed), samples)


def gumbel_noise(keys: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Returns tokens' noise in n draws, [n, k]. `keys` and `positions` are [n], and `tokens` [k] or [n, k]."""
    bits = splitmix(splitmix(keys, positions)[:, None], tokens)
    uniform: Tensor = ((bits & (2**NOISE_BITS - 1)).float() + 0.5) * 2.0**-NOISE_BITS
    return uniform.log_().neg_().log_().neg_()
