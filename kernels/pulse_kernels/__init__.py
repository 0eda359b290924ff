"""The hot passes over a model's weights. CPU tensors go to Numba, all others to the PyTorch reference.

Tensors are flat and contiguous, and floating-point inputs are finite.
"""

from collections.abc import Sequence

from torch import Tensor

from pulse_kernels import cpu, reference
from pulse_kernels.types import Gate, Nesterov, Sparse

__all__ = ["Gate", "Nesterov", "Sparse", "apply", "diff", "gate", "outer_step", "sparse_sum"]


def diff(old: Tensor, new: Tensor) -> Sparse:
    """The entries of `new` that differ from `old`. Both are integer views, so bits are compared."""
    _check_alike(old, new)
    return (cpu.diff if old.is_cpu else reference.diff)(old, new)


def apply(target: Tensor, changes: Sparse) -> Sparse:
    """Writes `changes` into the integer view `target`, and returns the changes that undo them."""
    _check_alike(target)
    _check_fits(changes, len(target))
    return (cpu.apply if target.is_cpu else reference.apply)(target, changes)


def gate(theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse:
    """Splits `(theta - local) + residual` into what is sent, and what stays behind in `residual`."""
    _check_alike(theta, local, residual)
    return (cpu.gate if theta.is_cpu else reference.gate)(theta, local, residual, rule)


def sparse_sum(parts: Sequence[Sparse], size: int) -> Sparse:
    """The non-zero entries of the sum of int32 or FP32 `parts`, added in the order given."""
    for part in parts:
        _check_fits(part, size)
    return (cpu.sparse_sum if parts[0].values.is_cpu else reference.sparse_sum)(parts, size)


def outer_step(theta: Tensor, momentum: Tensor, weights: Tensor, total: Sparse, rule: Nesterov) -> None:
    """Moves `theta` and `momentum` by the summed pseudo-gradient, and rounds `theta` into BF16 `weights`."""
    _check_alike(theta, momentum, weights)
    _check_fits(total, len(theta))
    (cpu.outer_step if theta.is_cpu else reference.outer_step)(theta, momentum, weights, total, rule)


def _check_alike(*tensors: Tensor) -> None:
    if any(tensor.shape != (tensors[0].numel(),) or not tensor.is_contiguous() for tensor in tensors):
        raise ValueError("kernels take flat, contiguous tensors of one length")


def _check_fits(entries: Sparse, size: int) -> None:
    _check_alike(*entries)
    if len(entries.indices) and not 0 <= int(entries.indices[0]) <= int(entries.indices[-1]) < size:
        raise ValueError(f"sparse indices fall outside a tensor of {size} elements")
