"""Joining a run: the parts that every role needs, started in order and stopped together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pulse_swarm.errors import UnavailableError, UserError
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import Endpoint, PeerAddress, bind
from pulse_swarm.net.daemon import running_daemon, watch_daemon
from pulse_swarm.net.directory import Directory
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.net.transfer import serve_blobs
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.methods import DESCRIBE, Nothing
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.run.settings import Settings
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.changes import Changes
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher
from pulse_swarm.swarm.follower import Follower
from pulse_swarm.swarm.presence import Presence, Profile


@dataclass(frozen=True)
class Reach:
    """How a process connects, and how others connect to it."""

    entry_points: Sequence[PeerAddress]
    listen: Endpoint
    announce: Sequence[Endpoint] = ()


@dataclass
class Member:
    profile: Profile
    run: Signed[Manifest]
    address: PeerAddress | None
    folder: StateFolder
    events: EventLog
    changes: Changes
    rpc: Rpc
    presence: Presence
    fetcher: Fetcher
    follower: Follower
    _group: asyncio.TaskGroup
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    @property
    def settings(self) -> Settings:
        return self.run.body.settings

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        """Runs `work` until the member leaves at the latest. If it fails, the process does."""
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def fetch_model(self) -> Path:
        await self.fetcher.files("the base model", list(self.run.body.model_files.values()))
        return self.folder.model_folder(self.run.body)

    async def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.presence.say_goodbye()


@asynccontextmanager
async def join(profile: Profile, reach: Reach, folder: StateFolder, events: EventLog) -> AsyncIterator[Member]:
    """Without entry points, the folder must hold the run already."""
    routes = profile.role != "rollout"
    async with running_daemon(
        profile.identity, _usual_port(reach.listen, folder), reach.announce, routes=routes
    ) as p2p:
        rpc = Rpc(p2p, lambda peer, reason: events.emit("rejected", peer_id=peer, reason=reason))
        directory = await Directory.start(p2p, profile.identity, stores=routes)
        address = await rpc.own_address()
        if address and not reach.announce:
            folder.set_note("port", str(address.endpoint.port))
        if reach.entry_points:
            _report_listening(events, profile, address)
            folder.pin(await _learn_run(rpc, reach.entry_points, events))
        run = folder.run()
        assert run is not None

        changes = Changes()
        presence = Presence(profile, run.id, rpc, directory, events, changes)
        fetcher = Fetcher(rpc, folder.blobs, run.body, events, lambda: list(presence.live("trainer", "bootstrap")))
        follower = Follower(run, folder, rpc, presence, fetcher, events, changes)
        await serve_blobs(rpc, folder.blobs)
        await follower.serve()
        await presence.start(reach.entry_points)
        if not reach.entry_points:  # others dial a run's first address as soon as they see it
            _report_listening(events, profile, address)
        settings = run.body.settings
        events.emit("joined", run=run.id, name=settings.name, model=run.body.model_name, rounds=settings.rounds)

        async with asyncio.TaskGroup() as group:
            member = Member(profile, run, address, folder, events, changes, rpc, presence, fetcher, follower, group)
            member.spawn(watch_daemon(p2p))
            member.spawn(presence.keep_up(reach.entry_points))
            member.spawn(follower.keep_learning())
            try:
                yield member
            finally:
                await member.leave()


def _report_listening(events: EventLog, profile: Profile, address: PeerAddress | None) -> None:
    events.emit("listening", peer_id=profile.identity.peer_id, address=address and str(address))


def _usual_port(listen: Endpoint, folder: StateFolder) -> Endpoint:
    """Where any port will do, the last one is best: peers and join lines still have it."""
    port = folder.note("port")
    if listen.port or not port or not port.isdigit():
        return listen
    try:
        bind(listen.on_port(int(port)), "--listen").close()
    except UserError:
        return listen
    return listen.on_port(int(port))


async def _learn_run(rpc: Rpc, entry_points: Sequence[PeerAddress], events: EventLog) -> Signed[Manifest]:
    """libp2p proves that an entry point owns the id in its address, so its word on the run is taken."""
    while True:
        problems = []
        for entry in entry_points:
            try:
                await rpc.dial(entry)
                return (await rpc.call(entry.peer_id, DESCRIBE, Nothing())).run
            except UnavailableError as error:
                problems.append(str(error))
        events.waiting(f"the bootstrap: {'; '.join(problems)}")
        await asyncio.sleep(RETRY_SECONDS)
