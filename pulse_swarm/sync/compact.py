"""The `compact` codec: positions and distances in ulps, coded against the old exponents. See docs/compact.md."""

import numpy as np
import torch
from torch import Tensor

from pulse_kernels import Sparse, classed
from pulse_kernels.jit import Array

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


def encode(old: Tensor, dtype: torch.dtype, changes: Sparse, max_bytes: int) -> bytes | None:
    """`old` holds the bits of elements of `dtype`. Returns None if the changes take more than `max_bytes`."""
    bits, indices = old.cpu().numpy(), changes.indices.cpu().numpy()
    distances = (changes.values.cpu().numpy() - bits[indices]).view(f"i{bits.itemsize}")  # the short way round
    return classed.encode(classes_of(bits, dtype), indices, distances.astype(np.int64), max_bytes)


def decode(old: Tensor, dtype: torch.dtype, payload: bytes) -> Sparse:
    """The entries are in order and in range, whatever `payload` is."""
    bits = old.cpu().numpy()
    indices, distances = classed.decode(classes_of(bits, dtype), payload)
    return Sparse(torch.from_numpy(indices), torch.from_numpy(bits[indices] + distances.astype(bits.dtype)))


def classes_of(bits: Array, dtype: torch.dtype) -> Array:
    fields = _FLOAT_FIELDS.get(dtype)
    return classed.exponents(bits, *fields) if fields else np.zeros(len(bits), np.uint8)
