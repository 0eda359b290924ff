"""Local copies: a sent shard's entries in a form that its sender can read when `theta` has moved on."""

import numpy as np
import torch
from torch import Tensor

from pulse_kernels import Sparse
from pulse_kernels.entries import MAX_VARINT_BYTES, read_varints, write_varints
from pulse_swarm.config.settings import Exchange
from pulse_swarm.errors import DamageError
from pulse_swarm.loco.shards import decode_shard, header_of

_COUNT_BYTES = 8


def encode_local_copy(entries: Sparse, shard: bytes, elements: int, mode: Exchange) -> bytes:
    """Returns a shard's local copy. Only a `packed` one needs `theta`, so any other is its own."""
    if mode != "packed":
        return shard
    indices, values = entries.indices.numpy(), entries.values.numpy()
    data = np.empty(2 * MAX_VARINT_BYTES * len(indices), np.uint8)
    count = len(indices).to_bytes(_COUNT_BYTES, "little")
    return b"".join([header_of("varint", elements), count, data[: write_varints(indices, values, data)].data])


def decode_local_copy(data: bytes, elements: int, mode: Exchange) -> Sparse:
    header = header_of("varint", elements)
    if not data.startswith(header):  # release 0.1.0 coded those of `packed` shards against zeros
        return decode_shard(data, _zeros(elements), mode)
    body = np.frombuffer(data, np.uint8)[len(header) + _COUNT_BYTES :]
    count = min(int.from_bytes(data[len(header) : len(header) + _COUNT_BYTES], "little"), len(body))
    entries = Sparse(torch.empty(count, dtype=torch.int64), torch.empty(count, dtype=torch.int32))
    if not read_varints(body, elements, entries.indices.numpy(), entries.values.numpy()):
        raise DamageError("a local copy is malformed")
    return entries


def _zeros(elements: int) -> Tensor:
    return torch.zeros(1).expand(elements)  # which takes no memory
