"""Runs a Numba kernel's pieces of work on PyTorch's own OpenMP threads, with no call into Python.

Between two of PyTorch's operations those threads spin, and take the cores from any others, such as those of Numba's
`prange`. And a decode step has hundreds of kernels, so a thread that first needed the GIL would start too late.
"""

import ctypes
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Team = tuple[int, int]
"""The address of `GOMP_parallel`, or 0 to stay on the calling thread, and the number of threads."""

MIN_SHARED_ELEMENTS = 1 << 16  # about 0.05 ms of work

_LAUNCH = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0
HAS_OPENMP = bool(_LAUNCH)

_INT, _LONG, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_TASK = ir.FunctionType(ir.VoidType(), [_POINTER])
_LAUNCHER = ir.FunctionType(ir.VoidType(), [_TASK.as_pointer(), _POINTER, _INT, _INT])
_NEXT, _COUNT, _HAS_FAILED, _ARGUMENTS = range(4)  # the fields of what the threads share


def team(elements: int) -> Team:
    """Returns the threads for a kernel that reads so many elements."""
    threads = torch.get_num_threads() if elements >= MIN_SHARED_ELEMENTS else 1
    return _LAUNCH if threads > 1 else 0, threads


def parallel_for(kernel: Any) -> Any:
    """Returns `run(team, count, arguments)` for compiled code. It calls `kernel(piece, *arguments)` for each piece."""

    @intrinsic  # type: ignore[untyped-decorator]
    def run(_typing: Any, team: Any, _count: Any, arguments: Any) -> Any:
        compiled = kernel.get_compile_result(types.void(types.int64, *arguments))

        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            fields = cgutils.make_anonymous_struct(builder, [_LONG(0), values[1], _INT(0), values[2]])
            shared = cgutils.alloca_once_value(builder, fields)
            task, data = _write_task(context, builder.module, compiled, shared.type), builder.bitcast(shared, _POINTER)
            launcher, threads = cgutils.unpack_tuple(builder, values[0])
            with builder.if_else(cgutils.is_true(builder, launcher)) as (together, alone):
                with together:
                    launch = builder.inttoptr(launcher, _LAUNCHER.as_pointer())
                    builder.call(launch, [task, data, builder.trunc(threads, _INT), _INT(0)])
                with alone:
                    builder.call(task, [data])
            with builder.if_then(cgutils.is_true(builder, builder.load(_field(builder, shared, _HAS_FAILED)))):
                context.call_conv.return_user_exc(builder, RuntimeError, ("a kernel can't allocate memory",))
            return context.get_dummy_value()

        return types.void(team, types.int64, arguments), generate

    return run


def _write_task(context: Any, module: Any, compiled: Any, shared_type: Any) -> Any:
    """Writes the function that each thread runs: it takes the next piece until none is left."""
    task = ir.Function(module, _TASK, module.get_unique_name("pieces"))
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    shared = builder.bitcast(task.args[0], shared_type)
    take, work, done = (task.append_basic_block() for _ in range(3))
    builder.branch(take)
    with builder.goto_block(take):
        piece = builder.atomic_rmw("add", _field(builder, shared, _NEXT), _LONG(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", piece, builder.load(_field(builder, shared, _COUNT))), work, done)
    builder.position_at_end(work)
    given = [piece, *cgutils.unpack_tuple(builder, builder.load(_field(builder, shared, _ARGUMENTS)))]
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, given)
    with builder.if_then(status.is_error):
        builder.store(_INT(1), _field(builder, shared, _HAS_FAILED))
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()
    return task


def _field(builder: Any, struct: Any, number: int) -> Any:
    return cgutils.gep_inbounds(builder, struct, 0, number)
