"""Between an element's index in a block, and its rank among the members of a span of classes.

A census counts each span's members group by group, with vector compares. After that, neither direction takes a branch
that is hard to predict: one of those for each entry would cost as much as decoding it.
"""

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.simd import LANES, SYMBOLS, count_lanes, count_up_to, lanes_between

GROUP = 4 * LANES
_GROUPS_IN_CACHE = 64

Span = tuple[int, int]
"""A lowest and a highest class."""


@inlined
def span_of(current: int, lowest: int) -> Span:
    """Each class is a span by itself, but `lowest` takes in all those below it."""
    return current if current > lowest else 0, current


@compiled
def take_census(classes: Array, lowest: int, highest: int) -> Array:
    """A row for each span: how many of its members lie before each group, and then their total, repeated."""
    groups = len(classes) // GROUP
    census = np.empty((max(highest + 1 - lowest, 0), groups + SYMBOLS), np.int32)
    census[:, 0] = 0
    for first in range(0, groups, _GROUPS_IN_CACHE):
        for current in range(lowest, highest + 1):
            span, before = span_of(current, lowest), census[current - lowest]
            total, end = before[first], min(first + _GROUPS_IN_CACHE, groups)
            for group in range(first, end):
                total += _count(classes, group * GROUP, span, GROUP)
                before[group + 1] = total
            before[end : end + SYMBOLS] = total
    return census


@inlined
def rank_of(classes: Array, span: Span, before: Array, index: int) -> int:
    """`before` is the span's row of the census."""
    return int(before[index // GROUP]) + _count(classes, index - index % GROUP, span, index % GROUP)


@inlined
def group_of(before: Array, earliest: int, rank: int) -> int:
    """The group that holds the member of this rank, which must exist. It looks at many groups at a time."""
    while True:
        passed = count_up_to(before, earliest + 1, rank)
        earliest += passed
        if passed < SYMBOLS:
            return earliest


@inlined
def index_of(classes: Array, span: Span, before: Array, group: int, rank: int) -> int:
    first, rank = group * GROUP, rank - before[group]
    index, skipped, total = first, 0, 0
    for word in range(0, GROUP - LANES, LANES):
        total += count_lanes(lanes_between(classes, first + word, span[0], span[1]))
        further = (total - rank - 1) >> 63  # all ones if the member comes after these
        index, skipped = index + (LANES & further), max(skipped, total & further)
    lanes, rank = lanes_between(classes, index, span[0], span[1]), rank - skipped
    for width in (32, 16, 8, 4, 2, 1):
        below = count_lanes(lanes & ((1 << width) - 1))
        further = (below - rank - 1) >> 63
        index, lanes, rank = index + (width & further), lanes >> (width & further), rank - (below & further)
    return index


@inlined
def _count(classes: Array, first: int, span: Span, length: int) -> int:
    """The members among `length` elements of the group that starts at `first`."""
    total = 0
    for word in range(0, GROUP, LANES):
        wanted = -1 if length >= word + LANES else (1 << max(length - word, 0)) - 1
        total += count_lanes(lanes_between(classes, first + word, span[0], span[1]) & wanted)
    return total
