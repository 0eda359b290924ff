"""LLVM primitives for the decode kernels: products with a run of FP32 or BF16 numbers that are held as their bits.

Each covers `len(lanes)` elements as one vector. `lanes` is a tuple, because Numba compiles for each length of one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pulse_kernels.simd import broadcast, vector_address

_FLOAT = ir.FloatType()
FAST = ("reassoc", "contract", "nsz")


@intrinsic  # type: ignore[untyped-decorator]
def dot(_typing: Any, numbers: Any, _start: Any, bits: Any, _bits_start: Any, lanes: Any) -> Any:
    """Returns the dot product of FP32 `numbers` and `bits`, each from its start."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        left = load_floats(context, builder, numbers, arguments[0], arguments[1], len(lanes))
        right = load_floats(context, builder, bits, arguments[2], arguments[3], len(lanes))
        kind = ir.FunctionType(_FLOAT, [_FLOAT, left.type])
        total = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{len(lanes)}f32")
        return builder.call(total, [_FLOAT(0), builder.fmul(left, right, flags=FAST)], fastmath=FAST)

    return types.float32(numbers, types.int64, bits, types.int64, lanes), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_scaled(_typing: Any, numbers: Any, _start: Any, _factor: Any, bits: Any, _bits_start: Any, lanes: Any) -> Any:
    """Adds `factor` times `bits` to FP32 `numbers`, each from its start."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        before = load_floats(context, builder, numbers, arguments[0], arguments[1], len(lanes))
        added = load_floats(context, builder, bits, arguments[3], arguments[4], len(lanes))
        added = builder.fmul(added, broadcast(builder, arguments[2], added.type), flags=FAST)
        address = vector_address(context, builder, numbers, arguments[0], arguments[1], len(lanes))
        builder.store(builder.bitcast(builder.fadd(before, added, flags=FAST), address.type.pointee), address, align=1)
        return context.get_dummy_value()

    return types.void(numbers, types.int64, types.float32, bits, types.int64, lanes), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing: Any, array: Any, _index: Any) -> Any:
    """Starts fetching an element's cache line. The index need not be in range."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        prefetch_line(context, builder, array, *arguments)
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


def prefetch_line(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> None:
    pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
    address = builder.bitcast(builder.gep(context.make_array(kind)(context, builder, array).data, [index]), pointer)
    signature = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, number(0), number(2), number(1)])  # to be read, into the second level, as data


def add_up(builder: Any, vectors: list[Any]) -> list[Any]:
    """Returns each vector's sum. Two vectors' partial sums share a register, so each halving takes half as long."""
    count, lanes = len(vectors), vectors[0].type.count
    span = lanes  # how many neighbouring lanes still belong to one sum
    while span > 1:
        span //= 2
        low = [lane for lane in range(2 * lanes) if lane // span % 2 == 0]
        masks = [ir.Constant(ir.VectorType(ir.IntType(32), lanes), [n + shift for n in low]) for shift in (0, span)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [builder.fadd(*(builder.shuffle_vector(*pair, mask) for mask in masks)) for pair in pairs]
    return [builder.extract_element(vectors[n // lanes], ir.IntType(32)(n % lanes)) for n in range(count)]


def load_floats(context: Any, builder: Any, kind: Any, array: Any, start: Any, count: int) -> Any:
    vector = builder.load(vector_address(context, builder, kind, array, start, count), align=1)
    if kind.dtype.bitwidth == 16:
        wide = ir.VectorType(ir.IntType(32), count)
        vector = builder.shl(builder.zext(vector, wide), ir.Constant(wide, [16] * count))
    return builder.bitcast(vector, ir.VectorType(_FLOAT, count))
