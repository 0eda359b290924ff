"""Spreads independent pieces of work over as many threads as torch may use."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCHES_WAITING = 32


def parallel_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Maps `work` over `items` on a thread pool, in order. `work` must release the GIL to gain anything."""
    if len(items) <= 1 or torch.get_num_threads() == 1:
        return [work(item) for item in items]
    results: list[Result] = []
    parallel_stream(work, items, results.append)
    return results


def parallel_stream(
    work: Callable[[Item], Result], items: Iterable[Item], take: Callable[[Result], object], batch: int = 1
) -> None:
    """Maps `work` over `items` on a thread pool, and passes each result to `take`, in order, on the caller's thread.

    A thread gets `batch` items at once, and only a few batches are held at a time. When this returns or raises, no work
    is running, and Ctrl-C cuts none short.
    """
    threads = min(torch.get_num_threads(), MAX_BATCHES_WAITING)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="kernel")
    remaining = iter(items)
    batches = iter(lambda: list(islice(remaining, batch)), [])
    go: Future[None] = Future()  # the pool cannot wait for a thread if Ctrl-C came while it was starting it

    def run(some: list[Item]) -> list[Result]:
        go.result()
        return [work(item) for item in some]

    submitted = (pool.submit(run, some) for some in batches)
    try:
        waiting = deque(islice(submitted, min(4 * threads, MAX_BATCHES_WAITING)))
        go.set_result(None)
        while waiting:
            for result in waiting.popleft().result():
                take(result)
            waiting.extend(islice(submitted, 1))
    finally:
        go.cancel()
        pool.shutdown(cancel_futures=True)
