"""An adaptive range coder for natural numbers, in Numba. docs/compact.md specifies it.

Range-coded symbols fill a message from its front, and plain bits fill it from its back. The state of a writer or a
reader is a tuple that each call returns anew, and so stays in registers. Whatever bytes a reader is given, it stays in
bounds and terminates.
"""

import numpy as np

from pulse_kernels.jit import Array, Unsigned, compiled, inlined
from pulse_kernels.range_model import ESCAPE, FIRST, SPAN_BITS, TOTAL_BITS, Model, learn, predict, share_of
from pulse_kernels.simd import SYMBOLS, bit_length, count_up_to, load_word, store_word

_WINDOW_BITS, _MIN_RANGE_BITS, _STEP_BYTES = 56, 32, 3
_MOST_BITS = 32  # plain bits move at most this many at a time
_PADDING_BYTES = 16
_FRONT_BYTES_PER_NUMBER, _BACK_BYTES_PER_NUMBER = 3, 9  # at most, with a sign
_SYMBOL_OF = np.repeat(np.arange(SYMBOLS), [*1 << SPAN_BITS, 1])

Ends = tuple[Array, Array]
"""A message's front, and its back from the last byte on."""
Writer = tuple[int, int, int, int, int]
"""The range's low end and size, the bytes at the front, the bits at the back, and those of its unfinished byte."""
Reader = tuple[int, int, int, int]
"""How far the message lies above the range's low end, the range's size, and the bytes and bits that have been read."""


@compiled
def start_writing(numbers: int) -> tuple[Ends, Writer]:
    """Allocates room for at most so many numbers."""
    front = np.empty(_FRONT_BYTES_PER_NUMBER * numbers + _PADDING_BYTES, np.uint8)
    return (front, np.empty(_BACK_BYTES_PER_NUMBER * numbers + _PADDING_BYTES, np.uint8)), (
        0,
        1 << _WINDOW_BITS,
        0,
        0,
        0,
    )


@compiled
def finish_writing(ends: Ends, writer: Writer) -> Array:
    """Returns the message."""
    low, size, written, bits, _ = writer
    for free_bytes in range(6, 2, -1):  # whatever follows in these, the message stays within the range
        unit = 1 << 8 * free_bytes
        rounded = (low + unit - 1) & -unit
        if rounded + unit <= low + size:
            break
    _write_front(ends[0], written + _STEP_BYTES, _write_front(ends[0], written, rounded))
    return np.concatenate((ends[0][: written + _WINDOW_BITS // 8 - free_bytes], ends[1][: (bits + 7) // 8][::-1]))


@inlined
def write_number(ends: Ends, writer: Writer, model: Model, kind: int, own_class: int, number: int) -> Writer:
    """Writes a number below 2^63 as a symbol and an offset in the symbol's span."""
    row, unit_bits = predict(model, kind, own_class)
    symbol = _SYMBOL_OF[Unsigned(min(number >> unit_bits, FIRST[ESCAPE]))]
    (start, end), (low, size, written, bits, unfinished) = share_of(model, row, symbol), writer
    low, size = low + (size >> TOTAL_BITS) * start, (size >> TOTAL_BITS) * (end - start)
    if size >> _MIN_RANGE_BITS == 0:
        low, size, written = _write_front(ends[0], written, low), size << 8 * _STEP_BYTES, written + _STEP_BYTES
    learn(model, kind, own_class, row, symbol, number)

    writer = low, size, written, bits, unfinished
    if symbol == ESCAPE:
        count = bit_length(number)
        writer = write_bits(ends, writer, 6, count)
    else:
        count, number = SPAN_BITS[Unsigned(symbol)] + unit_bits, number - (FIRST[Unsigned(symbol)] << unit_bits)
    if count > _MOST_BITS:
        writer, count, number = write_bits(ends, writer, _MOST_BITS, number), count - _MOST_BITS, number >> _MOST_BITS
    return write_bits(ends, writer, count, number)


@inlined
def write_bits(ends: Ends, writer: Writer, count: int, number: int) -> Writer:
    """Writes the low `count` bits of a number as plain bits."""
    low, size, written, bits, unfinished = writer
    unfinished |= (number & ((1 << count) - 1)) << (bits & 7)
    store_word(ends[1], bits >> 3, unfinished)
    return low, size, written, bits + count, unfinished >> (((bits & 7) + count) & ~7)


@compiled
def start_reading(message: Array) -> tuple[Ends, Reader]:
    padding, above = np.zeros(_PADDING_BYTES, np.uint8), 0
    ends = np.concatenate((message, padding)), np.concatenate((message[::-1], padding))
    for place in range(_WINDOW_BITS // 8):
        above = above << 8 | ends[0][place]
    return ends, (above, 1 << _WINDOW_BITS, _WINDOW_BITS // 8, 0)


@inlined
def read_number(ends: Ends, reader: Reader, model: Model, kind: int, own_class: int) -> tuple[Reader, int]:
    row, unit_bits = predict(model, kind, own_class)
    above, size, taken, bits = reader
    part = size >> TOTAL_BITS
    symbol = count_up_to(model[2], row, Unsigned(above) // Unsigned(part)) - 1
    start, end = share_of(model, row, symbol)
    size = part * (end - start)
    above = min(above - part * start, size - 1)
    if size >> _MIN_RANGE_BITS == 0:
        word = load_word(ends[0], min(taken, len(ends[0]) - _PADDING_BYTES))
        above = above << 8 * _STEP_BYTES | (word & 0xFF) << 16 | word & 0xFF00 | word >> 16 & 0xFF
        size, taken = size << 8 * _STEP_BYTES, taken + _STEP_BYTES

    reader, number, done = (above, size, taken, bits), 0, 0
    if symbol == ESCAPE:
        reader, count = read_bits(ends, reader, 6)
    else:
        count, number = SPAN_BITS[Unsigned(symbol)] + unit_bits, FIRST[Unsigned(symbol)] << unit_bits
    if count > _MOST_BITS:
        reader, offset = read_bits(ends, reader, _MOST_BITS)
        number, done = number + offset, _MOST_BITS
    reader, offset = read_bits(ends, reader, count - done)
    number += offset << done
    learn(model, kind, own_class, row, symbol, number)
    return reader, number


@inlined
def read_bits(ends: Ends, reader: Reader, count: int) -> tuple[Reader, int]:
    above, size, taken, bits = reader
    word = load_word(ends[1], min(bits >> 3, len(ends[1]) - _PADDING_BYTES))
    return (above, size, taken, bits + count), word >> (bits & 7) & ((1 << count) - 1)


@inlined
def _write_front(front: Array, written: int, low: int) -> int:
    """Moves the top bytes of `low` to the front of the message, and returns the rest."""
    carry = low >> _MIN_RANGE_BITS
    for step in range(1, _STEP_BYTES + 1):
        front[Unsigned(written + _STEP_BYTES - step)] = carry & 0xFF
        carry >>= 8
    while carry and written:
        written -= 1
        carry += front[Unsigned(written)]
        front[Unsigned(written)] = carry & 0xFF
        carry >>= 8
    return (low & ((1 << _MIN_RANGE_BITS) - 1)) << 8 * _STEP_BYTES
