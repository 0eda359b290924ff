"""The one thread on which a node computes, so that its event loop stays free to answer peers."""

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

    def __init__(self, after_long_job: Callable[[], None] = lambda: None) -> None:
        self._after_long_job = after_long_job
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="compute")
        self._stopping = threading.Event()

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        def work() -> Result:
            began = time.monotonic()
            try:
                return job(*arguments)
            finally:
                if time.monotonic() - began > LONG_JOB_SECONDS:
                    self._after_long_job()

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
