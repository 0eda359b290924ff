"""The shard codec: encodes and decodes the shards of pseudo-gradients in the all-reduce. See docs/formats.md."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Literal

import numpy as np
import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse, entropy_coder
from pulse_kernels.cpu import joined
from pulse_kernels.jit import Array
from pulse_kernels.threads import parallel_map
from pulse_swarm.config.settings import Exchange
from pulse_swarm.errors import PatchError, PeerError
from pulse_swarm.sync.chunks import ChunkEntries
from pulse_swarm.sync.codecs import classes_of, decode_fast, encode_fast

MAGIC = b"PULSESHD"
VERSION = 1
BLOCK_ELEMENTS = 1 << 19

_HEADER = struct.Struct("<8sHHQ")  # magic, version, mode, elements in the shard
_MODES = {"packed": 1, "exact": 2, "dense": 3, "varint": 4}
_MAX_ENTRY_BYTES = 16  # an upper bound on the coded size of an int32 entry, or of a class without entries


class BadShardError(PeerError):
    """A malformed or invalid shard. `position` is its index among the shards given, which identifies its sender."""

    def __init__(self, reason: str, position: int) -> None:
        super().__init__(reason)
        self.position = position


@contextmanager
def blaming(position: int) -> Iterator[None]:
    """Turns a `PeerError` into a `BadShardError` for the shard at this position."""
    try:
        yield
    except PeerError as error:
        raise BadShardError(str(error), position) from error


def header_of(mode: Exchange | Literal["varint"], elements: int) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, _MODES[mode], elements)


def encode_shard(entries: Sparse, theta: Tensor, mode: Exchange) -> bytes:
    """Encodes a shard's entries. `theta` is its span of the shared weights, which a `packed` shard is coded against."""
    indices, values = entries
    if mode == "dense":
        body = torch.zeros(len(theta)).index_put_((indices,), values).numpy().tobytes()
    elif mode == "exact":
        body = encode_fast(ChunkEntries(indices.numpy(), values.numpy()))
    else:
        body = _write_packed(indices.numpy(), values.numpy(), theta)
    return header_of(mode, len(theta)) + body


def decode_shard(data: bytes, theta: Tensor, mode: Exchange) -> Sparse:
    """Decodes a shard's entries. Raises `PeerError` if it is malformed."""
    if not data.startswith(header_of(mode, len(theta))):
        raise PeerError(f"not a version {VERSION} {mode} shard of {len(theta)} elements")
    body = data[_HEADER.size :]
    if mode == "packed":
        return _read_packed(body, theta)
    indices, bits = _read_dense(body, len(theta)) if mode == "dense" else _read_exact(body, len(theta))
    if not bits.view(torch.float32).isfinite().all():
        raise PeerError("a shard holds NaN or infinity")
    return Sparse(indices, bits.view(torch.float32))


def _write_packed(indices: Array, values: Array, theta: Tensor) -> bytes:
    def encode(start: int) -> bytes:
        first, last = np.searchsorted(indices, (start, start + BLOCK_ELEMENTS))
        room = _MAX_ENTRY_BYTES * (int(last - first) + entropy_coder.MAX_CLASS)
        classes = _classes(theta, start)
        block = entropy_coder.encode(classes, indices[first:last] - start, values[first:last].astype(np.int64), room)
        assert block is not None
        return block

    blocks = parallel_map(encode, range(0, len(theta), BLOCK_ELEMENTS))
    return b"".join([struct.pack(f"<{len(blocks)}I", *map(len, blocks)), *blocks])


def _read_packed(body: bytes, theta: Tensor) -> Sparse:
    lengths = struct.Struct(f"<{-(-len(theta) // BLOCK_ELEMENTS)}I")
    offsets = list(accumulate(lengths.unpack_from(body), initial=lengths.size)) if len(body) >= lengths.size else [-1]
    if offsets[-1] != len(body):
        raise PeerError("a shard's blocks do not add up to its size")

    def decode(number: int) -> tuple[Array, Array]:
        start = number * BLOCK_ELEMENTS
        indices, values = entropy_coder.decode(_classes(theta, start), body[offsets[number] : offsets[number + 1]])
        narrow = values.astype(np.int32)
        if (narrow != values).any():
            raise PeerError("a shard holds a value beyond 32 bits")
        return indices.astype(np.int32), narrow

    nothing = np.empty(0, np.int32), np.empty(0, np.int32)
    return joined([nothing, *parallel_map(decode, range(len(offsets) - 1))], [0, *range(0, len(theta), BLOCK_ELEMENTS)])


def _classes(theta: Tensor, start: int) -> Array:
    bits = theta[start : start + BLOCK_ELEMENTS].numpy().view(np.int32)
    return classes_of(np.ascontiguousarray(bits), torch.float32)


def _read_dense(body: bytes, size: int) -> Sparse:
    if len(body) != 4 * size:
        raise PeerError("a dense shard has the wrong length")
    bits = torch.from_numpy(np.frombuffer(body, np.int32).copy())
    return pulse_kernels.diff(torch.zeros_like(bits), bits)


def _read_exact(body: bytes, size: int) -> Sparse:
    try:
        return Sparse(*map(torch.from_numpy, decode_fast(body, size, np.dtype(np.int32))))
    except PatchError as error:
        raise PeerError(f"a shard is malformed: {error}") from error
