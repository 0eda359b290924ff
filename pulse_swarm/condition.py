"""A node's clock, and its ways of waiting."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf

# A safety net: whatever changes a condition notifies its waiters.
RECHECK_SECONDS = 5.0


def now() -> float:
    """Returns the event loop's monotonic time. A loop with a simulated clock can therefore run a node."""
    return asyncio.get_running_loop().time()


async def run_uncancelled(last_act: Awaitable[None]) -> None:
    """Awaits a task's last act to its end, even if a failure elsewhere cancels the task again."""
    task = asyncio.ensure_future(last_act)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    task.result()


class Condition:
    """A condition variable for one event loop, without a lock."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, seconds: float = RECHECK_SECONDS) -> None:
        """Returns at the next change, or after `seconds`."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _wake, waiter)
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]

    async def until(self, condition: Callable[[], object], seconds: float = inf) -> bool:
        """Returns whether the condition came true in time."""
        deadline = now() + seconds
        while not condition():
            if now() >= deadline:
                return False
            await self.wait(min(RECHECK_SECONDS, deadline - now()))
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
