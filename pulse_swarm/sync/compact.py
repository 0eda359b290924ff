"""The `compact` codec: positions and distances in ulps, coded against the old exponents. See docs/compact.md."""

import torch

from pulse_kernels import cpu_numba, entropy_coder
from pulse_kernels.jit import Array
from pulse_swarm.sync.chunks import Entries

# Mantissa and exponent bits. In any other dtype, all elements are of one class.
_FLOAT_FIELDS = {
    torch.bfloat16: (7, 8),
    torch.float16: (10, 5),
    torch.float32: (23, 8),
    torch.float8_e4m3fn: (3, 4),
    torch.float8_e4m3fnuz: (3, 4),
    torch.float8_e5m2: (2, 5),
    torch.float8_e5m2fnuz: (2, 5),
}


def encode(old: Array, dtype: torch.dtype, changes: Entries, max_bytes: int) -> bytes | None:
    """`old` holds the bits of elements of `dtype`. Returns None if the changes take more than `max_bytes`."""
    return entropy_coder.encode(classes_of(old, dtype), changes.indices, cpu_numba.distances(old, *changes), max_bytes)


def decode(old: Array, dtype: torch.dtype, payload: bytes) -> Entries:
    """The entries are in order and in range, whatever `payload` is."""
    indices, distances = entropy_coder.decode(classes_of(old, dtype), payload)
    return Entries(indices, cpu_numba.add_distances(old, indices, distances))


def classes_of(bits: Array, dtype: torch.dtype) -> Array:
    return entropy_coder.exponents(bits, *_FLOAT_FIELDS.get(dtype, (0, 0)))
