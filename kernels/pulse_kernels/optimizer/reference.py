"""The inner optimizer's storage formats and kernels in plain PyTorch."""

import torch
from torch import Tensor

from pulse_kernels.types import FIRST_ROOT_CODE, ROOT_OFFSET, ROOT_SHIFT, AdamStep


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP32 weights rounded to BF16 as the gate and the hash round them, and what they lack, as int16.

    An even weight is the nearest to 65,537 values, one too many. So the value just below a tie is stored as the tie,
    which is far more common, since `packed` updates are multiples of a power of two.
    """
    weights = master.bfloat16()
    return weights, (master.view(torch.int32) - weights.float().view(torch.int32)).clamp_(max=0x7FFF).short()


def join_master(weights: Tensor, low_bits: Tensor) -> Tensor:
    """Returns the FP32 master weights that `split_master` has split."""
    bits = low_bits.int().add_(weights.float().view(torch.int32))
    return bits.add_((bits & 0x1FFFF).eq_(0x7FFF)).view(torch.float32)


def encode_moments(mean: Tensor, root: Tensor, ratio_unit: float, key: int) -> tuple[Tensor, Tensor]:
    """Rounds Adam's first moment and the root of its second, stochastically, to an int8 ratio and an 8-bit float.

    Adam bounds that ratio, so no rounding, and no flipped bit, makes a step larger than a true one can be.
    """
    noise = _noise(mean, key)
    ratios = (mean / (root * ratio_unit).clamp(min=2.0**-100) + (noise & 0xFFF) * 2.0**-12).floor()
    roots = (((root + ROOT_OFFSET).view(torch.int32) + (noise >> 12)) >> ROOT_SHIFT) - FIRST_ROOT_CODE
    return ratios.clamp(-127, 127).to(torch.int8), roots.clamp(0, 255).to(torch.uint8)


def decode_moments(ratios: Tensor, roots: Tensor, ratio_unit: float) -> tuple[Tensor, Tensor]:
    """Returns Adam's first moment and the root of its second."""
    root = ((roots.int() + FIRST_ROOT_CODE) << ROOT_SHIFT).view(torch.float32) - ROOT_OFFSET
    return ratios * ratio_unit * root, root


def adam_step(
    weights: Tensor, low_bits: Tensor, ratios: Tensor, roots: Tensor, gradient: Tensor, rule: AdamStep, key: int
) -> None:
    (mean, root), gradient = decode_moments(ratios, roots, rule.ratio_unit), gradient.float() * rule.gradient_scale
    mean = rule.beta1 * mean + (1 - rule.beta1) * gradient
    root = (rule.beta2 * root * root + (1 - rule.beta2) * gradient * gradient).sqrt()
    master = join_master(weights, low_bits) - rule.step_size * mean / (root * rule.root_scale + rule.epsilon)
    results = *split_master(master), *encode_moments(mean, root, rule.ratio_unit, key)
    for tensor, result in zip((weights, low_bits, ratios, roots), results, strict=True):
        tensor.copy_(result)


def accumulate(total: Tensor, part: Tensor, key: int, decay: float) -> None:
    exact = decay * total.float() + part.float()
    bits = (exact.view(torch.int32) + (_noise(exact, key) >> 16)) >> 16
    total.view(torch.int16).copy_(bits.where(~exact.isnan(), 0x7FC0))  # a NaN's bits could carry into zero


def _noise(like: Tensor, key: int) -> Tensor:
    """Returns 32 random bits for each position, as int64: a multiply and xor-shift hash of it and the key."""
    state = (torch.arange(len(like), device=like.device) * 0x9E3779B1 + key) & 0xFFFFFFFF
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x446CA68B)):
        state = ((state ^ (state >> shift)) * multiplier) & 0xFFFFFFFF
    return state ^ (state >> 16)
