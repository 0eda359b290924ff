"""Runs short pieces of work on PyTorch's own OpenMP threads.

Between two of PyTorch's operations those threads spin, and take the cores from any others. In a decode step on 2 cores,
attention took 61 ms on them, 102 ms on a standing pool of Python threads, and 88 ms on one thread.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from pulse_kernels.threads import parallel_map

Item = TypeVar("Item")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_run_on_each_thread = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def parallel_for(work: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Calls `work`, which must release the GIL, for each item. If PyTorch has no OpenMP, it uses a thread pool."""
    if len(items) <= 1 or _run_on_each_thread is None:
        parallel_map(work, items)
        return
    remaining, errors = iter(items), list[BaseException]()

    def task(_: object) -> None:
        try:
            for item in remaining:
                work(item)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    _run_on_each_thread(_Task(task), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
