"""An adaptive range coder for natural numbers, in Numba. docs/compact.md specifies it.

Range-coded symbols fill a message from its front, and plain bits fill it from its back. Each `code_` function writes
its last argument or reads it, as `coder.writing` says, and returns it. So the encoder and the decoder share one model
by construction. Whatever bytes a reader is given, it stays in bounds and terminates.
"""

from typing import Any

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.simd import SYMBOLS, adapt_distribution, bit_length, count_up_to

GAP, MAGNITUDE = 0, 1
"""The two kinds of number. Each has a running mean for each class, and distributions that its classes share."""

_WINDOW_BITS, _MIN_RANGE_BITS, _STEP_BYTES = 56, 32, 3
_WORD_BITS = 32  # plain bits move this many at a time
_TOTAL_BITS = 20  # the precision of a distribution's probabilities
_POINT = 12  # a mean's fractional bits
_MAX_AVERAGED = 1 << 50
# How many observations a mean and a distribution average over, and how many a distribution's prior counts for.
_MEAN_MEMORY, _DISTRIBUTION_MEMORY = 128, 256
_PRIOR_WEIGHTS = (128, 16)  # by kind: gaps are nearly geometric, and magnitudes seldom are
_FIRST_MEANS = (1, 64)

# A symbol stands for a span of numbers, counted in units of about a quarter of the mean. The last one is an escape.
_SPAN_BITS = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 7])
_FIRST = np.cumsum([0, *1 << _SPAN_BITS])
_SYMBOL_OF = np.repeat(np.arange(SYMBOLS), [*1 << _SPAN_BITS, 1])
_ESCAPE = SYMBOLS - 1

# A distribution is where each symbol's share starts, then where the last one ends, then its weight.
_WEIGHT = SYMBOLS + 1
CODER = np.dtype(
    [
        ("writing", np.int64),
        ("low", np.int64),  # for a reader: how far the message lies above the low end of the range
        ("range", np.int64),
        ("front", np.int64),  # bytes used at each end
        ("back", np.int64),
        ("bits", np.int64),  # plain bits on their way in or out, the earliest lowest
        ("bit_count", np.int64),
        ("means", np.int64, (2, 256)),  # by kind and class
        ("weights", np.int64, (2, 256)),
        ("distributions", np.int32, (2, 64, _WEIGHT + 1)),  # by kind and bit length of the mean
    ],
    align=True,
)
Coder = Any


