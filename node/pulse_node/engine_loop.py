"""Driving an inference engine from the event loop: jobs join its running batch as they come, and leave as they end."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, NoReturn

from pulse_node.compute_thread import ComputeThread, StoppingError
from pulse_swarm.condition import Condition
from pulse_swarm.errors import CorruptStateError, NotFiniteError
from pulse_swarm.inference.engine import InferenceEngine
from pulse_swarm.protocol.sampling import Completion, SamplingJob


class Generated(NamedTuple):
    """A job's completions, and the version of the weights that made all of them."""

    version: str
    completions: list[Completion]


@dataclass(frozen=True)
class _Job:
    number: int
    job: SamplingJob
    result: asyncio.Future[Generated]


class EngineLoop:
    """Steps an engine on the compute thread while it has jobs. It admits them first come first served, as they fit."""

    def __init__(self, engine: InferenceEngine, compute: ComputeThread, version: Callable[[], str]) -> None:
        self._engine, self._compute, self._version = engine, compute, version
        self._numbers = count()
        self._waiting: deque[list[_Job]] = deque()
        self._running: dict[int, _Job] = {}
        self._changes = Condition()
        self.is_draining = False

    async def generate(self, *jobs: SamplingJob) -> Generated:
        """Returns the jobs' completions end to end, or raises what the engine raised. Cancelling aborts them.

        They are admitted together, and so have the same weights.
        """
        queued = [_Job(next(self._numbers), job, asyncio.get_running_loop().create_future()) for job in jobs]
        self._waiting.append(queued)
        self._changes.notify()
        try:
            results = await asyncio.gather(*(each.result for each in queued))
        finally:
            if queued in self._waiting:
                self._waiting.remove(queued)
        return Generated(results[0].version, [completion for each in results for completion in each.completions])

    @asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Lets the running jobs finish and holds the others back, so that the weights can change between jobs."""
        self.is_draining = True
        try:
            await self._changes.until(lambda: not self._running)
            yield
        finally:
            self.is_draining = False
            self._changes.notify()

    async def run(self) -> NoReturn:
        while True:
            await self._changes.until(lambda: self._running or (self._waiting and not self.is_draining))
            abandoned = [number for number, each in self._running.items() if each.result.done()]
            try:
                finished = await self._compute.run(self._decode, abandoned, self._admit(), trims=False)
            except (StoppingError, NotFiniteError, CorruptStateError) as error:
                await self._compute.run(self._abort, list(self._running))
                self._fail_running(error)
            else:
                self._retire(abandoned, finished)
            self._changes.notify()

    def _admit(self) -> list[_Job]:
        """Moves the jobs that fit into the running batch. One that is larger than a whole batch runs alone."""
        admitted: list[_Job] = []
        room = self._engine.max_samples - sum(each.job.samples for each in self._running.values())
        while self._waiting and not self.is_draining:
            if (room := room - sum(each.job.samples for each in self._waiting[0])) < 0 and self._running:
                break
            admitted += (together := self._waiting.popleft())
            self._running |= {each.number: each for each in together}
        return admitted

    def _retire(self, abandoned: Sequence[int], finished: dict[int, list[Completion]]) -> None:
        for number in (*abandoned, *finished):
            if not (result := self._running.pop(number).result).done():
                result.set_result(Generated(self._version(), finished[number]))

    def _fail_running(self, error: Exception) -> None:
        for each in self._running.values():
            if not each.result.done():
                each.result.set_exception(error)
        self._running.clear()

    def _decode(self, abandoned: Sequence[int], admitted: Sequence[_Job]) -> dict[int, list[Completion]]:
        self._abort(abandoned)
        for each in admitted:
            self._engine.add(each.number, each.job)
        return self._engine.step()

    def _abort(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._engine.abort(number)
