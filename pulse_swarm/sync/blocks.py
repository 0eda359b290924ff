"""A block of a patch: what became of one chunk. It is empty, coded, or the new chunk itself if that is no longer."""

from typing import Literal

import numpy as np
import torch

from pulse_kernels.jit import Array
from pulse_swarm.sync import compact, fast
from pulse_swarm.sync.chunks import Entries

Codec = Literal["compact", "fast"]


def encode_block(codec: Codec, dtype: torch.dtype, old: Array, new: Array, changes: Entries) -> bytes:
    """For a chunk that has changed."""
    coded = compact.encode(old, dtype, changes, old.nbytes) if codec == "compact" else fast.encode(changes)
    return coded if coded and len(coded) < old.nbytes else new.tobytes()


def decode_block(codec: Codec, dtype: torch.dtype, old: Array, block: bytes) -> Entries | Array:
    """For a block that is not empty: the entries that change, or the whole new chunk."""
    if len(block) == old.nbytes:
        return np.frombuffer(bytearray(block), old.dtype)
    return compact.decode(old, dtype, block) if codec == "compact" else fast.decode(block, len(old), old.dtype)
