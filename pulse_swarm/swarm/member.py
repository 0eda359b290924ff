"""Taking part in a run: the parts that every role needs, started in order and stopped together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from typing import Any

from pulse_swarm.changes import Changes
from pulse_swarm.errors import UnavailableError, UserError, WrongPeerError
from pulse_swarm.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.methods import DESCRIBE, Description, Nothing
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.archive import Archive
from pulse_swarm.swarm.discovery import Discovery
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher
from pulse_swarm.swarm.follower import Follower
from pulse_swarm.swarm.history import History
from pulse_swarm.swarm.line import Line
from pulse_swarm.swarm.presence import Presence, Profile


class Member:
    def __init__(
        self,
        profile: Profile,
        run: Signed[Manifest],
        entry_points: Sequence[str],
        transport: Transport,
        folder: StateFolder,
        events: EventLog,
        random: Random,
    ) -> None:
        self.profile = profile
        self.run = run
        self.settings = run.body.settings
        self.transport = transport
        self.folder = folder
        self.events = events
        self.random = random
        self.changes = changes = Changes()
        self.chain = chain = Chain(run)
        self.presence = presence = Presence(profile, run, entry_points, transport, events, changes)
        self.discovery = Discovery(presence, transport, folder, changes, random)
        self.history = history = History(chain, transport, presence, changes)
        self._line = Line(profile.identity.peer_id, transport, presence)
        self.fetcher = fetcher = Fetcher(run.body, folder.blobs, transport, presence, self._line, events, random)
        self._archive = archive = Archive(run.body, chain, folder, presence, fetcher, events, profile.max_disk)
        self.follower = Follower(run, chain, folder, transport, presence, history, fetcher, archive, events, changes)
        self._group = asyncio.TaskGroup()
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        """Runs `work` until the member leaves at the latest. If it fails, the process does."""
        task = self._group.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    async def fetch_model(self) -> Path:
        await self.fetcher.files("the base model", list(self.run.body.model_files.values()))
        return await asyncio.to_thread(self.folder.model_folder, self.run.body)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.fetcher.server.serve(self.transport)
        await self.transport.serve(DESCRIBE, self._on_describe)
        for part in (self.history, self._line, self.discovery, self.presence):
            await part.serve()
        async with self._group:
            self.spawn(self.presence.keep_up())
            self.spawn(self.discovery.keep_listing())
            self.spawn(self.discovery.keep_asking())
            self.spawn(self.history.keep_learning())
            self.spawn(self._archive.keep_stocked())
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await self.presence.say_goodbye()
                self.discovery.remember()

    async def _on_describe(self, _peer: str, _request: Nothing) -> Description:
        return Description(run=self.run, head=self.follower.stored.id, snapshots=self.presence.own.snapshots)


@asynccontextmanager
async def take_part(
    profile: Profile,
    entry_points: Sequence[str],
    transport: Transport,
    folder: StateFolder,
    events: EventLog,
    random: Random,
) -> AsyncIterator[Member]:
    """Waits for an entry point or, in a run that the folder knows, for any trainer or bootstrap that it remembers.

    Without entry points, the folder must hold the run already.
    """
    while (run := folder.run()) is None:
        if not await _learn_run(entry_points, transport, folder, events):
            await asyncio.sleep(RETRY_SECONDS)
    member = Member(profile, run, entry_points, transport, folder, events, random)

    def has_company() -> bool:
        return not entry_points or bool(member.presence.live("trainer", "bootstrap"))

    async def keep_knocking() -> None:
        """Says what the node waits for, and finds out if the entry points have another run by now."""
        while not await member.changes.until(has_company, RETRY_SECONDS):
            await _learn_run(entry_points, transport, folder, events)

    async with member.running():
        knocking = member.spawn(keep_knocking())
        await member.changes.until(has_company)
        knocking.cancel()
        yield member


async def _learn_run(entry_points: Sequence[str], transport: Transport, folder: StateFolder, events: EventLog) -> bool:
    """libp2p proves that an entry point owns the id in its address, so the first to answer is believed."""
    calls = [asyncio.create_task(transport.call(entry, DESCRIBE, Nothing())) for entry in entry_points]
    problems: list[UnavailableError] = []
    try:
        for call in asyncio.as_completed(calls):
            try:
                folder.pin((await call).run)
                return True
            except UnavailableError as error:
                problems.append(error)
    finally:
        for task in calls:
            task.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    if problems and all(isinstance(problem, WrongPeerError) for problem in problems):
        raise UserError(
            f"{problems[0]}. Copy the address that pulse-bootstrap prints now: a new state folder has a new id."
        )
    events.waiting(f"the bootstrap: {'; '.join(sorted(map(str, problems)))}")
    return False
