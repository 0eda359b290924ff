"""The entropy coder of compact patches and packed shards, in Numba. docs/compact.md specifies it.

It codes the non-zero entries of a block, given a class for each element that both sides know. A position is coded as a
gap between ranks among the members of its class, and each class has its own statistics. Rank and select use a table of
counts and vector compares: one mispredicted branch for each entry would cost as much as decoding it.
"""

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.range_coder import CODER, GAP, MAGNITUDE, Coder, code_bits, code_number, finish, start
from pulse_kernels.simd import LANES, SYMBOLS, count_lanes, count_up_to, lanes_between, store_fields

MAX_CLASS = 254
_PADDING = 255

# Each class costs a pass over the block, so the lowest classes share one pass while they hold 1/32 of the entries.
_MERGED_SHARE = 32
_SLACK_BYTES = 16  # the coder writes a few bytes that the message does not keep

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
    message = _encode(_new_state(), np.empty(max_bytes + _SLACK_BYTES, np.uint8), classes, indices, values)
    return message.tobytes() if 0 < len(message) <= max_bytes else None


def decode(classes: Array, payload: bytes) -> tuple[Array, Array]:
    """Decodes a block. Any bytes give increasing indices within the block, and non-zero int64 values."""
    if not payload:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    return _decode(_new_state(), np.frombuffer(bytearray(payload), np.uint8), classes)


def _new_state() -> Array:
    """Allocates a zeroed coder as bytes. Numba dispatches faster on those than on a record, which owns no memory."""
    return np.frombuffer(bytearray(CODER.itemsize), np.uint8)


@compiled
def _encode(state: Array, data: Array, classes: Array, indices: Array, values: Array) -> Array:
    coder = state.view(CODER)[0]
    lowest, highest, ends, order = _by_class(classes, indices)
    start(coder, data, True)
    ones_from = 0  # from this class up, every value is 1 or -1
    for entry, index in enumerate(indices):
        ones_from = max(ones_from, classes[index] + 1 if values[entry] not in (-1, 1) else 0)
    code_bits(coder, data, 24, lowest | highest << 8 | ones_from << 16)
    counts = _count_members(classes, lowest, highest)
    done = 0
    for current in range(lowest, highest + 1):
        span, before, passed = _span_of(current, lowest), counts[current - lowest], 0
        for entry in order[done : ends[current]]:
            index = indices[entry]
            rank = _rank(classes, span, before, index)
            code_number(coder, data, GAP, current, rank - passed)
            _code_value(coder, data, classes[index] if current == lowest else current, ones_from, values[entry])
            passed = rank + 1
        code_number(coder, data, GAP, current, before[-1] - passed)
        done = ends[current]
    return finish(coder, data)


@compiled
def _decode(state: Array, data: Array, classes: Array) -> tuple[Array, Array]:
    coder = state.view(CODER)[0]
    start(coder, data, False)
    header = code_bits(coder, data, 24, 0)
    lowest, highest, ones_from = header & 0xFF, min(header >> 8 & 0xFF, MAX_CLASS), header >> 16
    counts = _count_members(classes, lowest, highest)
    indices, values = np.empty(len(classes), np.int32), np.empty(len(classes), np.int64)
    count = 0
    for current in range(lowest, highest + 1):
        span, before, group, rank = _span_of(current, lowest), counts[current - lowest], 0, -1
        while True:
            rank += 1 + min(code_number(coder, data, GAP, current, 0), len(classes))
            if rank >= before[-1]:
                break
            group = _group_of(before, group, rank)
            index = indices[count] = _select(classes, span, before, group, rank)
            values[count] = _code_value(coder, data, classes[index] if current == lowest else current, ones_from, 0)
            count += 1
    return _in_order(indices[:count], values[:count], len(classes))


@inlined
def _code_value(coder: Coder, data: Array, own_class: int, ones_from: int, value: int) -> int:
    size = 0
    if own_class < ones_from:
        size = code_number(coder, data, MAGNITUDE, own_class, ~value if value < 0 else value - 1)
    return ~size if code_bits(coder, data, 1, value >> 63) else size + 1


@compiled
def _by_class(classes: Array, indices: Array) -> tuple[int, int, Array, Array]:
    """Counting-sorts the entries by pass. Returns the lowest and highest pass, where each ends, and the order."""
    counts = np.zeros(MAX_CLASS + 1, np.int64)
    for index in indices:
        counts[classes[index]] += 1
    ends = np.zeros(MAX_CLASS + 1, np.int64)
    lowest = highest = total = 0
    for current in range(MAX_CLASS + 1):
        if total <= len(indices) // _MERGED_SHARE:
            lowest = current
        else:
            ends[current] = total
        highest = current if counts[current] else highest
        total += counts[current]
    order = np.empty(len(indices), np.int64)
    for entry in range(len(indices)):
        current = max(classes[indices[entry]], lowest)
        order[ends[current]] = entry
        ends[current] += 1
    return lowest, highest, ends, order


@compiled
def _in_order(indices: Array, values: Array, size: int) -> tuple[Array, Array]:
    """Sorts distinct indices in linear time: an index's place is the number of marks before it in a bitmap."""
    marks, before = np.zeros(size // LANES + 1, np.int64), np.empty(size // LANES + 1, np.int64)
    for index in indices:
        marks[index >> 6] |= 1 << (index & 63)
    total = 0
    for word in range(len(marks)):
        before[word] = total
        total += count_lanes(marks[word])
    sorted_indices, sorted_values = np.empty(total, np.int64), np.empty(total, np.int64)
    for entry, index in enumerate(indices):
        place = before[index >> 6] + count_lanes(marks[index >> 6] & (1 << (index & 63)) - 1)
        sorted_indices[place], sorted_values[place] = index, values[entry]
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
def _rank(classes: Array, span: Span, before: Array, index: int) -> int:
    """Returns how many members of the span come before `index`. `before` is the span's row of counts."""
    return int(before[index // _GROUP]) + _count(classes, index - index % _GROUP, span, index % _GROUP)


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
    first, rank = group * _GROUP, rank - before[group]
    index, skipped, total = first, 0, 0
    for word in range(0, _GROUP - LANES, LANES):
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
    """Counts the span's members among the first `length` elements of the group that starts at `first`."""
    total = 0
    for word in range(0, _GROUP, LANES):
        wanted = -1 if length >= word + LANES else (1 << max(length - word, 0)) - 1
        total += count_lanes(lanes_between(classes, first + word, span[0], span[1]) & wanted)
    return total
