"""Moving a node along the best history. Joining late, restarting, a fork and an ordinary round are all this."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import CorruptStateError, DamageError, PatchError, PeerError, RefusedError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.credit import Credits
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.route import Route, is_snapshot_round, plan_route
from pulse_swarm.protocol.votes import outvoted
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher
from pulse_swarm.swarm.gc import GarbageCollector
from pulse_swarm.swarm.header_sync import HeaderSync
from pulse_swarm.swarm.membership import Membership

TRIES_BEFORE_DETOUR = 3
# A better history that nobody serves for this many grace periods is set aside for as long, so that work goes on.
STUCK_GRACES = 4


class ChainReplica(Protocol):
    """Whatever a role keeps in step with the chain. The blobs that a move needs are stored before it is asked for."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        """Moves on by one commit, or raises and stays where it is. It has been this way before if `is_checked`.

        Raises `CorruptStateError` if the fault is its own.
        """

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        """Moves to a snapshot, or else to the base model. If it raises, it is at the base model."""

    async def snapshot(self, header: CommitHeader) -> Snapshot | None:
        """Stores one of where it is, if it can."""

    def blobs_in_use(self) -> Iterable[BlobRef]: ...


class ChainSync:
    def __init__(
        self,
        chain: Chain,
        stored: CommitHeader,
        folder: StateFolder,
        transport: Transport,
        membership: Membership,
        history: HeaderSync,
        fetcher: Fetcher,
        collector: GarbageCollector,
        events: EventLog,
        changes: Condition,
    ) -> None:
        self.chain = chain
        self.head = chain.root
        self.stored = stored
        """The best commit on disk. After a restart `head` has to be brought there first."""
        self.credits = Credits(chain)
        self._settings = chain.run.body.settings
        self._folder = folder
        self._transport = transport
        self._membership = membership
        self._role = membership.own.role
        self._history = history
        self._fetcher = fetcher
        self._collector = collector
        self._events = events
        self._changes = changes
        self._failures: Counter[str | Snapshot] = Counter()
        self._stuck: tuple[float, int] | None = None  # since when, and the bytes fetched by then
        self._unreachable = chain.root  # the link that last could not be fetched
        self._set_aside: dict[str, float] = {}  # commit -> until when
        self._missing_final: CommitHeader | None = None  # the last that it warned of
        membership.announce(stored=self.stored.position)

    @property
    def finished(self) -> bool:
        return self.ending is not None

    @property
    def ending(self) -> str | None:
        """Why the run is over, if it is."""
        if self.chain.orders.state == "stopped":
            return "the organiser has stopped it" if self.chain.is_stopped and self.head is self.chain.final else None
        if self.head.round >= self._settings.rounds:
            return "its rounds are done"
        return self.head.scoreboard.reason_to_stop(self._settings.task)

    def target(self) -> CommitHeader:
        heads = (head.commit for head in self._history.heads().values())
        return self._choose(self.head.id, self.stored.id, self.chain.final.id, *heads)

    def is_behind(self) -> bool:
        return self.target() is not self.head

    def publish(self, commit: Signed[Commit]) -> None:
        """Takes in this node's own commit, whose blobs are stored already."""
        self._note_stored(self.chain.add(commit))
        self._membership.announce(stored=self.stored.position)
        self._changes.notify()

    def arrive(self, header: CommitHeader) -> None:
        """Records, and tells the swarm, that the node is at `header`."""
        self.head = header
        self._note_stored(header)
        self.credits.follow(header)
        self._membership.announce(head=header.position, stored=None if self.stored is header else self.stored.position)
        self._events.emit(
            "mirrored" if self._role == "bootstrap" else "synced",
            round=header.round,
            commit=header.id,
            weights_hash=header.weights_hash,
            contributors=header.contributors,
            received_bytes=dict(self._fetcher.received),
            dense_bytes=dict(self._fetcher.dense),
            final_round=self.chain.final.round,
            work=self.credits.of(self._membership.me).summary,
        )
        self._changes.notify()

    async def store_history(self, header: CommitHeader) -> None:
        """Stores the commits that lead to one that need not be the best."""
        forks = (self.chain.fork_point(stored, header) for stored in (self.chain.final, self.stored))
        if (last_stored := max(forks, key=lambda fork: fork.round)) is not header:
            await asyncio.to_thread(self._save_commits, last_stored, header)

    def fall_back(self) -> None:
        """The stored commit may be among those that have just been ruled out."""
        self.stored = self._choose(self.head.id, self.stored.id)
        self._folder.set_note("head", self.stored.id)
        is_there = self._membership.own.head == self.stored.position
        self._membership.announce(stored=None if is_there else self.stored.position)

    async def until_able_to_move(self, unless: Callable[[], bool]) -> None:
        """Returns when there is a better commit, and all that it takes to get there is on disk."""
        while True:
            await self._changes.until(lambda: unless() or self.is_behind())
            if unless() or await self._prepare():
                return

    async def catch_up(self, holder: ChainReplica) -> None:
        while True:
            if self.head is self.stored:
                self._collector.collect(self.head, holder.blobs_in_use())
            if not self.is_behind():
                break
            if route := await self._prepare():
                try:
                    await self._walk(holder, route)
                except CorruptStateError as error:
                    await self.resync(holder, error)
        self._stuck = None
        if self._membership.own.head != self.head.position:  # it went back for a history that then fell through
            self.arrive(self.head)

    async def resync(self, holder: ChainReplica, cause: CorruptStateError) -> None:
        """Goes back to the base model, from where `catch_up` rebuilds the weights and checks every round again."""
        self._events.emit("corrupt", what=str(cause), round=self.head.round, remedy="resync")
        await holder.jump(self.chain.root, None)
        self.arrive(self.chain.root)

    def _choose(self, *heads: str) -> CommitHeader:
        self._set_aside = {commit: until for commit, until in self._set_aside.items() if until > now()}
        doubted = () if self._role == "trainer" else outvoted(self.chain, self._membership.live("trainer").values())
        return self.chain.choose(heads, avoiding=[*self._set_aside, *doubted])

    async def _prepare(self) -> Route | None:
        """Fetches a whole route before the node leaves where it is. Returns None after a failure."""
        target = self.target()
        route = plan_route(
            self.chain,
            self.head,
            target,
            self._collector.known_snapshots(),
            role=self._role,
            is_held=self._folder.blobs.__contains__,
            gaps={piece for piece, failures in self._failures.items() if failures >= TRIES_BEFORE_DETOUR},
        )
        if route is None:
            self._failures.clear()
            await self._pause(target)
            return None
        piece: str | Snapshot = route.snapshot or route.start.id
        try:
            if route.snapshot:
                await self._fetcher.snapshot(route.snapshot, route.start.round)
            for done, header in enumerate(route.headers):
                piece = header.id
                if len(route.headers) > 1:
                    self._events.working(f"fetching the rounds up to {target.round}", done, len(route.headers))
                await self._fetch(header, target)
        except UnavailableError as error:
            header = self.chain[piece] if isinstance(piece, str) else route.start
            self._events.waiting(f"round {header.round} from {self._fetcher.named(self._fetcher.holders_of(header))}")
            self._failures[piece] += TRIES_BEFORE_DETOUR if isinstance(error, RefusedError) else 1
            self._unreachable = header
            if self._failures[piece] < TRIES_BEFORE_DETOUR:
                await self._pause(target)
            return None
        self._failures.clear()
        self._stuck = None
        return route

    async def _fetch(self, header: CommitHeader, target: CommitHeader) -> None:
        if self._role != "trainer":  # a trainer works the patch out
            await self._fetcher.patch(header, target.round - header.round)
        if self._role != "rollout":
            await self._fetcher.sums(header)

    async def _pause(self, target: CommitHeader) -> None:
        patience = STUCK_GRACES * self._settings.swarm.grace_seconds
        if self._stuck is None or self._stuck[1] != self._fetcher.total_bytes:
            self._stuck = now(), self._fetcher.total_bytes
        if now() - self._stuck[0] < patience or target is not self.target():
            await self._changes.until(lambda: self.target() is not target, RETRY_SECONDS)
            return
        fork = self.chain.fork_point(self.head, target)
        first = self.chain.ancestor_at(target, max(fork.round + 1, self._unreachable.round))
        if first.round <= self.chain.final.round:
            if first is not self._missing_final:
                self._events.warn(
                    f"no peer serves round {first.round}, which is final, so this node waits for it. "
                    "If it is lost for good, the organiser has to roll back to an earlier round"
                )
            self._missing_final, self._stuck = first, None
            return
        self._events.warn(f"no peer serves round {first.round} of the best history: going on without it for now")
        self._set_aside[first.id], self._stuck = now() + patience, None
        self.fall_back()

    async def _walk(self, holder: ChainReplica, route: Route) -> None:
        if route.fork is not self.head:
            self._events.emit("fork", round=route.fork.round, lost_rounds=self.head.round - route.fork.round)
        if route.start is not self.head and not await self._jump(holder, route):
            return
        for done, header in enumerate(route.headers):
            assert header.commit is not None
            if len(route.headers) > 1:
                self._events.working(f"catching up to round {route.headers[-1].round}", done, len(route.headers))
            else:
                self._events.working(f"applying round {header.round}")
            is_new = (
                header.round > route.fork.round
            )  # the rounds before were checked and reported the first time through
            self._folder.save_commits(
                header.commit
            )  # before the node moves, so that nothing stored names a missing one
            try:
                await holder.advance(header.commit, is_checked=not is_new)
            except DamageError:
                return
            except (PeerError, PatchError) as error:
                self.chain.refuse(header.id)
                self._membership.announce(refused=header.id)
                self.fall_back()
                self._transport.reject(header.commit.author, f"the commit of round {header.round}: {error}")
                return
            self.head = header
            if not self._counts(header):
                return
            if is_new:
                if is_snapshot_round(header.round, route.headers[-1].round) and (
                    snapshot := await holder.snapshot(header)
                ):
                    self._collector.add(snapshot)
                if self._counts(header):
                    self.arrive(header)

    async def _jump(self, holder: ChainReplica, route: Route) -> bool:
        start, snapshot = route.start, route.snapshot
        self._events.working(f"loading round {start.round}")
        await asyncio.to_thread(self._save_commits, route.fork, start)  # there may be thousands
        try:
            await holder.jump(start, snapshot)
        except (DamageError, PeerError, PatchError) as error:
            self.head = self.chain.root
            if snapshot and not isinstance(error, DamageError):
                for peer in self._collector.condemn(snapshot):
                    self._transport.reject(peer, f"the snapshot of round {start.round}: {error}")
            return False
        self.head = start
        if not self._counts(start):
            return False
        if snapshot and start.round > route.fork.round:
            self._collector.add(snapshot)
            self.arrive(start)
        return True

    def _counts(self, header: CommitHeader) -> bool:
        """Whether a commit still counts. An order or a finality may rule it out while the node is on its way there."""
        return self.chain.choose([header.id]) is header

    def _note_stored(self, header: CommitHeader) -> None:
        if header is not self.stored and self._choose(header.id, self.stored.id) is header:
            self._save_commits(self.chain.fork_point(self.stored, header), header)
            self._folder.set_note("head", header.id)
            self.stored = header

    def _save_commits(self, after: CommitHeader, last: CommitHeader) -> None:
        self._folder.save_commits(*(commit for header in self.chain.between(after, last) if (commit := header.commit)))
