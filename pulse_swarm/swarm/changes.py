"""Waiting for a condition on shared state."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

# Some conditions come true by time alone, such as a peer's silence.
RECHECK_SECONDS = 0.5


class Changes:
    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self) -> None:
        """Returns at the next change, or when it is time to look again anyway."""
        with suppress(TimeoutError):
            async with asyncio.timeout(RECHECK_SECONDS):
                await self._next.wait()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Returns whether the condition came true in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.wait()
        return bool(condition())
