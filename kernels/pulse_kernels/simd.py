"""LLVM primitives that let a Numba loop look at 64 elements at a time. They compile for any CPU.

A set of lanes is an int64 whose bit k stands for element `start + k`. All 64 elements must exist.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64


@intrinsic  # type: ignore[untyped-decorator]
def unequal_lanes(_typing: Any, left: Any, right: Any, _start: Any) -> Any:
    """Where two integer arrays differ."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vectors = (_load(context, builder, left, array, arguments[2]) for array in arguments[:2])
        return builder.bitcast(builder.icmp_unsigned("!=", *vectors), ir.IntType(LANES))

    return types.int64(left, right, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def equal_lanes(_typing: Any, array: Any, _start: Any, _value: Any) -> Any:
    """Where an integer array holds `value`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load(context, builder, array, *arguments[:2])
        first = builder.insert_element(ir.Constant(vector.type, None), arguments[2], ir.IntType(32)(0))
        everywhere = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))
        return builder.bitcast(builder.icmp_unsigned("==", vector, everywhere), ir.IntType(LANES))

    return types.int64(array, types.int64, array.dtype), generate


@intrinsic  # type: ignore[untyped-decorator]
def lowest_lane(_typing: Any, _lanes: Any) -> Any:
    """Of a set that is not empty."""
    return types.int64(types.int64), lambda _c, builder, _s, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@intrinsic  # type: ignore[untyped-decorator]
def count_lanes(_typing: Any, _lanes: Any) -> Any:
    return types.int64(types.int64), lambda _c, builder, _s, arguments: builder.ctpop(arguments[0])


@intrinsic  # type: ignore[untyped-decorator]
def bit_length(_typing: Any, _number: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.sub(ir.IntType(64)(64), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.int64), generate


def _load(context: Any, builder: Any, kind: Any, value: Any, start: Any) -> Any:
    array = context.make_array(kind)(context, builder, value)
    if context.enable_boundscheck:  # NUMBA_BOUNDSCHECK=1 covers these loads too
        for index in (start, builder.add(start, start.type(LANES - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), LANES)
    return builder.load(builder.bitcast(builder.gep(array.data, [start]), vector.as_pointer()), align=1)
