"""Joining a run: building the parts that every role needs, starting them, and stopping them together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random, SystemRandom
from typing import Any

from pulse_swarm.condition import Condition
from pulse_swarm.config.settings import Settings
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import NetworkConfig, PeerAddress, endpoints_in, first_free
from pulse_swarm.net.network import open_network
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.retry import RETRY_SECONDS
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.sample_log import SampleLog
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.admission import AdmissionServer, Handshake, OnRun
from pulse_swarm.swarm.best_rounds import BestRounds
from pulse_swarm.swarm.broadcast_tree import BroadcastTree
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.control import ControlSync
from pulse_swarm.swarm.discovery import Discovery
from pulse_swarm.swarm.evaluations import ExampleStore, ScoreStore
from pulse_swarm.swarm.fetching import Fetcher
from pulse_swarm.swarm.finality import FinalityTracker
from pulse_swarm.swarm.gc import GarbageCollector
from pulse_swarm.swarm.header_sync import HeaderSync
from pulse_swarm.swarm.membership import Membership, Profile
from pulse_swarm.swarm.samples import SampleSharing

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
"""Starts a task that ends when the member leaves at the latest."""


@dataclass(eq=False)
class Member:
    """The parts and tasks of a node in a run. Only a role's entry point sees it, and passes on what each part needs."""

    profile: Profile
    run: Signed[Manifest]
    entry_points: Sequence[str]
    transport: Transport
    folder: StateFolder
    events: EventLog
    random: Random

    def __post_init__(self) -> None:
        run, transport, folder, events, random = self.run, self.transport, self.folder, self.events, self.random
        self.changes = changes = Condition()
        self.chain = chain = Chain(run)
        stored = folder.salvage_head(chain)  # and the orders and the finality
        self.access = access = RunAccessPolicy(chain, self.entry_points)
        transport.enforce(access)
        self.examples = ExampleStore(folder)
        scores = ScoreStore(chain, folder)
        self.membership = membership = Membership(
            self.profile, run, self.entry_points, transport, access, self.examples, scores, events, changes
        )
        self.discovery = Discovery(membership, transport, folder, changes, random)
        self.header_sync = header_sync = HeaderSync(chain, transport, access, membership, changes)
        self._tree = BroadcastTree(transport, membership)
        self.fetcher = Fetcher(chain, folder.blobs, transport, access, membership, self._tree, events, random)
        self._best = best = BestRounds(chain, folder, transport, membership, self.fetcher, random)
        self.collector = GarbageCollector(chain, folder, membership, self.fetcher, best, events, self.profile.max_disk)
        self.chain_sync = chain_sync = ChainSync(
            chain, stored, folder, transport, membership, header_sync, self.fetcher, self.collector, events, changes
        )
        self.control = ControlSync(chain, folder, transport, access, membership, chain_sync, events, changes)
        self.finality = FinalityTracker(chain, folder, membership, chain_sync, events, changes)
        self.admission = AdmissionServer(folder, transport, access, membership, chain_sync, best, changes)
        self.samples = SampleSharing(SampleLog(folder.samples_file), chain, transport, access, membership)
        self._group = asyncio.TaskGroup()
        self._tasks: dict[asyncio.Task[Any], None] = {}

    @property
    def settings(self) -> Settings:
        """The run's settings, as last amended."""
        return self.chain.orders.manifest.settings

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
        for part in (self.header_sync, self.control, self._tree, self.membership, self.admission, self.samples):
            await part.serve()
        async with self._group:
            self.spawn(self.membership.keep_running())
            self.spawn(self.discovery.keep_advertising())
            self.spawn(self.discovery.keep_asking())
            self.spawn(self.examples.keep_saving())
            self.spawn(self.control.keep_syncing())
            self.spawn(self.header_sync.keep_syncing())
            self.spawn(self.finality.keep_adopting())
            self.spawn(self.collector.keep_repairing())
            try:
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await self.membership.say_goodbye()
                self.discovery.save()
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
    on_run: OnRun | None = None,
) -> AsyncIterator[Member]:
    """Joins a run over a transport, and yields the member once it is connected to a trainer or bootstrap.

    Without entry points, the folder must hold the run already. If it does, any peer that it remembers will do.
    """
    handshake = Handshake(profile, entry_points, transport, folder, events)
    member = Member(profile, await handshake.complete(on_run), entry_points, transport, folder, events, random)

    def has_peers() -> bool:
        return not entry_points or bool(member.membership.live("trainer", "bootstrap"))

    def has_joined() -> bool:
        is_allowed = not entry_points or not member.chain.orders.deny_reason(profile.identity.peer_id, profile.role)
        return is_allowed and has_peers()

    async def repeat_handshake() -> None:
        while not await member.changes.until(has_joined, RETRY_SECONDS):
            await handshake.repeat(member.run)

    async with member.running():
        repeating = member.spawn(repeat_handshake())
        await member.changes.until(has_peers)
        if has_joined():  # a handshake that is under way would otherwise report a wait that is over
            repeating.cancel()
        await member.changes.until(member.control.is_up_to_date, member.settings.swarm.grace_seconds)
        yield member


@asynccontextmanager
async def join(
    profile: Profile,
    network_config: NetworkConfig,
    folder: StateFolder,
    events: EventLog,
    on_run: OnRun | None = None,
) -> AsyncIterator[Member]:
    """Opens the libp2p network, and joins a run over it."""
    if listen := network_config.listen:  # peers remember the last port
        network_config = replace(network_config, listen=first_free(listen, folder.last_port("port")))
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
    """Returns the address of this node that other peers are most likely to reach."""
    endpoints = endpoints_in(transport.addresses)
    return PeerAddress(endpoints[0], profile.identity.peer_id) if endpoints else None
