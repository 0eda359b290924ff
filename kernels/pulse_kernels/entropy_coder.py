"""The entropy coder of compact patches and packed shards, in Numba. docs/compact.md specifies it.

It codes the non-zero entries of a block, given a class for each element that both sides know. A position is coded as a
gap between ranks among the members of its class, and each class has its own statistics. Rank and select use a table of
counts and vector compares: one mispredicted branch for each entry would cost as much as decoding it.
"""

import numpy as np

from pulse_kernels.jit import Array, Int64, Unsigned, compiled, inlined
from pulse_kernels.range_coder import (
    finish_writing,
    read_bits,
    read_number,
    start_reading,
    start_writing,
    write_bits,
    write_number,
)
from pulse_kernels.range_model import GAP, MAGNITUDE, new_model
from pulse_kernels.simd import LANES, SYMBOLS, count_lanes, count_up_to, lanes_between, nth_lane, store_fields

MAX_CLASS = 254
_PADDING = 255

# Each class costs a pass over the block, so the lowest classes share one pass while they hold 1/32 of the entries.
_MERGED_SHARE = 32

_GROUP = 4 * LANES
_GROUPS_IN_CACHE = 64

Span = tuple[int, int]
"""A range of classes: its lowest and its highest."""


@compiled
def new_classes(size: int) -> Array:
    """Allocates the classes of `size` elements for the caller to fill, padded to whole groups with no class."""
    padded = (size // _GROUP + 1) * _GROUP
    classes = np.empty(padded + LANES, np.uint8)
    classes = classes[-np.int64(classes.ctypes.data) % LANES :][:padded]  # so that no load straddles two cache lines
    classes[size:] = _PADDING
    return classes


@compiled
def exponents(bits: Array, mantissa_bits: int, exponent_bits: int) -> Array:
    """Returns each float's exponent as its class, from its bits as an integer. With no exponent bits, all are 0."""
    classes = new_classes(len(bits))
    whole, mask = len(bits) - len(bits) % LANES, (1 << exponent_bits) - 1
    for first in range(0, whole, LANES):
        store_fields(bits, classes, first, mantissa_bits, mask, MAX_CLASS)
    for index in range(whole, len(bits)):
        classes[index] = min(bits[index] >> mantissa_bits & mask, MAX_CLASS)
    return classes


def encode(classes: Array, indices: Array, values: Array, max_bytes: int) -> bytes | None:
    """Encodes entries as a block, or returns None if that takes more than `max_bytes`.

    `classes` come from `new_classes`, `indices` increase, and `values` are non-zero int64.
    """
    if not len(indices):
        return b""
    message = _encode(classes, indices, values)
    return message.tobytes() if len(message) <= max_bytes else None


def decode(classes: Array, payload: bytes) -> tuple[Array, Array]:
    """Decodes a block. Any bytes give increasing indices within the block, and non-zero int64 values."""
    if not payload:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    return _decode(np.frombuffer(bytearray(payload), np.uint8), classes)


@compiled
def _encode(classes: Array, indices: Array, values: Array) -> Array:
    own_classes, lowest, highest, ones_from, starts = _choose_passes(classes, indices, values)
    counts = _count_members(classes, lowest, highest)
    ranks, in_order = np.empty(len(indices), np.int32), np.empty(len(indices), np.uint32)
    for entry in range(len(indices)):  # a counting sort by pass, after which `starts` has where each ends
        current = max(own_classes[entry], lowest)
        place = Unsigned(starts[Unsigned(current)])
        ranks[place] = _rank(classes, _span_of(current, lowest), counts, current - lowest, indices[entry])
        in_order[place], starts[Unsigned(current)] = entry, place + Unsigned(1)

    model, (ends, writer), done = new_model(), start_writing(2 * len(indices) + MAX_CLASS + 2), 0
    writer = write_bits(ends, writer, 24, lowest | highest << 8 | ones_from << 16)
    for current in range(lowest, highest + 1):
        passed = 0
        for place in range(Unsigned(done), Unsigned(starts[current])):
            writer = write_number(ends, writer, model, GAP, current, ranks[place] - passed)
            passed, own_class, value = ranks[place] + 1, own_classes[in_order[place]], values[in_order[place]]
            if own_class < ones_from:
                writer = write_number(ends, writer, model, MAGNITUDE, own_class, (value ^ value >> 63) - (value > 0))
            writer = write_bits(ends, writer, 1, value >> 63)
        writer = write_number(ends, writer, model, GAP, current, counts[current - lowest, -1] - passed)
        done = starts[current]
    return finish_writing(ends, writer)


@compiled
def _decode(message: Array, classes: Array) -> tuple[Array, Array]:
    model, (ends, reader) = new_model(), start_reading(message)
    reader, header = read_bits(ends, reader, 24)
    lowest, highest, ones_from = header & 0xFF, min(header >> 8 & 0xFF, MAX_CLASS), header >> 16
    counts = _count_members(classes, lowest, highest)
    # Room for all elements would be mapped afresh for each block, and its page faults cost a tenth of the time.
    indices, values, count = np.empty(0, np.uint32), np.empty(0, np.int64), 0
    for current in range(lowest, highest + 1):
        span, before, first, rank = _span_of(current, lowest), counts[current - lowest], count, -1
        members, group = before[-1], 0
        while rank < members:
            if count == len(indices):
                indices, values = _grown(indices, 3 * len(message)), _grown(values, 3 * len(message))
            while count < len(indices):
                reader, gap = read_number(ends, reader, model, GAP, current)
                rank += 1 + min(gap, len(classes))
                if rank >= members:
                    break
                own_class, size = current, 0
                if current == lowest and ones_from:
                    group = _group_of(before, group, rank)
                    own_class = classes[Unsigned(_select(classes, span, before, group, rank))]
                if own_class < ones_from:
                    reader, size = read_number(ends, reader, model, MAGNITUDE, own_class)
                reader, is_negative = read_bits(ends, reader, 1)
                indices[Unsigned(count)], values[Unsigned(count)] = rank, (size ^ -is_negative) + 1 - is_negative
                count += 1
        _select_all(classes, span, before, indices[first:count])
    return _in_order(indices[:count], values[:count], len(classes))


@compiled
def _grown(array: Array, least: int) -> Array:
    larger = np.empty(max(2 * len(array), least), array.dtype)
    larger[: len(array)] = array
    return larger


@compiled
def _select_all(classes: Array, span: Span, before: Array, ranks: Array) -> None:
    """Replaces increasing ranks by their members' indices. In two loops, no select has to wait for the one before."""
    groups, group = np.empty(len(ranks), np.uint32), 0
    for entry in range(len(ranks)):
        group = groups[entry] = _group_of(before, group, Int64(ranks[entry]))
    for entry in range(len(ranks)):
        ranks[entry] = _select(classes, span, before, Int64(groups[entry]), Int64(ranks[entry]))


@compiled
def _choose_passes(classes: Array, indices: Array, values: Array) -> tuple[Array, int, int, int, Array]:
    """Returns each entry's class, the three numbers of the block's header, and where each pass's entries start."""
    own_classes, counts = np.empty(len(indices), np.uint8), np.zeros(MAX_CLASS + 1, np.int64)
    ones_from = 0  # from this class up, every value is 1 or -1
    for entry in range(len(indices)):
        own_class = own_classes[entry] = classes[Unsigned(indices[entry])]
        counts[own_class] += 1
        ones_from = max(ones_from, (own_class + 1) * (abs(values[entry]) != 1))
    starts = np.zeros(MAX_CLASS + 1, np.int64)
    lowest = highest = total = 0
    for current in range(MAX_CLASS + 1):
        if total <= len(indices) // _MERGED_SHARE:
            lowest = current
        else:
            starts[current] = total
        highest = current if counts[current] else highest
        total += counts[current]
    return own_classes, lowest, highest, ones_from, starts


@compiled
def _in_order(indices: Array, values: Array, size: int) -> tuple[Array, Array]:
    """Sorts distinct indices in linear time: an index's place is the number of marks before it in a bitmap."""
    marks, before = np.zeros(size // LANES + 1, np.int64), np.empty(size // LANES + 1, np.uint32)
    for index in indices:
        marks[Unsigned(index >> 6)] |= 1 << np.int64(index & 63)
    total = 0
    for word in range(len(marks)):
        before[word] = total
        total += count_lanes(marks[word])
    sorted_indices, sorted_values = np.empty(total, np.int64), np.empty(total, np.int64)
    for entry in range(len(indices)):
        word, bit = Unsigned(indices[entry] >> 6), np.int64(indices[entry] & 63)
        place = Unsigned(before[word] + count_lanes(marks[word] & (1 << bit) - 1))
        sorted_indices[place], sorted_values[place] = indices[entry], values[entry]
    return sorted_indices, sorted_values


@inlined
def _span_of(current: int, lowest: int) -> Span:
    """Returns the classes of a pass: only `current`, except that pass `lowest` includes all classes below it."""
    return current if current > lowest else 0, current


@compiled
def _count_members(classes: Array, lowest: int, highest: int) -> Array:
    """Builds a row for each pass: how many of its members lie before each group, and then their total, repeated."""
    groups = len(classes) // _GROUP
    counts = np.empty((max(highest + 1 - lowest, 0), groups + SYMBOLS), np.int32)
    counts[:, 0] = 0
    for first in range(0, groups, _GROUPS_IN_CACHE):
        for current in range(lowest, highest + 1):
            span, before = _span_of(current, lowest), counts[current - lowest]
            total, end = before[first], min(first + _GROUPS_IN_CACHE, groups)
            for group in range(first, end):
                total += _count(classes, group * _GROUP, span, _GROUP)
                before[group + 1] = total
            before[end : end + SYMBOLS] = total
    return counts


@inlined
def _rank(classes: Array, span: Span, counts: Array, row: int, index: int) -> int:
    """Returns how many members of the span come before `index`. `row` is the span's row of counts."""
    offset = index & (_GROUP - 1)
    return int(counts[Unsigned(row), Unsigned(index) // Unsigned(_GROUP)]) + _count(
        classes, index - offset, span, offset
    )


@inlined
def _group_of(before: Array, earliest: int, rank: int) -> int:
    """Finds the group that holds the member of this rank, which must exist. It compares many groups at a time."""
    while True:
        passed = count_up_to(before, earliest + 1, rank)
        earliest += passed
        if passed < SYMBOLS:
            return earliest


@inlined
def _select(classes: Array, span: Span, before: Array, group: int, rank: int) -> int:
    """Returns the index of the member of this rank, which lies in `group`."""
    first, rank = group * _GROUP, rank - before[Unsigned(group)]
    index, skipped, total = first, 0, 0
    for word in range(0, _GROUP - LANES, LANES):
        total += count_lanes(lanes_between(classes, first + word, span[0], span[1]))
        further = (total - rank - 1) >> 63  # all ones if the member comes after these
        index, skipped = index + (LANES & further), max(skipped, total & further)
    return index + int(nth_lane(lanes_between(classes, index, span[0], span[1]), rank - skipped))


@inlined
def _count(classes: Array, first: int, span: Span, length: int) -> int:
    """Counts the span's members among the first `length` elements of the group that starts at `first`."""
    total = 0
    for word in range(0, _GROUP, LANES):
        wanted = -1 if length >= word + LANES else (1 << max(length - word, 0)) - 1
        total += count_lanes(lanes_between(classes, first + word, span[0], span[1]) & wanted)
    return total
