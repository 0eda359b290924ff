"""A counter-based random generator: its outputs can be drawn in any order, and are the same on every device."""

from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # SplitMix64's constants, as signed 64-bit integers
_MIX = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def splitmix(key: Tensor, counter: Tensor) -> Tensor:
    """Returns output number `counter` of the SplitMix64 generator seeded with `key`. Both are int64."""
    state = key + (counter + 1) * _GOLDEN
    for shift, multiplier in _MIX:
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        state *= multiplier
    return state
