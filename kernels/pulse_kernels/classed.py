"""Codes the non-zero entries of a block, given a class for each element that both sides know. See docs/compact.md.

The classes are taken one at a time. A position is coded as a gap among the elements of its class, and each class has
its own statistics. So the better the classes tell likely entries from unlikely ones, the fewer bits it takes.
"""

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.rangecoder import CODER, GAP, MAGNITUDE, Coder, code_bits, code_number, finish, start
from pulse_kernels.ranks import GROUP, group_of, index_of, rank_of, span_of, take_census
from pulse_kernels.simd import LANES, count_lanes, store_fields

MAX_CLASS = 254
_PADDING = 255

# Each class costs a pass over the block. The lowest ones, which hold one in so many entries, share a pass.
_MERGED_SHARE = 32
_SLACK_BYTES = 16  # the coder writes a few bytes that the message does not keep


@compiled
def new_classes(size: int) -> Array:
    """For the caller to fill the first `size` of. The rest pads them to whole groups, and is in no class."""
    padded = (size // GROUP + 1) * GROUP
    classes = np.empty(padded + LANES, np.uint8)
    classes = classes[-np.int64(classes.ctypes.data) % LANES :][:padded]  # so that no load straddles two cache lines
    classes[size:] = _PADDING
    return classes


@compiled
def exponents(bits: Array, mantissa_bits: int, exponent_bits: int) -> Array:
    """The exponent of each float as its class, from its bits as an integer. With no exponent bits, all are 0."""
    classes = new_classes(len(bits))
    whole, mask = len(bits) - len(bits) % LANES, (1 << exponent_bits) - 1
    for first in range(0, whole, LANES):
        store_fields(bits, classes, first, mantissa_bits, mask, MAX_CLASS)
    for index in range(whole, len(bits)):
        classes[index] = min(bits[index] >> mantissa_bits & mask, MAX_CLASS)
    return classes


def encode(classes: Array, indices: Array, values: Array, max_bytes: int) -> bytes | None:
    """`classes` come from `new_classes`, `indices` increase, and `values` are non-zero int64.

    Returns None if that takes more than `max_bytes`.
    """
    if not len(indices):
        return b""
    message = _encode(_new_state(), np.empty(max_bytes + _SLACK_BYTES, np.uint8), classes, indices, values)
    return message.tobytes() if 0 < len(message) <= max_bytes else None


def decode(classes: Array, payload: bytes) -> tuple[Array, Array]:
    """Any bytes decode to something: increasing indices within the block, and non-zero int64 values."""
    if not payload:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    return _decode(_new_state(), np.frombuffer(bytearray(payload), np.uint8), classes)


def _new_state() -> Array:
    """As plain bytes, which Numba dispatches on faster than on a record. Python owns it: a record owns nothing."""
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
    census = take_census(classes, lowest, highest)
    done = 0
    for current in range(lowest, highest + 1):
        span, before, passed = span_of(current, lowest), census[current - lowest], 0
        for entry in order[done : ends[current]]:
            index = indices[entry]
            rank = rank_of(classes, span, before, index)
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
    census = take_census(classes, lowest, highest)
    indices, values = np.empty(len(classes), np.int32), np.empty(len(classes), np.int64)
    count = 0
    for current in range(lowest, highest + 1):
        span, before, group, rank = span_of(current, lowest), census[current - lowest], 0, -1
        while True:
            rank += 1 + min(code_number(coder, data, GAP, current, 0), len(classes))
            if rank >= before[-1]:
                break
            group = group_of(before, group, rank)
            index = indices[count] = index_of(classes, span, before, group, rank)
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
    """The lowest and highest pass, and a counting sort of the entries by pass: where each ends, and the order."""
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
