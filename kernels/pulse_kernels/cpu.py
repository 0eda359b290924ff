"""The CPU backend: cuts flat tensors into blocks and runs the Numba kernels on them in parallel."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pulse_kernels import cpu_numba
from pulse_kernels.jit import Array
from pulse_kernels.threads import parallel_map
from pulse_kernels.types import Gate, Nesterov, Sparse

BLOCK_ELEMENTS = 1 << 17  # so that its scratch memory comes from the heap, and not from fresh pages


def diff(old: Tensor, new: Tensor) -> Sparse:
    before, after = old.numpy(), new.numpy()
    return _collect(lambda block: cpu_numba.unequal(before[block], after[block]), len(before))


def apply(target: Tensor, changes: Sparse) -> Sparse:
    array, indices, values = target.numpy(), changes.indices.numpy(), changes.values.numpy()
    previous = parallel_map(lambda part: cpu_numba.exchange(array, indices[part], values[part]), _blocks(len(values)))
    return Sparse(changes.indices, torch.from_numpy(np.concatenate(previous)))


def gate(theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse:
    reach, quantum = np.float32(rule.reach), np.float32(rule.quantum or 0)

    def run(block: slice) -> tuple[Array, Array]:
        shared, own, update = (tensor.numpy()[block] for tensor in (theta, local, residual))
        indices, values = np.empty(len(shared), np.int64), np.empty(len(shared), np.float32)
        count = cpu_numba.gate(shared, own, update, reach, quantum, rule.visible_only, indices, values)
        return indices[:count].astype(np.int32), values[:count].astype(np.int32 if rule.quantum else np.float32)

    return _collect(run, len(theta))


def sparse_sum(parts: Sequence[Sparse], size: int) -> Sparse:
    dtype = parts[0].values.numpy().dtype
    zeros = np.zeros(min(size, BLOCK_ELEMENTS), np.int32)

    def run(block: slice) -> tuple[Array, Array]:
        total = np.zeros(block.stop - block.start, dtype)
        for part in parts:
            cpu_numba.accumulate(total, block.start, *_within(part, block))
        # A sum that starts from +0.0 is never -0.0, so comparing bits finds exactly the non-zero entries.
        indices, bits = cpu_numba.unequal(zeros[: len(total)], total.view(np.int32))
        return indices, bits.view(dtype)

    return _collect(run, size)


def outer_step(theta: Tensor, momentum: Tensor, weights: Tensor, total: Sparse, rule: Nesterov) -> None:
    scale, rate, decay = np.float32(rule.scale), np.float32(rule.rate), np.float32(rule.momentum)

    def run(block: slice) -> None:
        shared, speed, view = (tensor.numpy()[block] for tensor in (theta, momentum, weights.view(torch.uint16)))
        cpu_numba.outer_step(shared, speed, view, block.start, *_within(total, block), scale, rate, decay)

    parallel_map(run, _blocks(len(theta)))


def _blocks(size: int) -> list[slice]:
    """Cuts `size` elements into blocks. An empty tensor gets one empty block, which gives its result a dtype."""
    return [slice(start, min(start + BLOCK_ELEMENTS, size)) for start in range(0, max(size, 1), BLOCK_ELEMENTS)]


def _within(entries: Sparse, block: slice) -> tuple[Array, Array]:
    indices = entries.indices.numpy()
    first, last = np.searchsorted(indices, (block.start, block.stop))
    return indices[first:last], entries.values.numpy()[first:last]


def _collect(run: Callable[[slice], tuple[Array, Array]], size: int) -> Sparse:
    return joined(parallel_map(run, blocks := _blocks(size)), [block.start for block in blocks])


def joined(found: Sequence[tuple[Array, Array]], starts: Sequence[int]) -> Sparse:
    """Joins the entries of blocks, each numbered from its own start. PyTorch's memory has the fewest page faults."""
    count, done = sum(len(indices) for indices, _ in found), 0
    entries = Sparse(torch.empty(count, dtype=torch.int64), torch.from_numpy(found[0][1]).new_empty(count))
    all_indices, all_values = (part.numpy() for part in entries)
    for (indices, values), start in zip(found, starts, strict=True):
        places = slice(done, done := done + len(indices))
        np.add(indices, np.int64(start), out=all_indices[places])
        all_values[places] = values
    return entries
