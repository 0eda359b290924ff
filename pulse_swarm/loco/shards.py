"""The bytes of one shard of a contribution or of a sum. See docs/formats.md."""

import struct
from collections.abc import Iterable, Iterator
from itertools import repeat

import numpy as np
import torch

import pulse_kernels
from pulse_kernels import Sparse
from pulse_swarm.errors import PatchError, PeerError
from pulse_swarm.run.settings import Exchange
from pulse_swarm.sync import fast

MAGIC = b"PULSESHD"
VERSION = 1

_HEADER = struct.Struct("<8sHHQ")  # magic, version, mode, elements in the shard
_MODES: dict[Exchange, int] = {"packed": 1, "exact": 2, "dense": 3}


class BadShardError(PeerError):
    """`position` says which of several shards it was, and so whose."""

    def __init__(self, reason: str, position: int) -> None:
        super().__init__(reason)
        self.position = position


def encode_shard(entries: Sparse, size: int, mode: Exchange) -> bytes:
    indices, values = entries
    if mode == "dense":
        body = torch.zeros(size).index_put_((indices,), values).numpy().tobytes()
    elif mode == "exact":
        body = fast.encode(Sparse(indices, values.view(torch.int32)))
    else:  # zigzag, so that small negative numbers have zero high bytes too
        body = fast.encode(Sparse(indices, (values << 1) ^ (values >> 31)))
    return _HEADER.pack(MAGIC, VERSION, _MODES[mode], size) + body


def decode_shard(data: bytes, size: int, mode: Exchange) -> Sparse:
    if not data.startswith(_HEADER.pack(MAGIC, VERSION, _MODES[mode], size)):
        raise PeerError(f"not a version {VERSION} {mode} shard of {size} elements")
    body = data[_HEADER.size :]
    indices, bits = _read_dense(body, size) if mode == "dense" else _read_sparse(body, size)
    if mode == "packed":
        return Sparse(indices, ((bits >> 1) & 0x7FFFFFFF) ^ -(bits & 1))
    if not bits.view(torch.float32).isfinite().all():
        raise PeerError("a shard holds NaN or infinity")
    return Sparse(indices, bits.view(torch.float32))


def decode_shards(shards: Iterable[bytes], sizes: Iterable[int], mode: Exchange) -> Iterator[Sparse]:
    """One at a time, since all of them decoded can be larger than the model."""
    for position, (data, size) in enumerate(zip(shards, sizes, strict=False)):
        try:
            yield decode_shard(data, size, mode)
        except PeerError as error:
            raise BadShardError(str(error), position) from error


def sum_shards(parts: Iterable[bytes], size: int, mode: Exchange) -> bytes:
    """FP32 sums depend on order, so `parts` must come sorted by their senders' peer ids."""
    total = pulse_kernels.sparse_sum(list(decode_shards(parts, repeat(size), mode)), size)
    return encode_shard(total, size, mode)


def _read_dense(body: bytes, size: int) -> Sparse:
    if len(body) != 4 * size:
        raise PeerError("a dense shard has the wrong length")
    bits = torch.from_numpy(np.frombuffer(body, np.int32).copy())
    return pulse_kernels.diff(torch.zeros_like(bits), bits)


def _read_sparse(body: bytes, size: int) -> Sparse:
    try:
        return fast.decode(body, size, torch.int32)
    except PatchError as error:
        raise PeerError(f"a shard is malformed: {error}") from error