@compiled
def start(coder: Coder, data: Array, writing: bool) -> None:
    """Initializes `coder`, a zeroed `CODER` record, to write or read `data`."""
    coder.writing, coder.range = writing, 1 << _WINDOW_BITS
    if not writing:
        _read_front(coder, data, _WINDOW_BITS // 8)


@compiled
def finish(coder: Coder, data: Array) -> Array:
    """Returns the message, or an empty array if it did not fit in `data`."""
    for free_bytes in range(6, 2, -1):  # whatever follows in these, the message stays within the range
        size = 1 << 8 * free_bytes
        rounded = (coder.low + size - 1) & -size
        if rounded + size <= coder.low + coder.range:
            break
    front, back = coder.front + _WINDOW_BITS // 8 - free_bytes, coder.back + (coder.bit_count + 7) // 8
    coder.low = rounded
    for _ in range(2):
        _write_front(coder, data)
    _write_back(coder, data)
    if coder.front + coder.back > len(data):
        return data[:0]
    for place in range(back):
        data[front + place] = data[len(data) - back + place]
    return data[: front + back]


@inlined
def code_number(coder: Coder, data: Array, kind: int, own_class: int, number: int) -> int:
    """Codes a number below 2^63 as a symbol and an offset in the symbol's span."""
    means, weights = coder.means[kind], coder.weights[kind]
    if weights[own_class] == 0:
        _init_mean(means, weights, kind, own_class)
    mean = means[own_class]
    unit_bits = max(0, bit_length(mean) - _POINT - 3)
    distribution = coder.distributions[kind, bit_length(mean)]
    if distribution[_WEIGHT] == 0:
        _init_distribution(distribution, mean, unit_bits)
        distribution[_WEIGHT] = _PRIOR_WEIGHTS[kind]

    symbol = _code_symbol(coder, data, distribution, _SYMBOL_OF[min(number >> unit_bits, _FIRST[_ESCAPE])])
    if symbol == _ESCAPE:
        first, plain_bits = 0, code_bits(coder, data, 6, bit_length(number))
    else:
        first, plain_bits = _FIRST[symbol] << unit_bits, _SPAN_BITS[symbol] + unit_bits
    offset, done = 0, 0
    while plain_bits - done >= _WORD_BITS:
        offset |= code_bits(coder, data, _WORD_BITS - 1, (number - first) >> done) << done
        done += _WORD_BITS - 1
    number = first + (offset | code_bits(coder, data, plain_bits - done, (number - first) >> done) << done)

    weight = weights[own_class] = min(weights[own_class] + 1, _MEAN_MEMORY)
    means[own_class] = mean + (((min(number, _MAX_AVERAGED) << _POINT) - mean) >> (bit_length(weight) - 1))
    return number


@inlined
def code_bits(coder: Coder, data: Array, count: int, bits: int) -> int:
    """Codes the low `count` bits of `bits` as plain bits. `count` is below `_WORD_BITS`."""
    mask = (1 << count) - 1
    if coder.writing:
        coder.bits |= (bits & mask) << coder.bit_count
        coder.bit_count += count
        if coder.bit_count >= _WORD_BITS:
            _write_back(coder, data)
    else:
        if coder.bit_count < count:
            _read_back(coder, data)
        bits = coder.bits
        coder.bits >>= count
        coder.bit_count -= count
    return bits & mask


@inlined
def _code_symbol(coder: Coder, data: Array, distribution: Array, symbol: int) -> int:
    part = coder.range >> _TOTAL_BITS
    if not coder.writing:
        symbol = count_up_to(distribution, 0, np.uint64(coder.low) // np.uint64(part)) - 1
    below = part * distribution[symbol]
    coder.range = part * distribution[symbol + 1] - below
    coder.low = coder.low + below if coder.writing else min(coder.low - below, coder.range - 1)
    if coder.range >> _MIN_RANGE_BITS == 0:
        coder.range <<= 8 * _STEP_BYTES
        _write_front(coder, data) if coder.writing else _read_front(coder, data, _STEP_BYTES)

    weight = distribution[_WEIGHT] = min(distribution[_WEIGHT] + 1, _DISTRIBUTION_MEMORY)
    adapt_distribution(distribution, symbol, 1 << _TOTAL_BITS, bit_length(weight) - 1)
    return symbol


@compiled
def _init_mean(means: Array, weights: Array, kind: int, own_class: int) -> None:
    """Sets a class's first mean from the class below. An ulp doubles, so changes are half as frequent and as large."""
    means[own_class], weights[own_class] = _FIRST_MEANS[kind] << _POINT, 1
    if own_class and weights[own_class - 1]:
        below = means[own_class - 1]
        means[own_class] = min(below, _MAX_AVERAGED) << 1 if kind == GAP else below >> 1


@compiled
def _init_distribution(distribution: Array, mean: int, unit_bits: int) -> None:
    """Sets a distribution to its prior: near the geometric one of this mean, with a heavier tail."""
    half, whole = 1 << (_POINT - 1), (1 << _TOTAL_BITS) - SYMBOLS
    rest = whole
    for symbol in range(_ESCAPE):
        span = 1 << _SPAN_BITS[symbol]
        share = (rest * span << _POINT) // (((mean + half) >> unit_bits) + span * half)
        rest -= min(share, rest * 3 // 4 if symbol else rest)
        distribution[symbol + 1] = whole - rest + symbol + 1
    distribution[SYMBOLS] = 1 << _TOTAL_BITS


@inlined
def _read_front(coder: Coder, data: Array, count: int) -> None:
    for place in range(coder.front, coder.front + count):
        coder.low = coder.low << 8 | (data[place] if place < len(data) else 0)
    coder.front += count


@inlined
def _read_back(coder: Coder, data: Array) -> None:
    for place in range(coder.back, coder.back + _WORD_BITS // 8):
        coder.bits |= (data[len(data) - 1 - place] if place < len(data) else 0) << coder.bit_count
        coder.bit_count += 8
    coder.back += _WORD_BITS // 8


@inlined
def _write_front(coder: Coder, data: Array) -> None:
    """Moves the top bytes of `low` to the front of the message. Once the two ends have met, it only counts them."""
    first = coder.front
    coder.front += _STEP_BYTES
    if coder.front + coder.back <= len(data):
        carry = coder.low >> _MIN_RANGE_BITS
        for place in range(coder.front - 1, -1, -1):
            carry += data[place] if place < first else 0
            data[place] = carry & 0xFF
            carry >>= 8
            if place <= first and not carry:
                break
    coder.low = (coder.low & ((1 << _MIN_RANGE_BITS) - 1)) << 8 * _STEP_BYTES


@inlined
def _write_back(coder: Coder, data: Array) -> None:
    for _ in range(_WORD_BITS // 8):
        coder.back += 1
        if coder.front + coder.back <= len(data):
            data[len(data) - coder.back] = coder.bits & 0xFF
        coder.bits >>= 8
    coder.bit_count -= _WORD_BITS
