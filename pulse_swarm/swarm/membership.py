"""Trading statuses with a run's peers, and so knowing who is there."""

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
from pulse_swarm.protocol.messages import Manifest, Role, Status
from pulse_swarm.protocol.methods import HEARTBEAT, Heartbeat
from pulse_swarm.protocol.peer_table import DuplicateDetector, PeerTable, Standing, proves_duplicate, silence_allowed
from pulse_swarm.protocol.vitals import MAX_PEERS_NAMED, Vitals
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.evaluations import ExampleStore, ScoreStore

TIMED_BATCHES = 32


class VitalsMeter:
    def __init__(self, transport: Transport, events: EventLog) -> None:
        self._transport = transport
        self._samples = 0
        self._counts: deque[tuple[float, int]] = deque(maxlen=TIMED_BATCHES)  # when, and the samples by then
        self._announced: str | None = None
        self._awaiting: tuple[str, ...] = ()
        events.subscribe(self._note)

    def await_round(self, parent: str, peers: Sequence[str]) -> None:
        self._announced, self._awaiting = parent, tuple(peers[:MAX_PEERS_NAMED])

    def vitals(self) -> Vitals:
        """The pace is over the latest batches and the time since, so it falls when the work stops."""
        since, before = self._counts[0] if self._counts else (now(), 0)
        return Vitals(
            samples=self._samples,
            samples_per_second=(self._samples - before) / (now() - since) if now() > since else 0.0,
            traffic=self._transport.traffic(),
            announced=self._announced,
            awaiting=self._awaiting,
        )

    def _note(self, event: Event) -> None:
        if event["event"] in ("step", "sampled") or (event["event"] == "synced" and not self._counts):
            self._samples += event.get("samples", 0)
            self._counts.append((now(), self._samples))


HEARTBEATS_PER_SILENCE = 4
GOODBYE_SECONDS = 2.0
MAX_NAMES = 5


@dataclass(frozen=True)
class Profile:
    identity: Identity
    role: Role
    name: str
    device: str = ""
    max_disk: int | None = None
    """In bytes."""
    invite: str | None = field(default=None, repr=False)


