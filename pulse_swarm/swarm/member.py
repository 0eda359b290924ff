"""Taking part in a run: the parts that every role needs, started in order and stopped together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from random import Random, SystemRandom
from typing import Any

from pulse_swarm.condition import Condition
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import NetworkConfig, PeerAddress, endpoints_in, first_free
from pulse_swarm.net.network import open_network
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.admission import AdmissionServer, Handshake
from pulse_swarm.swarm.best_rounds import BestRounds
from pulse_swarm.swarm.broadcast_tree import BroadcastTree
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.control import ControlSync
from pulse_swarm.swarm.discovery import Discovery
from pulse_swarm.swarm.evaluations import ExampleStore, ScoreStore
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher
from pulse_swarm.swarm.finality import FinalityTracker
from pulse_swarm.swarm.gc import GarbageCollector
from pulse_swarm.swarm.header_sync import HeaderSync
from pulse_swarm.swarm.membership import Membership, Profile

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
"""Starts a task that ends when the member leaves at the latest."""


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
        self.changes = changes = Condition()
        self.chain = chain = Chain(run)
        stored = folder.salvage_head(chain)  # and the orders and the finality
        transport.access = access = RunAccessPolicy(chain, entry_points)
        self.examples = ExampleStore(folder)
        scores = ScoreStore(chain, folder)
        membership = Membership(profile, run, entry_points, transport, access, self.examples, scores, events, changes)
        self.membership = membership
        self.discovery = Discovery(membership, transport, folder, changes, random)
        self.header_sync = history = HeaderSync(chain, transport, access, membership, changes)
        self._line = BroadcastTree(transport, membership)
        self.fetcher = fetcher = Fetcher(run.body, folder.blobs, transport, membership, self._line, events, random)
        self._best = best = BestRounds(chain, folder, transport, membership, fetcher, random)
        self.collector = collector = GarbageCollector(
            run.body, chain, folder, membership, fetcher, best, events, profile.max_disk
        )
        chain_sync = ChainSync(
            chain, stored, folder, transport, membership, history, fetcher, collector, events, changes
        )
        self.chain_sync = chain_sync
        self.control = ControlSync(chain, folder, transport, access, membership, chain_sync, events, changes)
        self.finality = FinalityTracker(chain, folder, membership, chain_sync, events, changes)
        self.admission = AdmissionServer(folder, transport, membership, chain_sync, best, changes)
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
        for part in (self.header_sync, self.control, self._line, self.membership, self.admission):
            await part.serve()
        async with self._group:
            self.spawn(self.membership.keep_up())
            self.spawn(self.discovery.keep_listing())
            self.spawn(self.discovery.keep_asking())
            self.spawn(self.examples.keep_saving())
            self.spawn(self.control.keep_listening())
            self.spawn(self.header_sync.keep_learning())
            self.spawn(self.finality.keep_adopting())
            self.spawn(self.collector.keep_stocked())
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await self.membership.say_goodbye()
                self.discovery.remember()
                self.examples.save()
                self.membership.scores.save()
                self._best.update(self.chain_sync.stored)


@asynccontextmanager
async def participate(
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
    entry = Handshake(profile, entry_points, transport, folder, events)
    member = Member(profile, await entry.gain(on_run), entry_points, transport, folder, events, random)

    def has_company() -> bool:
        return not entry_points or bool(member.membership.live("trainer", "bootstrap"))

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
        await member.changes.until(member.control.is_up_to_date, member.settings.swarm.grace_seconds)
        yield member


@asynccontextmanager
async def join(
    profile: Profile,
    network_config: NetworkConfig,
    folder: StateFolder,
    events: EventLog,
    on_run: Callable[[Manifest], None] = lambda _: None,
) -> AsyncIterator[Member]:
    network_config = replace(
        network_config, listen=network_config.listen and first_free(network_config.listen, folder.last_port("port"))
    )  # peers know it
    async with open_network(profile.identity, profile.role, network_config, events) as network:
        address = own_address(profile, network)
        if address and not network_config.announce:
            folder.set_note("port", str(address.endpoint.port))
        listening = {"peer_id": profile.identity.peer_id, "name": profile.name, "address": address and str(address)}
        if network_config.entry_points:
            events.emit("listening", **listening)
        entry_points = list(dict.fromkeys(entry.peer_id for entry in network_config.entry_points))
        async with participate(profile, entry_points, network, folder, events, SystemRandom(), on_run) as member:
            if not network_config.entry_points:  # others dial a run's first address as soon as they see it
                events.emit("listening", **listening)
            run, settings = member.run, member.settings
            events.emit("joined", run=run.id, name=settings.name, model=run.body.model_name, rounds=settings.rounds)
            yield member


def own_address(profile: Profile, transport: Transport) -> PeerAddress | None:
    """The one that others are most likely to reach."""
    endpoints = endpoints_in(transport.addresses)
    return PeerAddress(endpoints[0], profile.identity.peer_id) if endpoints else None
