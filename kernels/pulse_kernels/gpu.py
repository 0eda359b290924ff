"""The GPU backend: launches the Triton kernels. Under TRITON_INTERPRET=1 it takes CPU tensors too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pulse_kernels import gpu_triton
from pulse_kernels.types import Gate, Sparse

_TILE: int = gpu_triton.TILE.value


def diff(old: Tensor, new: Tensor) -> Sparse:
    return _collect(partial(_launch, gpu_triton.diff, old, old, new, len(old)), old, new.dtype)


def apply(target: Tensor, changes: Sparse) -> Sparse:
    previous = torch.empty_like(changes.values)
    _launch(gpu_triton.apply, previous, target, *changes, previous, len(previous))
    return Sparse(changes.indices, previous)


def gate(theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse:
    quantum = float(rule.quantum or 1)
    inputs = theta, local, residual, float(rule.reach), quantum, 1 / quantum, len(theta)
    switches = {"quantised": rule.quantum is not None, "visible_only": rule.visible_only}
    launch = partial(_launch, gpu_triton.gate, theta, *inputs, **switches)
    return _collect(launch, theta, torch.float32 if rule.quantum is None else torch.int32)


def _collect(launch: Callable[..., None], source: Tensor, dtype: torch.dtype) -> Sparse:
    """Launches a kernel twice, to count its entries and to write them. That needs no temporary of the inputs' size."""
    counts = source.new_zeros(_tile_count(source) + 1, dtype=torch.int64)
    launch(counts, counts, source, compacting=False)  # counting does not touch the last two arguments
    total = int(counts.cumsum_(0)[-1])
    entries = Sparse(counts.new_empty(total), counts.new_empty(total, dtype=dtype))
    launch(counts, *entries, compacting=True)
    return entries


def _launch(kernel: Any, covered: Tensor, *arguments: object, **switches: bool) -> None:
    """Launches one program for each tile of `covered`, on its device."""
    if len(covered):
        with torch.cuda.device_of(covered):
            kernel[(_tile_count(covered),)](*arguments, **switches, **gpu_triton.OPTIONS)


def _tile_count(tensor: Tensor) -> int:
    return -(-len(tensor) // _TILE)