class Membership:
    def __init__(
        self,
        profile: Profile,
        run: Signed[Manifest],
        entry_points: Sequence[str],
        transport: Transport,
        access: RunAccessPolicy,
        examples: ExampleStore,
        scores: ScoreStore,
        events: EventLog,
        changes: Condition,
    ) -> None:
        silence = silence_allowed(run.body.settings.swarm)
        self.heartbeat_seconds = silence / HEARTBEATS_PER_SILENCE
        self.peer_table = PeerTable(silence)
        self.own = Status(
            run=run.id,
            serial=0,
            role=profile.role,
            name=profile.name,
            device=profile.device,
            head=None,
            activity="",
            version=__version__,
            started=time.time_ns(),
        )
        self.scores = scores
        self.meter = VitalsMeter(transport, events)
        self._identity = profile.identity
        self.me = profile.identity.peer_id
        self._transport = transport
        self._access = access
        self._examples = examples
        self._events = events
        self._changes = changes
        self._contacts = GossipSchedule(self.me, profile.role, entry_points, self.peer_table, self.heartbeat_seconds)
        self._errands = Condition()
        self._edition = 0
        self._signed: Signed[Status] | None = None
        self._signed_at = now()
        self._duplicates = DuplicateDetector()
        self._original: Status | None = None  # of the process that this one duplicates

    def live(self, *roles: Standing) -> Mapping[str, Status]:
        """Of these roles, or of all if none is given. It may change at the next `await`."""
        live = self.peer_table.live
        if len(roles) == 1:
            return live[roles[0]]
        return {peer: status for role in roles or live for peer, status in live[role].items()}

    def names(self, peers: Sequence[str]) -> str:
        names = ["this node" if peer == self.me else self.peer_table.name_of(peer) for peer in peers[:MAX_NAMES]]
        return ", ".join(names) + (f" and {len(peers) - MAX_NAMES} more" if len(peers) > MAX_NAMES else "")

    def update(self, **fields: Any) -> bool:
        """Changes this node's status. Peers hear of it with the next heartbeat. Returns whether anything is new."""
        if all(getattr(self.own, name) == value for name, value in fields.items()):
            return False
        self._renew(**fields)
        return True

    def announce(self, **fields: Any) -> None:
        """As `update`, but peers hear of it at once."""
        if self.update(**fields):
            self._edition += 1
            self._errands.notify()

    def status(self) -> Signed[Status]:
        trainers = len(self.live("trainer")) + (self.own.role == "trainer")
        self.update(activity=self._events.activity[:200], addresses=self._transport.addresses, trainers=trainers)
        if now() - self._signed_at >= self.heartbeat_seconds:  # a duplicate stops only for a recent status
            self._renew()
        if self._signed is None or self._signed.body is not self.own:
            self._signed, self._signed_at = sign(self._identity, self.own), now()
        return self._signed

    def introduce(self, peer: str, role: Role, addresses: Sequence[str]) -> None:
        """Takes word from elsewhere of a peer to get in touch with."""
        if peer != self.me and not self.peer_table.status_of(peer) and self._access.trusts(peer):
            self._transport.locate(peer, role, addresses)
            self._contacts.add(peer, role, now())
            self._errands.notify()

    def expel(self, peer: str) -> None:
        if self.peer_table.status_of(peer):
            self.peer_table.drop(peer)
            self._report(self.peer_table.records[peer].status, "left", silent=False)

    async def serve(self) -> None:
        await self._transport.serve(HEARTBEAT, self._on_greeting)

    async def keep_up(self) -> None:
        greeting: set[str] = set()

        async def greet(peer: str) -> None:
            edition = self._edition
            await self._greet(peer)
            greeting.remove(peer)
            if edition != self._edition:
                self._errands.notify()

        async with asyncio.TaskGroup() as tasks:
            while True:
                if self._original:
                    raise DuplicateError(self._original.name)
                self.scores.save()
                for status in self.peer_table.sweep(now()):
                    self._report(status, "left", silent=True)
                    tasks.create_task(self._transport.hang_up(status.author))
                for peer in self._contacts.due(self._edition, now()):
                    if peer not in greeting and not self._access.objection(peer, "members"):
                        greeting.add(peer)
                        tasks.create_task(greet(peer))
                await self._errands.wait(self.heartbeat_seconds / 2)

    async def say_goodbye(self) -> None:
        if self._original:  # peers would take it for the other process's
            return
        self.update(leaving=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*map(self._greet, self.live()))

    def _renew(self, **fields: Any) -> None:
        self.own = self.own.model_copy(update={**fields, "serial": max(self.own.serial + 1, time.time_ns())})

    async def _greet(self, peer: str) -> None:
        edition = self._edition
        try:
            reply = await self._transport.call(peer, HEARTBEAT, self._greeting_for(peer))
            self._contacts.told(peer, edition, now())
            self._note(peer, reply)
        except (UnavailableError, PeerError) as error:
            self._contacts.failed(peer, edition, now())  # the roster notices a lasting silence
            if isinstance(error, PeerError):
                self._transport.reject(peer, str(error))
            elif isinstance(error, RefusedError) and peer not in self._access.leads:  # it may know of a ban
                self._access.ask(peer)

    async def _on_greeting(self, peer: str, greeting: Heartbeat) -> Heartbeat:
        self._note(peer, greeting)
        if self.peer_table.status_of(peer):
            self._contacts.told(peer, self._edition, now())
        reply = self._greeting_for(peer)
        original = self._duplicates.original_of(greeting.status)
        return reply.model_copy(update={"duplicate": original}) if original else reply

    def _greeting_for(self, peer: str) -> Heartbeat:
        score, may_read = self.own.evaluation, not self._access.objection(peer, "trainers")
        return Heartbeat(
            status=self.status(),
            vitals=self.meter.vitals() if peer in self.live("bootstrap") else None,
            examples=self._examples.at(score.commit) if score and may_read else None,
        )

    def _note(self, peer: str, greeting: Heartbeat) -> None:
        status, duplicate = greeting.status, greeting.duplicate
        if status.author != peer or status.body.run != self.own.run:
            raise PeerError("a status of another peer or another run")
        if duplicate and duplicate.author == self.me and proves_duplicate(self.own, duplicate.body):
            self._original = duplicate.body
            self._errands.notify()
        self._access.vet(peer, status.body)
        self._duplicates.note(status)
        if (score := status.body.evaluation) and status.body.role == "trainer" and self.scores.add(score):
            self._changes.notify()
        if greeting.examples and status.body.role == "trainer":
            self._examples.add(greeting.examples)
        before, is_trusted = self.peer_table.status_of(peer), self._access.trusts(peer)
        is_guest = status.body.role == "bootstrap" and not is_trusted
        self.peer_table.note(status, now(), is_guest=is_guest, vitals=greeting.vitals)
        after = self.peer_table.status_of(peer)
        if after:
            role = after.role if is_trusted else "rollout"  # which nobody seeks out or uses as a relay
            self._transport.locate(peer, role, after.addresses)
            self._contacts.add(peer, role, now())
        if before and after:
            if _essence(before) != _essence(after) or _rank(after) > max(_rank(before), _rank(self.own)):
                self._changes.notify()
        elif before or after:
            self._report(status, "met" if after else "left", **({} if after else {"silent": False}))

    def _report(self, status: Signed[Status], event: str, **fields: object) -> None:
        if event == "left":
            self._contacts.lost(status.author)
        self._events.emit(event, peer_id=status.author, name=status.body.name, role=status.body.role, **fields)
        self._changes.notify()


def _essence(status: Status) -> object:
    """What a node's waits depend on."""
    halt = status.finality and status.finality.body.halt
    return status.head, status.stored, status.snapshots, status.trainers, status.orders, status.refused, halt


def _rank(status: Status) -> tuple[int, int, int, str] | tuple[()]:
    return status.finality.body.rank if status.finality else ()
