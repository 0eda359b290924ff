"""Membership: exchanging heartbeats with a run's peers. They carry each node's status, and vitals for dashboards."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pulse_swarm import __version__
from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import DuplicateError, PeerError, RefusedError, UnavailableError
from pulse_swarm.monitor.events import Event, EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.gossip import GossipSchedule
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.methods import HEARTBEAT, Heartbeat
from pulse_swarm.protocol.peer_table import DuplicateDetector, PeerTable, Standing, proves_duplicate, silence_allowed
from pulse_swarm.protocol.reports import MAX_PEERS_NAMED, Vitals
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.evaluations import ExampleStore, ScoreStore

HEARTBEATS_PER_SILENCE = 4
GOODBYE_SECONDS = 2.0
MAX_NAMES = 5
TIMED_BATCHES = 32
BURST_SECONDS = 1.0  # groups that end within this time count as one batch


@dataclass(frozen=True)
class Profile:
    """A node's identity and role, and the options that its user gave it."""

    identity: Identity
    role: Role
    name: str
    device: str = ""
    max_disk: int | None = None
    """The limit on its state folder, in bytes."""
    invite: str | None = field(default=None, repr=False)


class VitalsMeter:
    """Measures this node's vitals from its events and its transport."""

    def __init__(self, transport: Transport, events: EventLog) -> None:
        self._transport = transport
        self._samples = 0
        self._counts: deque[tuple[float, int]] = deque(maxlen=TIMED_BATCHES)  # when, and the samples by then
        self._announced: str | None = None
        self._awaiting: tuple[str, ...] = ()
        events.subscribe(self._on_event)

    def await_round(self, parent: str, peers: Sequence[str]) -> None:
        self._announced, self._awaiting = parent, tuple(peers[:MAX_PEERS_NAMED])

    def vitals(self) -> Vitals:
        """Returns the vitals. The sample rate covers the latest batches and the time since, so it falls when idle."""
        since, before = self._counts[0] if self._counts else (now(), 0)
        return Vitals(
            samples=self._samples,
            samples_per_second=(self._samples - before) / (now() - since) if now() > since else 0.0,
            traffic=self._transport.traffic(),
            announced=self._announced,
            awaiting=self._awaiting,
        )

    def _on_event(self, event: Event) -> None:
        if event["event"] in ("step", "sampled") or (event["event"] == "synced" and not self._counts):
            self._samples += event.get("samples", 0)
            if len(self._counts) > 1 and now() - self._counts[-2][0] < BURST_SECONDS:
                self._counts.pop()
            self._counts.append((now(), self._samples))


