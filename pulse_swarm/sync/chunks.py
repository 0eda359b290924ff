"""Comparing chunks and writing them in place, on the host or a GPU, with rollback."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse, cpu_numba
from pulse_kernels.jit import Array

Chunk = Array | Tensor
"""Up to 1 MiB of a tensor, as flat integers."""
ChunkId = tuple[str, int]
"""A tensor's name, and the number of one of its chunks."""


class ChunkEntries(NamedTuple):
    """Some elements of a chunk, as indices and values. The indices increase, and are in range."""

    indices: Array
    values: Array


def chunk_of(bits: Tensor) -> Chunk:
    """Views host memory as a NumPy array. PyTorch calls pass the GIL around, which took a fifth of a patch's time."""
    return bits.numpy() if bits.is_cpu else bits


def on_host(chunk: Chunk) -> Array:
    return chunk if isinstance(chunk, np.ndarray) else chunk.cpu().numpy()


def diff(old: Chunk, new: Chunk) -> ChunkEntries:
    if isinstance(old, np.ndarray):
        return ChunkEntries(*cpu_numba.unequal(old, on_host(new)))
    return ChunkEntries(*map(on_host, pulse_kernels.diff(old, torch.as_tensor(new, device=old.device))))


def _write_entries(chunk: Chunk, entries: ChunkEntries) -> ChunkEntries:
    """Writes the entries, and returns those that undo them."""
    if isinstance(chunk, np.ndarray):
        return ChunkEntries(entries.indices, cpu_numba.exchange(chunk, *entries))
    undo = pulse_kernels.apply(chunk, Sparse(*map(torch.from_numpy, entries)).to(chunk.device))
    return ChunkEntries(entries.indices, on_host(undo.values))


def write(target: Chunk, change: ChunkEntries | Chunk) -> None:
    """Writes entries or a whole chunk. `target` may also be a whole tensor of any shape and strides."""
    if isinstance(change, ChunkEntries):
        _write_entries(target, change)
    elif isinstance(target, np.ndarray):
        target[:] = on_host(change)
    else:
        once = tuple(slice(None) if stride else slice(1) for stride in target.stride())  # for broadcast elements
        with torch.inference_mode():  # the only mode in which an inference server's tensors can be written
            target.detach()[once].copy_(torch.as_tensor(change)[once])


class UndoLog:
    """Writes chunks in place, from any thread, and rolls all writes back if its `with` block raises."""

    def __init__(self) -> None:
        self._undo: list[tuple[Chunk, ChunkEntries | Chunk]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            for chunk, change in reversed(self._undo):
                write(chunk, change)

    def write(self, chunk: Chunk, change: ChunkEntries | Chunk) -> None:
        """Writes a change, and keeps the old entries or the whole old chunk, whichever is smaller."""
        if isinstance(change, ChunkEntries) and change.indices.nbytes + change.values.nbytes < chunk.nbytes:
            self._undo.append((chunk, _write_entries(chunk, change)))
        else:
            self._undo.append((chunk, chunk.copy() if isinstance(chunk, np.ndarray) else chunk.to("cpu", copy=True)))
            write(chunk, change)
