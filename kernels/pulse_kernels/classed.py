"""Codes the non-zero entries of a block, given a class for each element that both sides know. See docs/compact.md.

The classes are taken one at a time. A position is coded as a gap among the elements of its class, and each class has
its own statistics. So the better the classes tell likely entries from unlikely ones, the fewer bits it takes.
"""

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.rangecoder import CODER, Coder, code_bits, code_number, finish, start
from pulse_kernels.simd import LANES, count_lanes, equal_lanes

MAX_CLASS = 254
_PADDING = 255
_MAGNITUDES = 256  # class c has its gaps in stream c, and its magnitudes in stream _MAGNITUDES + c

# Each class costs a pass over the block. The lowest ones, which hold this share of the entries, share a pass.
_MERGED_SHARE = 32


def encode(classes: Array, indices: Array, values: Array, max_bytes: int) -> bytes | None:
    """`indices` increase, and `values` are non-zero int64. Returns None if that takes more than `max_bytes`."""
    if not len(indices):
        return b""
    data = np.empty(max_bytes + 8, np.uint8)
    length = _encode(np.zeros(1, CODER), data, classes, indices, values)
    return data[:length].tobytes() if length <= max_bytes else None


def decode(classes: Array, payload: bytes) -> tuple[Array, Array]:
    """Any bytes decode to something: increasing indices within the block, and non-zero int64 values."""
    if not payload:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    return _decode(np.zeros(1, CODER), np.frombuffer(bytearray(payload), np.uint8), classes)


@compiled
def _encode(coders: Array, data: Array, classes: Array, indices: Array, values: Array) -> int:
    coder = coders[0]
    lowest, highest, ends, order = _by_class(classes, indices)
    start(coder, data, True)
    code_bits(coder, data, True, 16, lowest << 8 | highest)
    passes = _passes(classes, lowest)
    done = 0
    for current in range(lowest, highest + 1):
        word, ahead = 0, equal_lanes(passes, 0, current)
        for place in range(done, ends[current] + 1):
            index = indices[order[place]] if place < ends[current] else len(passes) - 1
            gap = 0
            while word + LANES <= index:
                gap += count_lanes(ahead)
                word += LANES
                ahead = equal_lanes(passes, word, current)
            behind = ahead & (1 << index - word) - 1
            ahead &= -2 << index - word
            code_number(coder, data, True, current, gap + count_lanes(behind))
            if place < ends[current]:
                _code_value(coder, data, True, classes[index], values[order[place]])
        done = ends[current]
    return finish(coder, data)


@compiled
def _decode(coders: Array, data: Array, classes: Array) -> tuple[Array, Array]:
    coder = coders[0]
    start(coder, data, False)
    lowest, highest = divmod(code_bits(coder, data, False, 16, 0), 256)
    passes = _passes(classes, min(lowest, MAX_CLASS))
    indices, values = np.empty(len(classes), np.int32), np.empty(len(classes), np.int64)
    count = 0
    for current in range(lowest, min(highest, MAX_CLASS) + 1):
        word, ahead = 0, equal_lanes(passes, 0, current)
        while True:
            gap = code_number(coder, data, False, current, 0)
            while gap >= count_lanes(ahead) and word + LANES < len(passes):
                gap -= count_lanes(ahead)
                word += LANES
                ahead = equal_lanes(passes, word, current)
            if gap >= count_lanes(ahead):
                break
            lane = _nth_lane(ahead, gap)
            ahead &= -2 << lane
            indices[count] = word + lane
            values[count] = _code_value(coder, data, False, classes[word + lane], 0)
            count += 1
    return _in_order(indices[:count], values[:count], len(classes))


@inlined
def _code_value(coder: Coder, data: Array, writing: bool, own_class: int, value: int) -> int:
    size = code_number(coder, data, writing, _MAGNITUDES + own_class, ~value if value < 0 else value - 1)
    return ~size if code_bits(coder, data, writing, 1, value >> 63) else size + 1


@inlined
def _nth_lane(lanes: int, skipped: int) -> int:
    lane = 0
    for width in (32, 16, 8, 4, 2, 1):
        below = count_lanes(lanes >> lane & (1 << width) - 1)
        lane += width if below <= skipped else 0
        skipped -= below if below <= skipped else 0
    return lane


@compiled
def _passes(classes: Array, lowest: int) -> Array:
    """The pass that each element belongs to, padded so that the last lane of the last word is in none."""
    passes = np.empty((len(classes) // LANES + 1) * LANES, np.uint8)
    floor = np.uint8(lowest)
    for index in range(len(classes)):
        passes[index] = max(classes[index], floor)
    passes[len(classes) :] = _PADDING
    return passes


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
