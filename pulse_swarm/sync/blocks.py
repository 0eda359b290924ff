"""A block of a patch: what became of one chunk. It is empty, coded, or the new chunk itself if that is no longer."""

from typing import Literal

import torch
from torch import Tensor

from pulse_kernels import Sparse
from pulse_swarm.sync import compact, fast
from pulse_swarm.sync.tensors import bytes_of

Codec = Literal["compact", "fast"]


def encode_block(codec: Codec, dtype: torch.dtype, old: Tensor, new: Tensor, changes: Sparse) -> bytes:
    if not changes.indices.numel():
        return b""
    coded = compact.encode(old, dtype, changes, old.nbytes) if codec == "compact" else fast.encode(changes)
    return coded if coded and len(coded) < old.nbytes else bytes(bytes_of(new))


def decode_block(codec: Codec, dtype: torch.dtype, old: Tensor, block: bytes) -> Sparse | Tensor:
    """For a block that is not empty: the entries that change, or the whole new chunk. Either is on the CPU."""
    if len(block) == old.nbytes:
        return torch.frombuffer(bytearray(block), dtype=old.dtype)
    return compact.decode(old, dtype, block) if codec == "compact" else fast.decode(block, old.numel(), old.dtype)
