"""Numba kernels over a shard's sparse entries, on the host: bounds, linear sketches, varints and the sparse step."""

import numpy as np

from pulse_kernels.cpu_numba import TILE, Float, bf16_bits, bf16_ulp, flush
from pulse_kernels.jit import Array, Int64, Unsigned, compiled, inlined, reassociated
from pulse_kernels.types import MAX_QUANTA

MAX_VARINT_BYTES = 6  # for a gap below 2^42, or a value of 32 bits
_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@compiled
def count_violations(
    theta: Array, indices: Array, values: Array, reach: Float, quantum: Float, bounds: float
) -> tuple[int, int]:
    """Counts the entries that exceed so many times the gate's clamp, and those that the gate would have held back.

    Values are in quanta unless `quantum` is 0.
    """
    too_large = invisible = 0
    per_quantum, half, weights = Float(1) / quantum, Float(0.5), np.empty(TILE, np.float32)
    for start in range(0, len(values), TILE):
        places, tile = indices[start : start + TILE], values[start : start + TILE]
        for entry in range(len(tile)):  # by itself, so that the cache misses overlap and the rest is vectorised
            weights[entry] = theta[Unsigned(places[entry])]
        for entry in range(len(tile)):
            weight, sent = weights[entry], Float(tile[entry])
            ulp = bf16_ulp(weight)
            bound, largest = ulp + reach, sent
            if quantum:
                bound = min(np.rint(bound * per_quantum), Float(MAX_QUANTA))
                largest = (sent + (half if sent > 0 else -half)) * quantum  # that can have been rounded to it
            too_large += Int64(abs(np.float64(tile[entry])) > np.float64(bound) * bounds)
            is_clamped = (abs(largest) >= ulp) | (abs(sent) == Float(MAX_QUANTA))
            invisible += Int64(~(((bf16_bits(weight) != bf16_bits(weight - largest)) | is_clamped) & (sent != 0)))
    return too_large, invisible


@reassociated
def sketch(indices: Array, values: Array, key: np.uint64) -> tuple[float, float, float, float, float]:
    """Returns four sums of the values, with 16-bit weights from SplitMix64, and then the sum of their squares."""
    first = second = third = fourth = squares = 0.0
    for entry in range(len(indices)):
        state = key + np.uint64(indices[entry] + 1) * _GOLDEN
        state = (state ^ (state >> np.uint64(30))) * _FIRST_MIX
        state = (state ^ (state >> np.uint64(27))) * _SECOND_MIX
        bits, value = np.int64(state ^ (state >> np.uint64(31))), np.float64(values[entry])
        first += value * (bits << 48 >> 48)
        second += value * (bits << 32 >> 48)
        third += value * (bits << 16 >> 48)
        fourth += value * (bits >> 48)
        squares += value * value
    return first, second, third, fourth, squares


@compiled
def subtract(theta: Array, origin: int, indices: Array, values: Array, scale: Float) -> tuple[Array, Array, Array]:
    """Takes scaled entries from a block of `theta`. Returns where its BF16 weights change, and their old and new bits.

    It gives the bits of `outer_step` with a rate of 1 and no momentum.
    """
    places, old, new = np.empty(len(values), np.int32), np.empty(len(values), np.int16), np.empty(len(values), np.int16)
    count = Unsigned(0)
    for entry in range(len(values)):
        index = Unsigned(indices[entry] - origin)
        before = theta[index]
        after = theta[index] = before - flush(Float(values[entry]) * scale)
        places[count], old[count], new[count] = index, bf16_bits(before), bf16_bits(after)
        count += Unsigned(old[count] != new[count])
    return places[:count].copy(), old[:count].copy(), new[:count].copy()


@compiled
def write_varints(indices: Array, values: Array, data: Array) -> int:
    """Writes each entry's gap and zigzag value as LEB128, and returns how many bytes that took."""
    size, last = 0, -1
    for entry in range(len(indices)):
        value = Int64(values[entry])
        size = _write_varint(data, _write_varint(data, size, indices[entry] - last - 1), (value << 1) ^ (value >> 63))
        last = indices[entry]
    return size


@compiled
def read_varints(data: Array, elements: int, indices: Array, values: Array) -> bool:
    """Fills `indices` and `values`. Returns whether `data` holds just so many entries, all below `elements`."""
    place, last = 0, -1
    for entry in range(len(indices)):
        place, gap = _read_varint(data, place)
        place, value = _read_varint(data, place)
        if not 0 <= gap < elements - last - 1:
            return False
        last = indices[entry] = last + 1 + gap
        values[entry] = (value >> 1) ^ -(value & 1)
    return place == len(data)


@inlined
def _write_varint(data: Array, place: int, number: int) -> int:
    while number >= 0x80:
        data[Unsigned(place)] = number | 0x80
        place, number = place + 1, number >> 7
    data[Unsigned(place)] = number
    return place + 1


@inlined
def _read_varint(data: Array, place: int) -> tuple[int, int]:
    number = shift = 0
    while place < len(data) and shift < 56 and data[Unsigned(place)] >= 0x80:
        number |= Int64(data[Unsigned(place)] & 0x7F) << shift
        place, shift = place + 1, shift + 7
    return place + 1, number | (Int64(data[Unsigned(place)]) << shift if place < len(data) else 0)
