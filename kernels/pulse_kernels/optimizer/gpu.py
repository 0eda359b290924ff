"""The GPU backend of the optimizer's kernels: launches the Triton ones. TRITON_INTERPRET=1 lets it take CPU tensors."""

from typing import Any

import torch
from torch import Tensor

from pulse_kernels.optimizer import gpu_triton
from pulse_kernels.types import AdamStep


def adam_step(
    weights: Tensor, low_bits: Tensor, ratios: Tensor, roots: Tensor, gradient: Tensor, rule: AdamStep, key: int
) -> None:
    constants = map(float, (*rule, 1 - rule.beta1, 1 - rule.beta2))
    _launch(gpu_triton.adam_step, _bits(weights), low_bits, ratios, roots, _bits(gradient), *constants, key)


def accumulate(total: Tensor, part: Tensor, key: int, decay: float) -> None:
    _launch(gpu_triton.accumulate, _bits(total), _bits(part), float(decay), key)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view({torch.float32: torch.int32, torch.bfloat16: torch.int16}[tensor.dtype])


def _launch(kernel: Any, first: Tensor, *others: object) -> None:
    if len(first):
        with torch.cuda.device_of(first):
            kernel[(-(-len(first) // gpu_triton.TILE.value),)](first, *others, len(first))
