"""The one thread on which a node computes, so that its event loop stays free to answer peers."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class StoppingError(Exception):
    """Unwinds a long job when the node is told to stop."""


class Worker:
    """Jobs run one at a time, in order. A job that has started runs on even if its caller is cancelled."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="compute")
        self._stopping = threading.Event()

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job, *arguments)

    def check_in(self) -> None:
        """Long jobs call this where they can be abandoned safely."""
        if self._stopping.is_set():
            raise StoppingError

    def stop_long_jobs(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self.stop_long_jobs()
        self._thread.shutdown(cancel_futures=True)
