"""Reading, comparing and writing one chunk, wherever it lives.

In host memory a chunk is a NumPy array. Every PyTorch call passes the GIL around, and at a thousand chunks a gigabyte
that took a fifth of a patch's time.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse, cpu_numba
from pulse_kernels.jit import Array

Chunk = Array | Tensor
"""Flat integers."""


class Entries(NamedTuple):
    """Some elements of a chunk. The indices increase, and are in range."""

    indices: Array
    values: Array


def chunk_of(bits: Tensor) -> Chunk:
    return bits.numpy() if bits.is_cpu else bits


def on_host(chunk: Chunk) -> Array:
    return chunk if isinstance(chunk, np.ndarray) else chunk.cpu().numpy()


def diff(old: Chunk, new: Chunk) -> Entries:
    if isinstance(old, np.ndarray):
        return Entries(*cpu_numba.unequal(old, on_host(new)))
    return Entries(*map(on_host, pulse_kernels.diff(old, torch.as_tensor(new, device=old.device))))


def exchange(chunk: Chunk, entries: Entries) -> Entries:
    """Writes the entries, and returns those that undo them."""
    if isinstance(chunk, np.ndarray):
        return Entries(entries.indices, cpu_numba.exchange(chunk, *entries))
    undo = pulse_kernels.apply(chunk, Sparse(*map(torch.from_numpy, entries)).to(chunk.device))
    return Entries(entries.indices, on_host(undo.values))


def write(target: Chunk, change: Entries | Chunk) -> None:
    """Whole tensors of any shape and strides can be written too."""
    if isinstance(change, Entries):
        exchange(target, change)
    elif isinstance(target, np.ndarray):
        target[:] = on_host(change)
    else:
        once = tuple(slice(None) if stride else slice(1) for stride in target.stride())  # for broadcast elements
        with torch.inference_mode():  # the only mode in which an inference server's tensors can be written
            target.detach()[once].copy_(torch.as_tensor(change)[once])
