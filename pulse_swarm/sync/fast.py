"""The `fast` codec: index gaps and values, split into byte planes and compressed with lz4."""

import struct

import lz4.block
import numpy as np

from pulse_kernels.jit import Array
from pulse_swarm.errors import PatchError
from pulse_swarm.sync.chunks import Entries

_COUNT = struct.Struct("<I")
_GAP_BYTES = 4


def encode(entries: Entries) -> bytes:
    """Encodes values at positions below 2^32."""
    gaps = (np.diff(entries.indices, prepend=-1) - 1).astype(np.uint32)
    planes = _to_planes(gaps) + _to_planes(entries.values)
    return _COUNT.pack(len(gaps)) + bytes(lz4.block.compress(planes, store_size=False))


def decode(payload: bytes, size: int, dtype: np.dtype) -> Entries:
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
    return Entries(indices, values.view(dtype))


def _to_planes(values: Array) -> bytes:
    """Every value's first byte, then every second byte, and so on. High bytes vary little, which lz4 can use."""
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(planes: Array, width: int) -> Array:
    return np.stack(list(planes.reshape(width, -1)), axis=1).view(f"<i{width}").reshape(-1)
