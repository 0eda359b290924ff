"""An adaptive range coder for natural numbers, in Numba. docs/compact.md specifies it.

Each function writes its last argument or reads it, as the coder's direction says, and returns it. So the encoder and
the decoder share one model by construction. Whatever bytes a reader is given, it stays in bounds and terminates.
"""

from typing import Any

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.simd import bit_length

STREAMS = 512
"""Each stream of numbers has its own running mean. The lower and the upper half each share their odds."""

_WINDOW_BITS, _MIN_RANGE_BITS, _REFILL_BYTES = 56, 32, 3
_MAX_RAW_BITS = 16
_ODDS_BITS = 16
_MEAN_BITS = 12  # after the point
_MAX_AVERAGED = 1 << 50
_BUCKETS = 8  # with odds of their own; later ones share the last's
_EVEN_BUCKETS = 4  # after these, each is twice as wide as the one before
_MAX_WIDTH_BITS = 62
# Means and odds are averages over at most _MEMORY observations. A prior counts for _PRIOR_WEIGHT of them.
_MEMORY, _PRIOR_WEIGHT = 128, 32

CODER = np.dtype(
    [
        ("low", np.int64),  # for a reader: how far the message lies above the low end of the range
        ("range", np.int64),
        ("position", np.int64),
        ("means", np.int64, (STREAMS, 2)),  # value, weight
        ("odds", np.int32, (2, 64, _BUCKETS, 2, 2)),  # half of the streams, level, bucket, stop or half: value, weight
    ],
    align=True,
)
Coder = Any


@inlined
def start(coder: Coder, data: Array, writing: bool) -> None:
    """`coder` is a zeroed `CODER` record."""
    coder.range = 1 << _WINDOW_BITS
    if not writing:
        _read_bytes(coder, data, _WINDOW_BITS // 8)


@compiled
def finish(coder: Coder, data: Array) -> int:
    """Returns the message's length. If that exceeds `data`, the message did not fit."""
    for spare_bits in (48, 40, 32):  # a reader takes missing bytes as zeros, so end on a round number
        rounded = -(-coder.low >> spare_bits) << spare_bits
        if rounded < coder.low + coder.range:
            break
    coder.low = rounded
    _write_bytes(coder, data)
    length: int = coder.position
    while 1 < length <= len(data) and data[length - 1] == 0:
        length -= 1
    return length


@inlined
def code_bits(coder: Coder, data: Array, writing: bool, count: int, bits: int) -> int:
    """The low `count` bits of `bits`, at even odds."""
    result = 0
    while count:
        width = min(count, _MAX_RAW_BITS)
        count -= width
        coder.range >>= width
        if writing:
            piece = bits >> count & (1 << width) - 1
            coder.low += piece * coder.range
        else:
            piece = min(np.int64(np.uint64(coder.low) // np.uint64(coder.range)), (1 << width) - 1)
            coder.low = min(coder.low - piece * coder.range, coder.range - 1)
        result = result << width | piece
        _renormalise(coder, data, writing)
    return result


@inlined
def code_number(coder: Coder, data: Array, writing: bool, stream: int, number: int) -> int:
    """A number below 2^63: which bucket it is in, which half of that, and the remaining bits as they are."""
    means = coder.means
    if means[stream, 1] == 0:
        means[stream, 0] = means[stream - 1, 0] if stream and means[stream - 1, 1] else 4 << _MEAN_BITS
        means[stream, 1] = 1
    mean = means[stream, 0]
    level = bit_length(mean)
    width_bits = max(0, level - _MEAN_BITS - 2)
    odds = coder.odds[stream * 2 // STREAMS, level]
    if odds[0, 0, 1] == 0:
        _expect_geometric(odds, mean, width_bits)

    bucket = first = 0
    while width_bits <= _MAX_WIDTH_BITS:
        beyond = (number - first) >> width_bits != 0
        if not _code_flag(coder, data, writing, odds[min(bucket, _BUCKETS - 1), 0], beyond):
            break
        first += 1 << width_bits
        bucket += 1
        width_bits += bucket >= _EVEN_BUCKETS
    offset = 0
    if width_bits:
        width_bits -= 1
        upper = (number - first) >> width_bits != 0
        offset = _code_flag(coder, data, writing, odds[min(bucket, _BUCKETS - 1), 1], upper) << width_bits
        offset |= code_bits(coder, data, writing, width_bits, number - first)
    number = (first + offset) & (2**63 - 1)

    weight = means[stream, 1] = min(means[stream, 1] + 1, _MEMORY)
    means[stream, 0] = mean + ((min(number, _MAX_AVERAGED) << _MEAN_BITS) - mean >> bit_length(weight) - 1)
    return number


@compiled
def _expect_geometric(odds: Array, mean: int, width_bits: int) -> None:
    """Starts a level's odds near those of a geometric distribution. From there they follow the data."""
    half = 1 << _MEAN_BITS - 1
    for bucket in range(_BUCKETS):
        width = 1 << max(0, bucket + 1 - _EVEN_BUCKETS)
        stop = (width << _MEAN_BITS + _ODDS_BITS) // ((mean + half >> width_bits) + width * half)
        stop = min(stop, 3 << _ODDS_BITS - 2 if bucket else (1 << _ODDS_BITS) - 1)
        odds[bucket, 0, 0], odds[bucket, 1, 0] = stop, (1 << _ODDS_BITS - 1) + (stop >> 3)
        odds[bucket, 0, 1] = odds[bucket, 1, 1] = _PRIOR_WEIGHT


@inlined
def _code_flag(coder: Coder, data: Array, writing: bool, odds: Array, flag: bool) -> bool:
    """`odds` holds the probability of False, and its weight."""
    split = (coder.range >> _ODDS_BITS) * odds[0]
    if writing:
        coder.low += split if flag else 0
    else:
        flag = coder.low >= split
        coder.low -= split if flag else 0
    coder.range = coder.range - split if flag else split
    odds[1] = min(odds[1] + 1, _MEMORY)
    rate = bit_length(odds[1]) - 1
    odds[0] += -(odds[0] >> rate) if flag else (1 << _ODDS_BITS) - odds[0] >> rate
    _renormalise(coder, data, writing)
    return flag


@inlined
def _renormalise(coder: Coder, data: Array, writing: bool) -> None:
    if coder.range >> _MIN_RANGE_BITS == 0:
        coder.range <<= 8 * _REFILL_BYTES
        if writing:
            _write_bytes(coder, data)
        else:
            _read_bytes(coder, data, _REFILL_BYTES)


@inlined
def _read_bytes(coder: Coder, data: Array, count: int) -> None:
    for position in range(coder.position, coder.position + count):
        coder.low = coder.low << 8 | (data[position] if position < len(data) else 0)
    coder.position += count


@inlined
def _write_bytes(coder: Coder, data: Array) -> None:
    """Once `data` is full, bytes are only counted."""
    position = coder.position
    coder.position += _REFILL_BYTES
    if coder.position <= len(data):
        carry = coder.low >> _MIN_RANGE_BITS
        for place in range(position + _REFILL_BYTES - 1, -1, -1):
            carry += data[place] if place < position else 0
            data[place] = carry & 0xFF
            carry >>= 8
            if place <= position and not carry:
                break
    coder.low = (coder.low & (1 << _MIN_RANGE_BITS) - 1) << 8 * _REFILL_BYTES
