"""Retrying a coroutine, on the event loop's clock."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, stop_never, wait_fixed

from pulse_swarm.errors import UnavailableError

RETRY_SECONDS = 1.0

Result = TypeVar("Result")


async def retry(
    attempt: Callable[[], Awaitable[Result]],
    on: type[Exception] = UnavailableError,
    pause_seconds: float = RETRY_SECONDS,
    tries: int | None = None,
) -> Result:
    """Calls `attempt` until it does not raise `on`. Without `tries`, only cancelling the task ends that."""
    stop = stop_after_attempt(tries) if tries else stop_never
    retrying = AsyncRetrying(asyncio.sleep, stop, wait_fixed(pause_seconds), retry_if_exception_type(on), reraise=True)
    return await retrying(attempt)
