"""Chain sync: moving a node along the best history, after a late join, a restart, a fork or an ordinary round."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import CorruptStateError, DamageError, PatchError, PeerError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.credit import Credits
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Commit, Snapshot
from pulse_swarm.protocol.route import Route, is_snapshot_round
from pulse_swarm.protocol.votes import outvoted
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.retry import RETRY_SECONDS
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.fetching import Fetcher
from pulse_swarm.swarm.gc import GarbageCollector
from pulse_swarm.swarm.header_sync import HeaderSync
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.swarm.route_fetcher import RouteFetcher

# A better history that nobody serves for this many grace periods is set aside for as long, so that work goes on.
STUCK_GRACE_PERIODS = 4


class ChainReplica(Protocol):
    """The state that a role keeps in step with the chain. The blobs for a move are stored before it is asked for."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        """Applies one commit, or raises and stays where it is. With `is_checked` it has applied this one before.

        Raises `CorruptStateError` if the fault is its own.
        """

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        """Moves to a snapshot, or else to the base model. If it raises, it is at the base model."""

    async def snapshot(self, header: CommitHeader) -> Snapshot | None:
        """Stores a snapshot of its current state, if it can."""

    def blobs_in_use(self) -> Iterable[BlobRef]: ...


@dataclass(eq=False)
class ChainSync:
    """Keeps the node's head on the best history: it chooses a target, fetches the route and applies it to a replica."""

    chain: Chain
    stored: CommitHeader
    """The best commit on disk. After a restart `head` has to be brought there first."""
    folder: StateFolder
    transport: Transport
    membership: Membership
    header_sync: HeaderSync
    fetcher: Fetcher
    collector: GarbageCollector
    events: EventLog
    changes: Condition

    def __post_init__(self) -> None:
        self.head = self.chain.root
        self.credits = Credits(self.chain)
        self._role = self.membership.own.role
        self._routes = RouteFetcher(self.chain, self._role, self.fetcher, self.collector, self.events)
        self._stuck: tuple[float, int] | None = None  # since when, and the bytes fetched by then
        self._set_aside: dict[str, float] = {}  # commit -> until when
        self._warned_of: CommitHeader | None = None  # the latest final commit that no peer served
        self.membership.announce(stored=self.stored.position)

    @property
    def finished(self) -> bool:
        return self.end_reason is not None

    @property
    def end_reason(self) -> str | None:
        """The reason why the run is over, or None."""
        if self.chain.orders.state == "stopped":
            return "the organiser has stopped it" if self.chain.is_stopped and self.head is self.chain.final else None
        return self.head.end_reason(self.chain.orders.manifest)

    def target(self) -> CommitHeader:
        heads = (head.commit for head in self.header_sync.heads().values())
        return self._choose(self.head.id, self.stored.id, self.chain.final.id, *heads)

    def is_behind(self) -> bool:
        return self.target() is not self.head

    def publish(self, commit: Signed[Commit]) -> None:
        """Adds this node's own commit, whose blobs are stored already."""
        self._note_stored(self.chain.add(commit))
        self.membership.announce(stored=self.stored.position)
        self.changes.notify()

    def record_head(self, header: CommitHeader) -> None:
        """Records `header` as the node's head, and announces it."""
        self.head = header
        self._note_stored(header)
        self.credits.follow(header)
        self.membership.announce(head=header.position, stored=None if self.stored is header else self.stored.position)
        self.events.emit(
            "mirrored" if self._role == "bootstrap" else "synced",
            round=header.round,
            commit=header.id,
            weights_hash=header.weights_hash,
            contributors=header.contributors,
            received_bytes=dict(self.fetcher.received),
            dense_bytes=dict(self.fetcher.dense),
            final_round=self.chain.final.round,
            work=self.credits.of(self.membership.me).summary,
        )
        self.changes.notify()

    async def store_history(self, header: CommitHeader) -> None:
        """Stores the commits that lead to `header`, which need not be on the best history."""
        forks = (self.chain.fork_point(stored, header) for stored in (self.chain.final, self.stored))
        if (last_stored := max(forks, key=lambda fork: fork.round)) is not header:
            await asyncio.to_thread(self._save_commits, last_stored, header)

    def fall_back(self) -> None:
        """Chooses the stored commit again, since it may just have been ruled out."""
        self.stored = self._choose(self.head.id, self.stored.id)
        self.folder.set_note("head", self.stored.id)
        is_there = self.membership.own.head == self.stored.position
        self.membership.announce(stored=None if is_there else self.stored.position)

    async def until_able_to_move(self, unless: Callable[[], bool]) -> None:
        """Returns when there is a better commit, and its whole route is on disk."""
        while True:
            await self.changes.until(lambda: unless() or self.is_behind())
            if unless() or await self._prepare():
                return

    async def catch_up(self, replica: ChainReplica) -> None:
        while True:
            if self.head is self.stored:
                self.collector.collect(self.head, replica.blobs_in_use())
            if not self.is_behind():
                break
            if route := await self._prepare():
                try:
                    await self._follow(replica, route)
                except CorruptStateError as error:
                    await self.resync(replica, error)
        self._stuck = None
        if self.membership.own.head != self.head.position:  # it went back for a history that then fell through
            self.record_head(self.head)

    async def resync(self, replica: ChainReplica, cause: CorruptStateError) -> None:
        """Goes back to the base model, from where `catch_up` rebuilds the weights and checks every round again."""
        self.events.emit("corrupt", what=str(cause), round=self.head.round, remedy="resync")
        await replica.jump(self.chain.root, None)
        self.record_head(self.chain.root)

    def _choose(self, *heads: str) -> CommitHeader:
        set_aside = [commit for commit, until in self._set_aside.items() if until > now()]
        refused = () if self._role == "trainer" else outvoted(self.chain, self.membership.live("trainer").values())
        return self.chain.choose(heads, avoiding=[*set_aside, *refused])

    async def _prepare(self) -> Route | None:
        """Fetches a whole route before the node leaves its head. Returns None after a failure."""
        target = self.target()
        try:
            if route := await self._routes.fetch(self.head, target):
                self._stuck = None
            return route
        except UnavailableError:
            await self._pause(target)
            return None

    async def _pause(self, target: CommitHeader) -> None:
        """Waits after a failed fetch. If nothing has arrived for long, it sets aside a commit that is not final."""
        patience = STUCK_GRACE_PERIODS * self.chain.run.body.settings.swarm.grace_seconds
        if self._stuck is None or self._stuck[1] != self.fetcher.total_bytes:
            self._stuck = now(), self.fetcher.total_bytes
        if now() - self._stuck[0] < patience or target is not self.target():
            await self.changes.until(lambda: self.target() is not target, RETRY_SECONDS)
            return
        fork = self.chain.fork_point(self.head, target)
        first = self.chain.ancestor_at(target, max(fork.round + 1, self._routes.last_failed.round))
        if first.round <= self.chain.final.round:
            if first is not self._warned_of:
                self.events.warn(
                    f"no peer serves round {first.round}, which is final, so this node waits for it. "
                    "If it is lost for good, the organiser has to roll back to an earlier round"
                )
            self._warned_of, self._stuck = first, None
            return
        self.events.warn(f"no peer serves round {first.round} of the best history: going on without it for now")
        self._set_aside = {commit: until for commit, until in self._set_aside.items() if until > now()}
        self._set_aside[first.id], self._stuck = now() + patience, None
        self.fall_back()

    async def _follow(self, replica: ChainReplica, route: Route) -> None:
        if route.fork is not self.head:
            self.events.emit("fork", round=route.fork.round, lost_rounds=self.head.round - route.fork.round)
        if route.start is not self.head and not await self._jump(replica, route):
            return
        for done, header in enumerate(route.headers):
            assert header.commit is not None
            if len(route.headers) > 1:
                self.events.working(f"catching up to round {route.headers[-1].round}", done, len(route.headers))
            else:
                self.events.working(f"applying round {header.round}")
            is_new = header.round > route.fork.round  # earlier rounds were checked and reported the first time
            self.folder.save_commits(header.commit)  # first, so that nothing stored names a missing commit
            try:
                await replica.advance(header.commit, is_checked=not is_new)
            except DamageError:
                return
            except (PeerError, PatchError) as error:
                self.chain.refuse(header.id)
                self.membership.announce(refused=header.id)
                self.fall_back()
                self.transport.reject(header.commit.author, f"the commit of round {header.round}: {error}")
                return
            self.head = header
            if not self._is_valid(header):
                return
            if is_new:
                is_due = is_snapshot_round(header.round, route.headers[-1].round)
                if is_due and (snapshot := await replica.snapshot(header)):
                    self.collector.add(snapshot)
                if self._is_valid(header):
                    self.record_head(header)

    async def _jump(self, replica: ChainReplica, route: Route) -> bool:
        start, snapshot = route.start, route.snapshot
        self.events.working(f"loading round {start.round}")
        await asyncio.to_thread(self._save_commits, route.fork, start)  # there may be thousands
        try:
            await replica.jump(start, snapshot)
        except (DamageError, PeerError, PatchError) as error:
            self.head = self.chain.root
            if snapshot and not isinstance(error, DamageError):
                for peer in self.collector.reject_snapshot(snapshot):
                    self.transport.reject(peer, f"the snapshot of round {start.round}: {error}")
            return False
        self.head = start
        if not self._is_valid(start):
            return False
        if snapshot and start.round > route.fork.round:
            self.collector.add(snapshot)
            self.record_head(start)
        return True

    def _is_valid(self, header: CommitHeader) -> bool:
        """Returns whether a commit still counts. An order or a finality may rule it out during a move."""
        return self.chain.choose([header.id]) is header

    def _note_stored(self, header: CommitHeader) -> None:
        if header is not self.stored and self._choose(header.id, self.stored.id) is header:
            self._save_commits(self.chain.fork_point(self.stored, header), header)
            self.folder.set_note("head", header.id)
            self.stored = header

    def _save_commits(self, after: CommitHeader, last: CommitHeader) -> None:
        self.folder.save_commits(*(commit for header in self.chain.between(after, last) if (commit := header.commit)))
