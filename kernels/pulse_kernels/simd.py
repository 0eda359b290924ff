"""Two LLVM primitives that let a Numba loop find differing elements 64 at a time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 64


@intrinsic  # type: ignore[untyped-decorator]
def unequal_lanes(_typing: Any, left: Any, right: Any, start: Any) -> Any:
    """A uint64 whose bit k says `left[start + k] != right[start + k]`. All 64 lanes must exist."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(left.dtype.bitwidth), LANES)

        def load(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            first = builder.gep(array.data, [arguments[2]])
            return builder.load(builder.bitcast(first, vector.as_pointer()), align=1)

        return builder.bitcast(builder.icmp_unsigned("!=", load(0), load(1)), ir.IntType(LANES))

    return types.uint64(left, right, start), generate


@intrinsic  # type: ignore[untyped-decorator]
def lowest_lane(_typing: Any, mask: Any) -> Any:
    """The position of the lowest set bit of a non-zero uint64."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 1))

    return types.int64(mask), generate
