"""LLVM primitives for attention: products with a run of FP32 or BF16 numbers that are held as their bits.

Each covers `len(lanes)` elements as one vector. `lanes` is a tuple, because Numba compiles for each length of one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pulse_kernels.simd import broadcast, vector_address

_FLOAT = ir.FloatType()
_FAST = ("reassoc", "contract", "nsz")


@intrinsic  # type: ignore[untyped-decorator]
def dot(_typing: Any, numbers: Any, _start: Any, bits: Any, _bits_start: Any, lanes: Any) -> Any:
    """Returns the dot product of FP32 `numbers` and `bits`, each from its start."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        left = _load_floats(context, builder, numbers, arguments[0], arguments[1], len(lanes))
        right = _load_floats(context, builder, bits, arguments[2], arguments[3], len(lanes))
        kind = ir.FunctionType(_FLOAT, [_FLOAT, left.type])
        total = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{len(lanes)}f32")
        return builder.call(total, [_FLOAT(0), builder.fmul(left, right, flags=_FAST)], fastmath=_FAST)

    return types.float32(numbers, types.int64, bits, types.int64, lanes), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled(_typing: Any, numbers: Any, _start: Any, _factor: Any, bits: Any, _bits_start: Any, lanes: Any) -> Any:
    """Adds `factor` times `bits` to FP32 `numbers`, each from its start."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        before = _load_floats(context, builder, numbers, arguments[0], arguments[1], len(lanes))
        added = _load_floats(context, builder, bits, arguments[3], arguments[4], len(lanes))
        added = builder.fmul(added, broadcast(builder, arguments[2], added.type), flags=_FAST)
        address = vector_address(context, builder, numbers, arguments[0], arguments[1], len(lanes))
        builder.store(builder.bitcast(builder.fadd(before, added, flags=_FAST), address.type.pointee), address, align=1)
        return context.get_dummy_value()

    return types.void(numbers, types.int64, types.float32, bits, types.int64, lanes), generate


def _load_floats(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: int) -> Any:
    vector = builder.load(vector_address(context, builder, kind, array, start, count), align=1)
    if kind.dtype.bitwidth == 16:
        wide = ir.VectorType(ir.IntType(32), count)
        vector = builder.shl(builder.zext(vector, wide), ir.Constant(wide, [16] * count))
    return builder.bitcast(vector, ir.VectorType(_FLOAT, count))
