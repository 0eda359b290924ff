"""The adaptive model that the range coder's writer and reader share, in Numba. docs/compact.md specifies it."""

import numpy as np

from pulse_kernels.jit import Array, Unsigned, compiled, inlined
from pulse_kernels.simd import SYMBOLS, adapt_distribution, bit_length

GAP, MAGNITUDE = 0, 1
"""The two kinds of number. Each has a running mean for each class, and distributions that its classes share."""

TOTAL_BITS = 20  # the precision of a distribution's probabilities
# A symbol stands for a span of numbers, counted in units of about a quarter of the mean. The last one is an escape.
SPAN_BITS = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 7])
FIRST = np.cumsum([0, *1 << SPAN_BITS])
ESCAPE = SYMBOLS - 1

_POINT = 12  # a mean's fractional bits
_MAX_AVERAGED = 1 << 50
# How many observations a mean and a distribution average over, and how many a distribution's prior counts for.
_MEAN_MEMORY, _DISTRIBUTION_MEMORY = 128, 256
_PRIOR_WEIGHTS = (128, 16)  # by kind: gaps are nearly geometric, and magnitudes seldom are
_FIRST_MEANS = (1, 64)
_CLASSES, _MEAN_LENGTHS, _CACHE_LINE = 256, 64, 64
# A distribution is where each symbol's share starts, then where the last one ends, then its weight.
_WEIGHT, _ROW = SYMBOLS + 1, 2 * SYMBOLS

Model = tuple[Array, Array, Array]
"""Means and their weights, by kind and class. Then the distributions, by kind and bit length of the mean."""


@compiled
def new_model() -> Model:
    rows = np.zeros(2 * _MEAN_LENGTHS * _ROW + SYMBOLS, np.int32)
    aligned = rows[-np.int64(rows.ctypes.data) % _CACHE_LINE // rows.itemsize :]
    return np.zeros(2 * _CLASSES, np.int64), np.zeros(2 * _CLASSES, np.int64), aligned


@inlined
def predict(model: Model, kind: int, own_class: int) -> tuple[int, int]:
    """Returns where the next number's distribution begins, and the bit length of its unit less one."""
    means, weights, distributions = model
    slot = Unsigned(kind * _CLASSES + own_class)
    if weights[slot] == 0:
        _init_mean(means, weights, kind, own_class)
    length = bit_length(means[slot])
    row, unit_bits = (kind * _MEAN_LENGTHS + length) * _ROW, max(0, length - _POINT - 3)
    if distributions[Unsigned(row + _WEIGHT)] == 0:
        _init_distribution(distributions, row, means[slot], unit_bits, _PRIOR_WEIGHTS[kind])
    return row, unit_bits


@inlined
def share_of(model: Model, row: int, symbol: int) -> tuple[int, int]:
    """Returns where a symbol's share of a distribution starts and ends."""
    return model[2][Unsigned(row + symbol)], model[2][Unsigned(row + symbol + 1)]


@inlined
def learn(model: Model, kind: int, own_class: int, row: int, symbol: int, number: int) -> None:
    means, weights, distributions = model
    slot, place = Unsigned(kind * _CLASSES + own_class), Unsigned(row + _WEIGHT)
    weight = distributions[place] = min(distributions[place] + 1, _DISTRIBUTION_MEMORY)
    adapt_distribution(distributions, row, symbol, 1 << TOTAL_BITS, bit_length(weight) - 1)
    weight = weights[slot] = min(weights[slot] + 1, _MEAN_MEMORY)
    means[slot] += ((min(number, _MAX_AVERAGED) << _POINT) - means[slot]) >> (bit_length(weight) - 1)


@inlined
def _init_mean(means: Array, weights: Array, kind: int, own_class: int) -> None:
    """Sets a class's first mean from the class below. An ulp doubles, so changes are half as frequent and as large."""
    slot = kind * _CLASSES + own_class
    means[slot], weights[slot] = _FIRST_MEANS[kind] << _POINT, 1
    if own_class and weights[slot - 1]:
        below = means[slot - 1]
        means[slot] = min(below, _MAX_AVERAGED) << 1 if kind == GAP else below >> 1


@inlined
def _init_distribution(distributions: Array, row: int, mean: int, unit_bits: int, weight: int) -> None:
    """Sets a distribution to its prior: near the geometric one of this mean, with a heavier tail."""
    half, whole = 1 << (_POINT - 1), (1 << TOTAL_BITS) - SYMBOLS
    rest = whole
    for symbol in range(ESCAPE):
        span = 1 << SPAN_BITS[symbol]
        share = (rest * span << _POINT) // (((mean + half) >> unit_bits) + span * half)
        rest -= min(share, rest * 3 // 4 if symbol else rest)
        distributions[row + symbol + 1] = whole - rest + symbol + 1
    distributions[row + SYMBOLS], distributions[row + _WEIGHT] = 1 << TOTAL_BITS, weight
