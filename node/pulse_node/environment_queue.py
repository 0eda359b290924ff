"""Has the environment advance the groups that wait for it: all of them in one call, off the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from pulse_node.compute_thread import StoppingError
from pulse_swarm.envs.environment import Environment
from pulse_swarm.envs.open_groups import OpenGroup
from pulse_swarm.swarm.member import Spawn


class EnvironmentQueue:
    """Gathers the groups that come while a call is under way for the next, so that their async tools overlap."""

    def __init__(self, environment: Callable[[], Environment], spawn: Spawn) -> None:
        self._environment, self._spawn = environment, spawn
        self._waiting: dict[OpenGroup, asyncio.Future[None]] = {}
        self._task: asyncio.Task[None] | None = None

    async def advance(self, group: OpenGroup) -> None:
        """Returns when the group has its next jobs, or is done. If the node is stopping, it never returns."""
        if group.needs_environment:
            done = self._waiting[group] = asyncio.get_running_loop().create_future()
            self._task = self._task or self._spawn(self._run())
            await done

    async def drain(self) -> None:
        """Returns when no call is under way."""
        if self._task:
            await asyncio.shield(self._task)

    async def _run(self) -> None:
        with suppress(StoppingError):
            while batch := {group: done for group, done in self._waiting.items() if not done.cancelled()}:
                self._waiting = {}
                await asyncio.to_thread(self._environment().advance, list(batch))
                for done in batch.values():
                    if not done.cancelled():
                        done.set_result(None)
        self._waiting, self._task = {}, None
