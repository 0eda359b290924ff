"""The product of a few rows with a linear layer's weight, in FP32 on a CPU.

A BLAS first copies the weight into its own layout, which for few rows takes as long as the arithmetic. Keeping such a
copy would double the model. This reads the weight once, where it is, a few of its rows at a time.
"""

from itertools import product
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pulse_kernels.inference.simd import FAST, add_up, load_floats, prefetch_line
from pulse_kernels.jit import Array, reassociated
from pulse_kernels.openmp import Team, parallel_for, team

# A tile's sums, its rows' vectors and one of the weight's fill the registers: 32 of 16 lanes, or else 16 of 8.
TILE_ROWS, TILE_COLUMNS, LANES = (4, 6, 16) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (3, 4, 8)
PIECE_COLUMNS = 48
_LINE = 16  # numbers in a cache line
_PREFETCHES = 2  # lines for each vector along a row


def linear(states: Array, weight: Array) -> Array:
    """Returns `states @ weight.T`. Both are contiguous, and their width is a multiple of `LANES`."""
    result = np.empty((len(states), len(weight)), np.float32)
    _linear(team(weight.size), states, weight, result, (0,) * TILE_ROWS, (0,) * TILE_COLUMNS, (0,) * LANES)
    return result


@intrinsic  # type: ignore[untyped-decorator]
def _tile(_typing: Any, states: Any, weight: Any, result: Any, _row: Any, _column: Any, _ahead: Any, shape: Any) -> Any:
    """Writes a tile of the result, and prefetches the weight from `ahead`. At an edge it repeats the last row."""
    heights, widths, lanes = map(len, shape)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        out, long = context.make_array(result)(context, builder, values[2]), ir.IntType(64)
        rows_in_all, columns_in_all = cgutils.unpack_tuple(builder, out.shape)
        depth = cgutils.unpack_tuple(builder, context.make_array(states)(context, builder, values[0]).shape)[1]

        def clamped(first: Any, count: int, end: Any) -> list[Any]:
            places, last = (builder.add(first, long(step)) for step in range(count)), builder.sub(end, long(1))
            return [builder.select(builder.icmp_signed("<", place, last), place, last) for place in places]

        def vector(kind: Any, array: Any, row: Any, at: Any) -> Any:
            return load_floats(context, builder, kind, array, builder.add(builder.mul(row, depth), at), lanes)

        rows, columns = clamped(values[3], heights, rows_in_all), clamped(values[4], widths, columns_in_all)
        zeros = ir.Constant(ir.VectorType(ir.FloatType(), lanes), None)
        sums = {pair: cgutils.alloca_once_value(builder, zeros) for pair in product(range(heights), range(widths))}
        with cgutils.for_range_slice(builder, long(0), depth, long(lanes)) as (at, turn):
            for line in range(_PREFETCHES):
                offset = builder.mul(builder.add(builder.mul(turn, long(_PREFETCHES)), long(line)), long(_LINE))
                prefetch_line(context, builder, weight, values[1], builder.add(values[5], offset))
            left = [vector(states, values[0], row, at) for row in rows]
            for j, right in ((j, vector(weight, values[1], column, at)) for j, column in enumerate(columns)):
                for i in range(heights):
                    term = builder.fmul(left[i], right, flags=FAST)
                    builder.store(builder.fadd(builder.load(sums[i, j]), term, flags=FAST), sums[i, j])
        for (i, j), total in zip(sums, add_up(builder, list(map(builder.load, sums.values()))), strict=True):
            builder.store(total, builder.gep(out.data, [builder.add(builder.mul(rows[i], columns_in_all), columns[j])]))
        return context.get_dummy_value()

    return types.void(states, weight, result, types.int64, types.int64, types.int64, shape), generate


@reassociated
def _piece(piece: int, states: Array, weight: Array, result: Array, shape: Any) -> None:
    height, width, depth = len(shape[0]), len(shape[1]), states.shape[1]
    for column in range(piece * PIECE_COLUMNS, min((piece + 1) * PIECE_COLUMNS, len(weight)), width):
        ahead = (column + width) * depth
        for row in range(0, len(states), height):
            _tile(states, weight, result, row, column, min(ahead, (column + 2 * width) * depth), shape)
            ahead += _PREFETCHES * _LINE * depth // len(shape[2])


_for_each_piece = parallel_for(_piece)


@reassociated
def _linear(threads: Team, states: Array, weight: Array, result: Array, rows: Any, columns: Any, lanes: Any) -> None:
    _for_each_piece(threads, -(-len(weight) // PIECE_COLUMNS), (states, weight, result, (rows, columns, lanes)))
