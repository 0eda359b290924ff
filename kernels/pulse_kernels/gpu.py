"""The GPU backend: launches the Triton kernels. Under TRITON_INTERPRET=1 it takes CPU tensors too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pulse_kernels import tiles
from pulse_kernels.types import Gate, Nesterov, Sparse

_TILE: int = tiles.TILE.value


def diff(old: Tensor, new: Tensor) -> Sparse:
    def launch(*outputs: Tensor, compacting: bool) -> None:
        _launch(tiles.diff, old, old, new, len(old), *outputs, compacting=compacting)

    return _collect(launch, old, new.dtype)


def apply(target: Tensor, changes: Sparse) -> Sparse:
    previous = torch.empty_like(changes.values)
    _launch(tiles.apply, previous, target, *changes, previous, len(previous))
    return Sparse(changes.indices, previous)


def gate(theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse:
    quantum = float(rule.quantum or 1)
    inputs = theta, local, residual, float(rule.reach), quantum, 1 / quantum, len(theta)
    switches = {"quantised": rule.quantum is not None, "visible_only": rule.visible_only}

    def launch(*outputs: Tensor, compacting: bool) -> None:
        _launch(tiles.gate, theta, *inputs, *outputs, **switches, compacting=compacting)

    return _collect(launch, theta, torch.float32 if rule.quantum is None else torch.int32)


def outer_step(theta: Tensor, momentum: Tensor, weights: Tensor, total: Sparse, rule: Nesterov) -> None:
    edges = torch.searchsorted(total.indices, torch.arange(_tiles(theta) + 1, device=theta.device) * _TILE)
    constants = float(rule.scale), float(rule.rate), float(rule.momentum)
    _launch(tiles.outer_step, theta, theta, momentum, weights.view(torch.int16), len(theta), edges, *total, *constants)


def _collect(launch: Callable[..., None], source: Tensor, dtype: torch.dtype) -> Sparse:
    """Counts, then compacts. That reads the inputs twice, and needs no temporary of their size."""
    counts = source.new_zeros(_tiles(source) + 1, dtype=torch.int64)
    launch(counts, counts, source, compacting=False)  # it does not touch the last two
    total = int(counts.cumsum_(0)[-1])
    entries = Sparse(counts.new_empty(total), counts.new_empty(total, dtype=dtype))
    launch(counts, *entries, compacting=True)
    return entries


def _launch(kernel: Any, covered: Tensor, *arguments: object, **switches: bool) -> None:
    """One program for each tile of `covered`, on its device."""
    if len(covered):
        with torch.cuda.device_of(covered):
            kernel[(_tiles(covered),)](*arguments, **switches, **tiles.OPTIONS)


def _tiles(tensor: Tensor) -> int:
    return -(-len(tensor) // _TILE)
