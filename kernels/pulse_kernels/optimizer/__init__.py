"""The inner optimizer's kernels, dispatched by device: Adam in 4 bytes a parameter, and sums in BF16.

`reference` defines each in PyTorch. `cpu` (Numba) and `gpu` (Triton) agree with it up to rounding. Tensors are flat and
contiguous. What is rounded stochastically is so by noise that depends only on `key`, below 2**31, and the position.
"""

from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from pulse_kernels.optimizer import cpu, reference
from pulse_kernels.optimizer.reference import decode_moments, encode_moments, join_master, split_master
from pulse_kernels.triton_check import runs_triton
from pulse_kernels.types import AdamStep, check_alike

__all__ = [
    "AdamStep",
    "accumulate",
    "adam_step",
    "decode_moments",
    "encode_moments",
    "join_into",
    "join_master",
    "split_into",
    "split_master",
]


def adam_step(
    weights: Tensor, low_bits: Tensor, ratios: Tensor, roots: Tensor, gradient: Tensor, rule: AdamStep, key: int
) -> None:
    """Takes one Adam step in place, on master weights as `split_master` and moments as `encode_moments` store them.

    `weights` and `gradient` are both BF16 or both FP32. The weights have BF16 values either way.
    """
    check_alike(weights, low_bits, ratios, roots, gradient)
    _backend(weights).adam_step(weights, low_bits, ratios, roots, gradient, rule, key)


def accumulate(total: Tensor, part: Tensor, key: int, decay: float = 1.0) -> None:
    """Sets `total` to `decay * total + part`. In BF16 it rounds stochastically, so that small parts are not lost."""
    check_alike(total, part)
    if total.dtype == torch.bfloat16:
        _backend(total).accumulate(total, part, key, decay)
    else:
        torch.add(part, total, alpha=decay, out=total)


def join_into(master: Tensor, weights: Tensor, low_bits: Tensor) -> None:
    """Writes what `join_master` returns to `master`. On a CPU, a temporary's page faults would cost the most."""
    check_alike(master, weights, low_bits)
    if master.is_cpu:
        cpu.convert(master, weights, low_bits, splits=False)
    else:
        master.copy_(join_master(weights, low_bits))


def split_into(master: Tensor, weights: Tensor, low_bits: Tensor) -> None:
    """Writes what `split_master` returns to `weights` and `low_bits`. The latter may be on the host."""
    if master.is_cpu:
        check_alike(master, weights, low_bits)
        cpu.convert(master, weights, low_bits, splits=True)
    else:
        for tensor, values in zip((weights, low_bits), split_master(master), strict=True):
            tensor.copy_(values)


class _Backend(Protocol):
    def adam_step(
        self,
        weights: Tensor,
        low_bits: Tensor,
        ratios: Tensor,
        roots: Tensor,
        gradient: Tensor,
        rule: AdamStep,
        key: int,
    ) -> None: ...

    def accumulate(self, total: Tensor, part: Tensor, key: int, decay: float) -> None: ...


def _backend(tensor: Tensor) -> _Backend:
    if tensor.is_cpu:
        return cpu
    return cast(_Backend, import_module("pulse_kernels.optimizer.gpu")) if runs_triton(tensor.device) else reference
