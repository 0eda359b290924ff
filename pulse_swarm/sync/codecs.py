"""The codecs that turn one chunk's changes into a block of a patch. See docs/formats.md and docs/compact.md.

`compact` entropy-codes positions and distances in ulps against the old exponents. `fast` splits index gaps and values
into byte planes, and compresses them with lz4.
"""

import struct
from typing import Literal

import lz4.block
import numpy as np
import torch

from pulse_kernels import cpu_numba, entropy_coder
from pulse_kernels.jit import Array
from pulse_swarm.errors import PatchError
from pulse_swarm.sync.chunks import ChunkEntries

Codec = Literal["compact", "fast"]

_COUNT = struct.Struct("<I")
_GAP_BYTES = 4
# Each float type's mantissa and exponent bits. In any other dtype, all elements are of one class.
_FLOAT_FIELDS = {
    torch.bfloat16: (7, 8),
    torch.float16: (10, 5),
    torch.float32: (23, 8),
    torch.float8_e4m3fn: (3, 4),
    torch.float8_e4m3fnuz: (3, 4),
    torch.float8_e5m2: (2, 5),
    torch.float8_e5m2fnuz: (2, 5),
}


def encode_block(codec: Codec, dtype: torch.dtype, old: Array, new: Array, changes: ChunkEntries) -> bytes:
    """Encodes a chunk that has changed. The block is the new chunk itself unless coding makes it shorter."""
    if codec == "compact":
        distances = cpu_numba.distances(old, *changes)
        coded = entropy_coder.encode(classes_of(old, dtype), changes.indices, distances, old.nbytes)
    else:
        coded = encode_fast(changes)
    return coded if coded and len(coded) < old.nbytes else new.tobytes()


def decode_block(codec: Codec, dtype: torch.dtype, old: Array, block: bytes) -> ChunkEntries | Array:
    """Decodes a non-empty block to the whole new chunk, or to entries that are in range whatever its bytes are."""
    if len(block) == old.nbytes:
        return np.frombuffer(bytearray(block), old.dtype)
    if codec == "fast":
        return decode_fast(block, len(old), old.dtype)
    indices, distances = entropy_coder.decode(classes_of(old, dtype), block)
    return ChunkEntries(indices, cpu_numba.add_distances(old, indices, distances))


def classes_of(bits: Array, dtype: torch.dtype) -> Array:
    return entropy_coder.exponents(bits, *_FLOAT_FIELDS.get(dtype, (0, 0)))


def encode_fast(entries: ChunkEntries) -> bytes:
    """Encodes values at positions below 2^32."""
    gaps = (np.diff(entries.indices, prepend=-1) - 1).astype(np.uint32)
    planes = _to_planes(gaps) + _to_planes(entries.values)
    return _COUNT.pack(len(gaps)) + bytes(lz4.block.compress(planes, store_size=False))


def decode_fast(payload: bytes, size: int, dtype: np.dtype) -> ChunkEntries:
    """Decodes entries of a flat tensor of `size` elements. They are in order and in range, whatever `payload` is."""
    if len(payload) < _COUNT.size:
        raise PatchError("a block is cut short")
    (count,) = _COUNT.unpack_from(payload)
    if count > size:
        raise PatchError(f"a block claims {count} entries among {size} elements")
    expected = count * (_GAP_BYTES + dtype.itemsize)
    try:
        planes = lz4.block.decompress(payload[_COUNT.size :], uncompressed_size=expected)
    except lz4.block.LZ4BlockError as error:
        raise PatchError("a block does not decompress") from error
    if len(planes) != expected:
        raise PatchError("a block has the wrong length")

    raw = np.frombuffer(planes, np.uint8)
    gaps = _from_planes(raw[: count * _GAP_BYTES], _GAP_BYTES).view(np.uint32)
    indices = np.cumsum(gaps.astype(np.int64) + 1) - 1
    if count and indices[-1] >= size:
        raise PatchError("a block points outside its tensor")
    values = _from_planes(raw[count * _GAP_BYTES :], dtype.itemsize)
    return ChunkEntries(indices, values.view(dtype))


def _to_planes(values: Array) -> bytes:
    """Groups all first bytes, then all second bytes, and so on. High bytes vary little, which lz4 can use."""
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(planes: Array, width: int) -> Array:
    return np.stack(list(planes.reshape(width, -1)), axis=1).view(f"<i{width}").reshape(-1)
