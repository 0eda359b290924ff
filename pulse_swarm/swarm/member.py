"""Taking part in a run: the parts that every role needs, started in order and stopped together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from typing import Any

from pulse_swarm.changes import Changes
from pulse_swarm.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.archive import Archive
from pulse_swarm.swarm.best import BestRounds
from pulse_swarm.swarm.discovery import Discovery
from pulse_swarm.swarm.door import RunDoor
from pulse_swarm.swarm.entry import Entry
from pulse_swarm.swarm.examples import ExampleStore
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher
from pulse_swarm.swarm.finality import FinalityTracker
from pulse_swarm.swarm.follower import Follower
from pulse_swarm.swarm.history import History
from pulse_swarm.swarm.line import Line
from pulse_swarm.swarm.obedience import Obedience
from pulse_swarm.swarm.presence import Presence, Profile
from pulse_swarm.swarm.reception import Reception
from pulse_swarm.swarm.scores import ScoreStore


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
        stored = folder.salvage_head(chain)  # and the orders and the finality
        transport.door = door = RunDoor(chain, entry_points)
        self.examples = ExampleStore(folder)
        scores = ScoreStore(chain, folder)
        presence = Presence(profile, run, entry_points, transport, door, self.examples, scores, events, changes)
        self.presence = presence
        self.discovery = Discovery(presence, transport, folder, changes, random)
        self.history = history = History(chain, transport, door, presence, changes)
        self._line = Line(transport, presence)
        self.fetcher = fetcher = Fetcher(run.body, folder.blobs, transport, presence, self._line, events, random)
        self._best = best = BestRounds(chain, folder, transport, presence, fetcher, random)
        self.archive = archive = Archive(run.body, chain, folder, presence, fetcher, best, events, profile.max_disk)
        follower = Follower(chain, stored, folder, transport, presence, history, fetcher, archive, events, changes)
        self.follower = follower
        self.obedience = Obedience(chain, folder, transport, door, presence, follower, events, changes)
        self.finality = FinalityTracker(chain, folder, presence, follower, events, changes)
        self.reception = Reception(folder, transport, presence, follower, best, changes)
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
        for part in (self.history, self.obedience, self._line, self.presence, self.reception):
            await part.serve()
        async with self._group:
            self.spawn(self.presence.keep_up())
            self.spawn(self.discovery.keep_listing())
            self.spawn(self.discovery.keep_asking())
            self.spawn(self.examples.keep_saving())
            self.spawn(self.obedience.keep_listening())
            self.spawn(self.history.keep_learning())
            self.spawn(self.finality.keep_adopting())
            self.spawn(self.archive.keep_stocked())
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await self.presence.say_goodbye()
                self.discovery.remember()
                self.examples.save()
                self.presence.scores.save()
                self._best.update(self.follower.stored)


@asynccontextmanager
async def take_part(
    profile: Profile,
    entry_points: Sequence[str],
    transport: Transport,
    folder: StateFolder,
    events: EventLog,
    random: Random,
    on_run: Callable[[Manifest], None] = lambda _: None,
) -> AsyncIterator[Member]:
    """Waits for an entry point or, in a run that the folder knows, for any trainer or bootstrap that it remembers.

    Without entry points, the folder must hold the run already.
    """
    entry = Entry(profile, entry_points, transport, folder, events)
    member = Member(profile, await entry.gain(on_run), entry_points, transport, folder, events, random)

    def has_company() -> bool:
        return not entry_points or bool(member.presence.live("trainer", "bootstrap"))

    def is_in() -> bool:
        is_welcome = not entry_points or not member.chain.orders.objection_to(profile.identity.peer_id, profile.role)
        return is_welcome and has_company()

    async def keep_knocking() -> None:
        while not await member.changes.until(is_in, RETRY_SECONDS):
            await entry.knock_again(member.run)

    async with member.running():
        knocking = member.spawn(keep_knocking())
        await member.changes.until(has_company)
        if is_in():  # a knock that is under way would otherwise report a wait that is over
            knocking.cancel()
        await member.changes.until(member.obedience.is_up_to_date, member.settings.swarm.grace_seconds)
        yield member
