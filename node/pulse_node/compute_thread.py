"""A thread on which a node computes, so that its event loop stays free to answer peers."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

LONG_JOB_SECONDS = 0.2

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class StoppingError(Exception):
    """Unwinds a long job when the node is told to stop."""


class ComputeThread:
    """Runs jobs one at a time, in order. A job that has started runs on even if its caller is cancelled."""

    def __init__(self, trim_heap: Callable[[], None] = lambda: None, name: str = "compute") -> None:
        self._trim_heap = trim_heap
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._stopping = threading.Event()

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments, trims: bool = True) -> Result:
        """Runs a job. Without `trims`, the memory that it frees is kept for the next, as a decode step needs."""

        def work() -> Result:
            began = time.monotonic()
            try:
                return job(*arguments)
            finally:
                if trims and time.monotonic() - began > LONG_JOB_SECONDS:
                    self._trim_heap()

        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def raise_if_cancelled(self) -> None:
        """Raises `StoppingError` if the node is stopping. Long jobs call it where they can be abandoned safely."""
        if self._stopping.is_set():
            raise StoppingError

    def stop_long_jobs(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self.stop_long_jobs()
        self._thread.shutdown(cancel_futures=True)
