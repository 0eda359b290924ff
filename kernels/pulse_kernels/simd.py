"""LLVM primitives that let a Numba loop look at many elements at a time. They compile for any CPU.

A set of lanes is an int64 whose bit k stands for element `start + k`. All the elements looked at must exist.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

LANES = 64
SYMBOLS = 16

_INT64 = ir.IntType(64)


@intrinsic  # type: ignore[untyped-decorator]
def unequal_lanes(_typing: Any, left: Any, right: Any, _start: Any) -> Any:
    """Returns the lanes where two integer arrays differ."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vectors = (_load(context, builder, left, array, arguments[2]) for array in arguments[:2])
        return builder.bitcast(builder.icmp_unsigned("!=", *vectors), ir.IntType(LANES))

    return types.int64(left, right, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def lanes_between(_typing: Any, array: Any, _start: Any, _low: Any, _high: Any) -> Any:
    """Returns the lanes where an unsigned array's elements are at least `low` and at most `high`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load(context, builder, array, *arguments[:2])
        low, high = (broadcast(builder, bound, vector.type) for bound in arguments[2:])
        found = builder.icmp_unsigned("<=", builder.sub(vector, low), builder.sub(high, low))
        return builder.bitcast(found, ir.IntType(LANES))

    return types.int64(array, types.int64, array.dtype, array.dtype), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_fields(_typing: Any, source: Any, target: Any, _start: Any, _shift: Any, _mask: Any, _cap: Any) -> Any:
    """Stores `min(source >> shift & mask, cap)` in `target` as bytes. Numba would widen each lane to 64 bits."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load(context, builder, source, arguments[0], arguments[2])
        shift, mask = (broadcast(builder, argument, vector.type) for argument in arguments[3:5])
        fields = builder.and_(builder.lshr(vector, shift), mask)
        if source.dtype.bitwidth > 8:
            fields = builder.trunc(fields, ir.VectorType(ir.IntType(8), LANES))
        cap = broadcast(builder, arguments[5], fields.type)
        capped = builder.select(builder.icmp_unsigned("<", fields, cap), fields, cap)
        builder.store(capped, vector_address(context, builder, target, arguments[1], arguments[2], LANES), align=1)
        return context.get_dummy_value()

    return types.void(source, target, types.int64, source.dtype, source.dtype, types.uint8), generate


@intrinsic  # type: ignore[untyped-decorator]
def lowest_lane(_typing: Any, _lanes: Any) -> Any:
    """Returns the lowest lane of a set, or `LANES` if it is empty."""
    return types.int64(types.int64), lambda _c, builder, _s, arguments: builder.cttz(arguments[0], cgutils.false_bit)


@intrinsic  # type: ignore[untyped-decorator]
def nth_lane(_typing: Any, _lanes: Any, _rank: Any) -> Any:
    """Returns the lane of a set that has so many of the set below it. It must exist."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (lanes, rank), lane = arguments, _INT64(0)
        if _has_fast_bit_deposit():
            kind = ir.FunctionType(_INT64, [_INT64, _INT64])
            deposit = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.bmi.pdep.64")
            return builder.cttz(builder.call(deposit, [builder.shl(_INT64(1), rank), lanes]), cgutils.true_bit)
        for width in (32, 16, 8, 4, 2, 1):
            further = builder.add(lane, _INT64(width))
            below = builder.ctpop(builder.and_(lanes, builder.sub(builder.shl(_INT64(1), further), _INT64(1))))
            lane = builder.select(builder.icmp_signed("<=", below, rank), further, lane)
        return lane

    return types.int64(types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def count_lanes(_typing: Any, _lanes: Any) -> Any:
    return types.int64(types.int64), lambda _c, builder, _s, arguments: builder.ctpop(arguments[0])


@intrinsic  # type: ignore[untyped-decorator]
def bit_length(_typing: Any, _number: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.sub(_INT64(64), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def count_up_to(_typing: Any, array: Any, _start: Any, _limit: Any) -> Any:
    """Counts how many of `SYMBOLS` elements are at most `limit`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = builder.load(vector_address(context, builder, array, arguments[0], arguments[1], SYMBOLS), align=1)
        found = builder.icmp_signed("<=", vector, broadcast(builder, arguments[2], vector.type))
        return builder.ctpop(builder.zext(builder.bitcast(found, ir.IntType(SYMBOLS)), _INT64))

    return types.int64(array, types.int64, array.dtype), generate


@intrinsic  # type: ignore[untyped-decorator]
def adapt_distribution(_typing: Any, starts: Any, _start: Any, _symbol: Any, _total: Any, _rate: Any) -> Any:
    """Moves a cumulative distribution 2^-`rate` of the way to one that gives `symbol` all but 1 for each other."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = vector_address(context, builder, starts, arguments[0], arguments[1], SYMBOLS)
        vector = builder.load(address, align=1)
        symbol, total, rate = (broadcast(builder, argument, vector.type) for argument in arguments[2:])
        before, after = (ir.Constant(vector.type, list(range(low, low + SYMBOLS))) for low in (0, -SYMBOLS))
        target = builder.select(builder.icmp_signed("<=", before, symbol), before, builder.add(after, total))
        builder.store(builder.add(vector, builder.ashr(builder.sub(target, vector), rate)), address, align=1)
        return context.get_dummy_value()

    return types.void(starts, types.int64, starts.dtype, starts.dtype, starts.dtype), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_word(_typing: Any, array: Any, _start: Any) -> Any:
    """Reads 8 bytes as a little-endian integer."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(
            builder.load(vector_address(context, builder, array, arguments[0], arguments[1], 8), align=1), _INT64
        )

    return types.int64(array, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_word(_typing: Any, array: Any, _start: Any, _word: Any) -> Any:
    """Writes an integer as 8 bytes, little-endian."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = vector_address(context, builder, array, arguments[0], arguments[1], 8)
        builder.store(builder.bitcast(arguments[2], ir.VectorType(ir.IntType(8), 8)), address, align=1)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64), generate


def _has_fast_bit_deposit() -> bool:
    """Returns whether Numba compiles for a CPU with BMI2, other than the AMD ones on which that takes 300 cycles."""
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return "+bmi2" in features.split(",") and name not in ("bdver4", "znver1", "znver2")


def _load(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    return builder.load(vector_address(context, builder, kind, array, start, LANES), align=1)


def vector_address(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: int) -> Any:
    fields = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:  # so NUMBA_BOUNDSCHECK=1 covers vectors too
        for index in (start, builder.add(start, _INT64(count - 1))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), count)
    return builder.bitcast(builder.gep(fields.data, [start]), vector.as_pointer())


def broadcast(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, None), value, _INT64(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), vector.count), None))
