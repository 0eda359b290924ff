"""Finding a run's peers in the DHT, and trading statuses with them."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from blake3 import blake3

from pulse_swarm.errors import PeerError, UnavailableError, UserError
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.net.directory import RECORD_SECONDS, Directory
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import Evaluation, Position, Role, Status
from pulse_swarm.protocol.methods import CENSUS, GREET, Census, Greeting, Heard, Nothing
from pulse_swarm.protocol.roster import Roster
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.swarm.changes import Changes

HEARTBEAT_SECONDS = 1.0
LOOKUP_SECONDS = 2.0
GOODBYE_SECONDS = 2.0
TRAINERS_PER_ROLLOUT = 4


@dataclass(frozen=True)
class Profile:
    identity: Identity
    role: Role
    name: str
    device: str = ""


class Presence:
    """Rollout nodes stay out of the DHT and dial trainers, so free identities cannot flood it."""

    def __init__(
        self, profile: Profile, run: str, rpc: Rpc, directory: Directory, events: EventLog, changes: Changes
    ) -> None:
        self.roster = Roster()
        self.head: Position | None = None
        self.evaluation: Evaluation | None = None
        self._profile = profile
        self._me = profile.identity.peer_id
        self._run = run
        self._rpc = rpc
        self._directory = directory
        self._events = events
        self._changes = changes
        self._listed: dict[Role, set[str]] = {"bootstrap": set(), "trainer": set()}
        self._enlisted_at = float("-inf")
        self._serial = 0
        self._leaving = False

    def live(self, *roles: Role) -> dict[str, Status]:
        return self.roster.live(time.monotonic(), *roles)

    def names(self, peers: Sequence[str]) -> str:
        return ", ".join("this node" if peer == self._me else self.roster.name_of(peer) for peer in peers)

    def status(self) -> Signed[Status]:
        self._serial = max(self._serial + 1, time.time_ns())
        body = Status(
            run=self._run,
            serial=self._serial,
            role=self._profile.role,
            name=self._profile.name,
            device=self._profile.device,
            head=self.head,
            activity=self._events.activity[:200],
            evaluation=self.evaluation,
            leaving=self._leaving,
        )
        return sign(self._profile.identity, body)

    async def start(self, entry_points: Sequence[PeerAddress]) -> None:
        """Meets those already there, so that the node knows how far the run has come before it does anything."""
        await self._rpc.serve(GREET, self._on_greeting)
        await self._rpc.serve(CENSUS, self._on_census)
        await self._discover(entry_points)
        await asyncio.gather(*map(self._greet, self._contacts()))

    async def keep_up(self, entry_points: Sequence[PeerAddress]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_discovering(entry_points))
            heartbeats: dict[str, asyncio.Task[None]] = {}
            while True:
                heartbeats = {peer: task for peer, task in heartbeats.items() if not task.done()}
                for peer in self._contacts() - heartbeats.keys():
                    heartbeats[peer] = tasks.create_task(self._keep_greeting(peer))
                await self._changes.wait()

    async def say_goodbye(self) -> None:
        self._leaving = True
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*map(self._greet, self.live()))

    def _contacts(self) -> set[str]:
        """Whom this node greets. Those who greet it get its status in the reply."""
        entry_points = self._listed["bootstrap"] - {self._me}
        trainers = (self._listed["trainer"] | self.live("trainer").keys()) - {self._me}
        match self._profile.role:
            case "trainer":
                return entry_points | trainers | self.live().keys()
            case "bootstrap":
                return entry_points | trainers
            case "rollout":
                by_affinity = sorted(trainers, key=lambda trainer: blake3((self._me + trainer).encode()).digest())
                return entry_points | set(by_affinity[:TRAINERS_PER_ROLLOUT])

    async def _keep_discovering(self, entry_points: Sequence[PeerAddress]) -> None:
        while True:
            await asyncio.sleep(LOOKUP_SECONDS)
            await self._discover(entry_points)

    async def _discover(self, entry_points: Sequence[PeerAddress]) -> None:
        await asyncio.gather(*(self._reconnect(entry) for entry in entry_points if entry.peer_id not in self.live()))
        if self._profile.role != "rollout" and time.monotonic() - self._enlisted_at > RECORD_SECONDS / 3:
            await self._directory.enlist(self._run, self._profile.role)
            self._enlisted_at = time.monotonic()
        for role in self._listed:
            self._listed[role] = await self._directory.look_up(self._run, role)
        self._listed["bootstrap"] |= {entry.peer_id for entry in entry_points}
        self._changes.notify()

    async def _reconnect(self, entry: PeerAddress) -> None:
        with suppress(UnavailableError, UserError):  # the run goes on without an entry point
            await self._rpc.dial(entry)
            await self._directory.meet(entry.peer_id)

    async def _keep_greeting(self, peer: str) -> None:
        while peer in self._contacts():
            await self._greet_and_pause(peer)

    async def _greet_and_pause(self, peer: str) -> None:
        told = self.head, self.evaluation
        await self._greet(peer)
        await self._changes.until(lambda: (self.head, self.evaluation) != told, HEARTBEAT_SECONDS)

    async def _greet(self, peer: str) -> None:
        try:
            self._note(peer, (await self._rpc.call(peer, GREET, Greeting(status=self.status()))).status)
        except UnavailableError:
            return  # the roster notices a lasting silence
        except PeerError as error:
            self._rpc.reject(peer, str(error))

    async def _on_greeting(self, peer: str, greeting: Greeting) -> Greeting:
        self._note(peer, greeting.status)
        return Greeting(status=self.status())

    async def _on_census(self, _peer: str, _request: Nothing) -> Census:
        now, sightings = time.monotonic(), self.roster.sightings.values()
        return Census(peers=tuple(Heard(status=seen.status, seconds_ago=now - seen.heard) for seen in sightings))

    def _note(self, peer: str, status: Signed[Status]) -> None:
        if status.author != peer or status.body.run != self._run:
            raise PeerError("a status of another peer or another run")
        before = self.live().get(peer)
        self.roster.note(status, time.monotonic())
        if (before is None) != status.body.leaving:
            self._events.emit("left" if before else "met", peer_id=peer, name=status.body.name, role=status.body.role)
        if before is None or before.head != status.body.head or status.body.leaving:
            self._changes.notify()