@dataclass(eq=False)
class Membership:
    """Owns this node's status and its peer table, and exchanges heartbeats with its peers."""

    profile: Profile
    run: Signed[Manifest]
    entry_points: Sequence[str]
    transport: Transport
    access: RunAccessPolicy
    examples: ExampleStore
    scores: ScoreStore
    events: EventLog
    changes: Condition

    def __post_init__(self) -> None:
        role, silence = self.profile.role, silence_allowed(self.run.body.settings.swarm)
        self.heartbeat_seconds = silence / HEARTBEATS_PER_SILENCE
        self.peer_table = PeerTable(silence)
        self.own = Status(
            run=self.run.id,
            serial=0,
            role=role,
            name=self.profile.name,
            device=self.profile.device,
            head=None,
            activity="",
            version=__version__,
            started=time.time_ns(),
        )
        self.meter = VitalsMeter(self.transport, self.events)
        self.ready_at = 0.0
        """When this trainer expects to have a round's steps. Faster ones go on working until then."""
        self.me = self.profile.identity.peer_id
        self._gossip = GossipSchedule(self.me, role, self.entry_points, self.peer_table, self.heartbeat_seconds)
        self._wake_up = Condition()
        self._revision = 0
        self._signed: Signed[Status] | None = None
        self._signed_at = now()
        self._duplicates = DuplicateDetector()
        self._original: Status | None = None  # of the process that this one duplicates

    def live(self, *roles: Standing) -> Mapping[str, Status]:
        """Returns the live peers of these roles, or of all if none is given. It may change at the next `await`."""
        live = self.peer_table.live
        if len(roles) == 1:
            return live[roles[0]]
        return {peer: status for role in roles or live for peer, status in live[role].items()}

    def names(self, peers: Sequence[str]) -> str:
        names = ["this node" if peer == self.me else self.peer_table.name_of(peer) for peer in peers[:MAX_NAMES]]
        return ", ".join(names) + (f" and {len(peers) - MAX_NAMES} more" if len(peers) > MAX_NAMES else "")

    def update(self, **fields: Any) -> bool:
        """Changes this node's status, for the next heartbeats to carry. Returns whether anything changed."""
        if all(getattr(self.own, name) == value for name, value in fields.items()):
            return False
        self._renew(**fields)
        return True

    def announce(self, **fields: Any) -> None:
        """Changes this node's status, and sends heartbeats at once."""
        if self.update(**fields):
            self._revision += 1
            self._wake_up.notify()

    def refresh_status(self) -> Signed[Status]:
        """Brings this node's status up to date, and returns it signed."""
        trainers = len(self.live("trainer")) + (self.own.role == "trainer")
        self.update(activity=self.events.activity[:200], addresses=self.transport.addresses, trainers=trainers)
        if now() - self._signed_at >= self.heartbeat_seconds:  # a duplicate stops only for a recent status
            self._renew()
        if self._signed is None or self._signed.body is not self.own:
            self._signed, self._signed_at = sign(self.profile.identity, self.own), now()
        return self._signed

    def add_contact(self, peer: str, role: Role, addresses: Sequence[str]) -> None:
        """Schedules heartbeats to a peer that discovery has found."""
        if peer != self.me and not self.peer_table.status_of(peer) and self.access.trusts(peer):
            self.transport.locate(peer, role, addresses)
            self._gossip.add(peer, role, now())
            self._wake_up.notify()

    def drop_banned(self, peer: str) -> None:
        if self.peer_table.status_of(peer):
            self.peer_table.drop(peer)
            self._report(self.peer_table.records[peer].status, "left", silent=False)

    async def serve(self) -> None:
        await self.transport.serve(HEARTBEAT, self._on_heartbeat)

    async def keep_running(self) -> None:
        in_flight: set[str] = set()

        async def send(peer: str) -> None:
            revision = self._revision
            await self._send_heartbeat(peer)
            in_flight.remove(peer)
            if revision != self._revision:
                self._wake_up.notify()

        async with asyncio.TaskGroup() as tasks:
            while True:
                if self._original:
                    raise DuplicateError(self._original.name)
                self.scores.save()
                for status in self.peer_table.sweep(now()):
                    self._report(status, "left", silent=True)
                    tasks.create_task(self.transport.hang_up(status.author))
                self._gossip.forget_old(now())
                for peer in self._gossip.due(self._revision, now()):
                    if peer not in in_flight and not self.access.deny_reason(peer, "members"):
                        in_flight.add(peer)
                        tasks.create_task(send(peer))
                await self._wake_up.wait(self.heartbeat_seconds / 2)

    async def say_goodbye(self) -> None:
        if self._original:  # peers would take it for the other process's
            return
        self.update(leaving=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*map(self._send_heartbeat, self.live()))

    def _renew(self, **fields: Any) -> None:
        self.own = self.own.model_copy(update={**fields, "serial": max(self.own.serial + 1, time.time_ns())})

    async def _send_heartbeat(self, peer: str) -> None:
        revision = self._revision
        try:
            reply = await self.transport.call(peer, HEARTBEAT, self._heartbeat_for(peer))
            self._gossip.told(peer, revision, now())
            self._receive(peer, reply)
        except (UnavailableError, PeerError) as error:
            self._gossip.failed(peer, revision, now())  # the peer table notices a lasting silence
            if isinstance(error, PeerError):
                self.transport.reject(peer, str(error))
            elif isinstance(error, RefusedError) and peer not in self.access.to_ask:  # it may know of a ban
                self.access.ask(peer)

    async def _on_heartbeat(self, peer: str, heartbeat: Heartbeat) -> Heartbeat:
        self._receive(peer, heartbeat)
        if self.peer_table.status_of(peer):
            self._gossip.told(peer, self._revision, now())
        reply = self._heartbeat_for(peer)
        original = self._duplicates.original_of(heartbeat.status)
        return reply.model_copy(update={"duplicate": original}) if original else reply

    def _heartbeat_for(self, peer: str) -> Heartbeat:
        score, may_read = self.own.evaluation, not self.access.deny_reason(peer, "trainers")
        return Heartbeat(
            status=self.refresh_status(),
            vitals=self.meter.vitals() if peer in self.live("bootstrap") else None,
            ready_in=max(0.0, self.ready_at - now()),
            examples=self.examples.at(score.commit) if score and may_read else None,
        )

    def _receive(self, peer: str, heartbeat: Heartbeat) -> None:
        status, duplicate = heartbeat.status, heartbeat.duplicate
        if status.author != peer or status.body.run != self.own.run:
            raise PeerError("a status of another peer or another run")
        if duplicate and duplicate.author == self.me and proves_duplicate(self.own, duplicate.body):
            self._original = duplicate.body
            self._wake_up.notify()
        self.access.check_status(peer, status.body)
        self._duplicates.note(status)
        if (score := status.body.evaluation) and status.body.role == "trainer" and self.scores.add(score):
            self.changes.notify()
        if heartbeat.examples and status.body.role == "trainer":
            self.examples.add(heartbeat.examples)
        before, is_trusted = self.peer_table.status_of(peer), self.access.trusts(peer)
        is_guest = status.body.role == "bootstrap" and not is_trusted
        self.peer_table.note(status, now(), is_guest=is_guest, vitals=heartbeat.vitals, ready_in=heartbeat.ready_in)
        after = self.peer_table.status_of(peer)
        if after:
            role = after.role if is_trusted else "rollout"  # which nobody seeks out or uses as a relay
            self.transport.locate(peer, role, after.addresses)
            self._gossip.add(peer, role, now())
        if before and after:
            if _watched_fields(before) != _watched_fields(after) or _rank(after) > max(_rank(before), _rank(self.own)):
                self.changes.notify()
        elif before or after:
            self._report(status, "met" if after else "left", **({} if after else {"silent": False}))

    def _report(self, status: Signed[Status], event: str, **fields: object) -> None:
        if event == "left":
            self._gossip.lost(status.author)
        self.events.emit(event, peer_id=status.author, name=status.body.name, role=status.body.role, **fields)
        self.changes.notify()


def _watched_fields(status: Status) -> object:
    """Returns the fields of a status that a node's waits depend on."""
    halt = status.finality and status.finality.body.halt
    return status.head, status.stored, status.snapshots, status.trainers, status.orders, status.refused, halt


def _rank(status: Status) -> tuple[int, int, int, str] | tuple[()]:
    return status.finality.body.rank if status.finality else ()
