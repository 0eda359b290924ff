"""The hot passes over a model's weights, dispatched by device. Every backend gives the same bits.

`reference` defines each pass in PyTorch. `cpu` runs the kernels of `cpu_numba`, and `gpu` those of `gpu_triton`.
Tensors are flat and contiguous, and floating-point inputs are finite. Sums and the outer step run on the host only.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from pulse_kernels import cpu, reference
from pulse_kernels.triton_check import runs_triton
from pulse_kernels.types import Gate, Nesterov, Sparse, check_alike

__all__ = ["Gate", "Nesterov", "Sparse", "apply", "diff", "gate", "outer_step", "sparse_sum"]


def diff(old: Tensor, new: Tensor) -> Sparse:
    """Returns the entries of `new` that differ from `old`. Both are integer views, so bits are compared."""
    check_alike(old, new)
    return _backend(old).diff(old, new)


def apply(target: Tensor, changes: Sparse) -> Sparse:
    """Writes `changes` into the integer view `target`, and returns the changes that undo them."""
    check_alike(target)
    _check_fits(changes, target.numel())
    return _backend(target).apply(target, changes)


def gate(theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse:
    """Adds the pseudo-gradient `theta - local` to the error buffer `residual`, and takes out the entries to send."""
    check_alike(theta, local, residual)
    return _backend(theta).gate(theta, local, residual, rule)


def sparse_sum(parts: Sequence[Sparse], size: int) -> Sparse:
    """Adds int32 or FP32 `parts` in the order given, and returns the non-zero entries of the sum."""
    for part in parts:
        _check_fits(part, size)
    return cpu.sparse_sum(parts, size)


def outer_step(theta: Tensor, momentum: Tensor, weights: Tensor, total: Sparse, rule: Nesterov) -> None:
    """Moves `theta` and `momentum` by the summed pseudo-gradient, and rounds `theta` into BF16 `weights`."""
    check_alike(theta, momentum, weights)
    _check_fits(total, len(theta))
    cpu.outer_step(theta, momentum, weights, total, rule)


class _Backend(Protocol):
    def diff(self, old: Tensor, new: Tensor) -> Sparse: ...
    def apply(self, target: Tensor, changes: Sparse) -> Sparse: ...
    def gate(self, theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse: ...


def _backend(tensor: Tensor) -> _Backend:
    if tensor.is_cpu:
        return cpu
    return cast(_Backend, import_module("pulse_kernels.gpu")) if runs_triton(tensor.device) else reference


def _check_fits(entries: Sparse, size: int) -> None:
    check_alike(*entries)
    if len(entries.indices) and not 0 <= int(entries.indices[0]) <= int(entries.indices[-1]) < size:
        raise ValueError(f"sparse indices fall outside a tensor of {size} elements")
