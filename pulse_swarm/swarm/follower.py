"""Moving a node along the best history. Joining late, restarting, a fork and an ordinary round are all this."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from pulse_swarm.changes import Changes, now
from pulse_swarm.errors import CorruptStateError, DamageError, PatchError, PeerError, RefusedError, UnavailableError
from pulse_swarm.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.accounts import Accounts
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.route import Route, is_snapshot_round, plan_route
from pulse_swarm.protocol.votes import outvoted
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.archive import Archive
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher
from pulse_swarm.swarm.history import History
from pulse_swarm.swarm.presence import Presence

TRIES_BEFORE_DETOUR = 3
# A better history that nobody serves for this many grace periods is set aside for as long, so that work goes on.
STUCK_GRACES = 4


class Holder(Protocol):
    """Whatever a role keeps in step with the chain. The blobs that a move needs are stored before it is asked for."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        """Moves on by one commit, or raises and stays where it is. It has been this way before if `is_checked`.

        Raises `CorruptStateError` if the fault is its own.
        """

    async def jump(self, link: Link, snapshot: Snapshot | None) -> None:
        """Moves to a snapshot, or else to the base model. If it raises, it is at the base model."""

    async def snapshot(self, link: Link) -> Snapshot | None:
        """Stores one of where it is, if it can."""

    def blobs_in_use(self) -> Iterable[BlobRef]: ...


class Follower:
    def __init__(
        self,
        chain: Chain,
        stored: Link,
        folder: StateFolder,
        transport: Transport,
        presence: Presence,
        history: History,
        fetcher: Fetcher,
        archive: Archive,
        events: EventLog,
        changes: Changes,
    ) -> None:
        self.chain = chain
        self.head = chain.root
        self.stored = stored
        """The best commit on disk. After a restart `head` has to be brought there first."""
        self.accounts = Accounts(chain)
        self._settings = chain.run.body.settings
        self._folder = folder
        self._transport = transport
        self._presence = presence
        self._role = presence.own.role
        self._history = history
        self._fetcher = fetcher
        self._archive = archive
        self._events = events
        self._changes = changes
        self._failures: Counter[str | Snapshot] = Counter()
        self._stuck: tuple[float, int] | None = None  # since when, and the bytes fetched by then
        self._unreachable = chain.root  # the link that last could not be fetched
        self._set_aside: dict[str, float] = {}  # commit -> until when
        self._missing_final: Link | None = None  # the last that it warned of
        presence.announce(stored=self.stored.position)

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

    def target(self) -> Link:
        heads = (head.commit for head in self._history.heads().values())
        return self._choose(self.head.id, self.stored.id, self.chain.final.id, *heads)

    def is_behind(self) -> bool:
        return self.target() is not self.head

    def publish(self, commit: Signed[Commit]) -> None:
        """Takes in this node's own commit, whose blobs are stored already."""
        self._note_stored(self.chain.add(commit))
        self._presence.announce(stored=self.stored.position)
        self._changes.notify()

    def arrive(self, link: Link) -> None:
        """Records, and tells the swarm, that the node is at `link`."""
        self.head = link
        self._note_stored(link)
        self.accounts.follow(link)
        self._presence.announce(head=link.position, stored=None if self.stored is link else self.stored.position)
        self._events.emit(
            "mirrored" if self._role == "bootstrap" else "synced",
            round=link.round,
            commit=link.id,
            weights_hash=link.weights_hash,
            contributors=link.contributors,
            received_bytes=dict(self._fetcher.received),
            dense_bytes=dict(self._fetcher.dense),
            final_round=self.chain.final.round,
            work=self.accounts.of(self._presence.me).summary,
        )
        self._changes.notify()

    async def store_history(self, link: Link) -> None:
        """Stores the commits that lead to one that need not be the best."""
        forks = (self.chain.fork_point(stored, link) for stored in (self.chain.final, self.stored))
        if (last_stored := max(forks, key=lambda fork: fork.round)) is not link:
            await asyncio.to_thread(self._save_commits, last_stored, link)

    def fall_back(self) -> None:
        """The stored commit may be among those that have just been ruled out."""
        self.stored = self._choose(self.head.id, self.stored.id)
        self._folder.set_note("head", self.stored.id)
        is_there = self._presence.own.head == self.stored.position
        self._presence.announce(stored=None if is_there else self.stored.position)

    async def until_able_to_move(self, unless: Callable[[], bool]) -> None:
        """Returns when there is a better commit, and all that it takes to get there is on disk."""
        while True:
            await self._changes.until(lambda: unless() or self.is_behind())
            if unless() or await self._prepare():
                return

    async def catch_up(self, holder: Holder) -> None:
        while True:
            if self.head is self.stored:
                self._archive.tidy(self.head, holder.blobs_in_use())
            if not self.is_behind():
                break
            if route := await self._prepare():
                try:
                    await self._walk(holder, route)
                except CorruptStateError as error:
                    await self.resync(holder, error)
        self._stuck = None
        if self._presence.own.head != self.head.position:  # it went back for a history that then fell through
            self.arrive(self.head)

    async def resync(self, holder: Holder, cause: CorruptStateError) -> None:
        """Goes back to the base model, from where `catch_up` rebuilds the weights and checks every round again."""
        self._events.emit("corrupt", what=str(cause), round=self.head.round, remedy="resync")
        await holder.jump(self.chain.root, None)
        self.arrive(self.chain.root)

    def _choose(self, *heads: str) -> Link:
        self._set_aside = {commit: until for commit, until in self._set_aside.items() if until > now()}
        doubted = () if self._role == "trainer" else outvoted(self.chain, self._presence.live("trainer").values())
        return self.chain.choose(heads, avoiding=[*self._set_aside, *doubted])

    async def _prepare(self) -> Route | None:
        """Fetches a whole route before the node leaves where it is. Returns None after a failure."""
        target = self.target()
        route = plan_route(
            self.chain,
            self.head,
            target,
            self._archive.known_snapshots(),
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
            for done, link in enumerate(route.links):
                piece = link.id
                if len(route.links) > 1:
                    self._events.working(f"fetching the rounds up to {target.round}", done, len(route.links))
                await self._fetch(link, target)
        except UnavailableError as error:
            link = self.chain[piece] if isinstance(piece, str) else route.start
            self._events.waiting(f"round {link.round} from {self._fetcher.named(self._fetcher.holders_of(link))}")
            self._failures[piece] += TRIES_BEFORE_DETOUR if isinstance(error, RefusedError) else 1
            self._unreachable = link
            if self._failures[piece] < TRIES_BEFORE_DETOUR:
                await self._pause(target)
            return None
        self._failures.clear()
        self._stuck = None
        return route

    async def _fetch(self, link: Link, target: Link) -> None:
        if self._role != "trainer":  # a trainer works the patch out
            await self._fetcher.patch(link, target.round - link.round)
        if self._role != "rollout":
            await self._fetcher.sums(link)

    async def _pause(self, target: Link) -> None:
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

    async def _walk(self, holder: Holder, route: Route) -> None:
        if route.fork is not self.head:
            self._events.emit("fork", round=route.fork.round, lost_rounds=self.head.round - route.fork.round)
        if route.start is not self.head and not await self._jump(holder, route):
            return
        for done, link in enumerate(route.links):
            assert link.commit is not None
            if len(route.links) > 1:
                self._events.working(f"catching up to round {route.links[-1].round}", done, len(route.links))
            else:
                self._events.working(f"applying round {link.round}")
            is_new = link.round > route.fork.round  # the rounds before were checked and reported the first time through
            self._folder.save_commits(link.commit)  # before the node moves, so that nothing stored names a missing one
            try:
                await holder.advance(link.commit, is_checked=not is_new)
            except DamageError:
                return
            except (PeerError, PatchError) as error:
                self.chain.refuse(link.id)
                self._presence.announce(refused=link.id)
                self.fall_back()
                self._transport.reject(link.commit.author, f"the commit of round {link.round}: {error}")
                return
            self.head = link
            if not self._counts(link):
                return
            if is_new:
                if is_snapshot_round(link.round, route.links[-1].round) and (snapshot := await holder.snapshot(link)):
                    self._archive.add(snapshot)
                if self._counts(link):
                    self.arrive(link)

    async def _jump(self, holder: Holder, route: Route) -> bool:
        start, snapshot = route.start, route.snapshot
        self._events.working(f"loading round {start.round}")
        await asyncio.to_thread(self._save_commits, route.fork, start)  # there may be thousands
        try:
            await holder.jump(start, snapshot)
        except (DamageError, PeerError, PatchError) as error:
            self.head = self.chain.root
            if snapshot and not isinstance(error, DamageError):
                for peer in self._archive.condemn(snapshot):
                    self._transport.reject(peer, f"the snapshot of round {start.round}: {error}")
            return False
        self.head = start
        if not self._counts(start):
            return False
        if snapshot and start.round > route.fork.round:
            self._archive.add(snapshot)
            self.arrive(start)
        return True

    def _counts(self, link: Link) -> bool:
        """Whether a commit still counts. An order or a finality may rule it out while the node is on its way there."""
        return self.chain.choose([link.id]) is link

    def _note_stored(self, link: Link) -> None:
        if link is not self.stored and self._choose(link.id, self.stored.id) is link:
            self._save_commits(self.chain.fork_point(self.stored, link), link)
            self._folder.set_note("head", link.id)
            self.stored = link

    def _save_commits(self, after: Link, last: Link) -> None:
        self._folder.save_commits(*(commit for link in self.chain.between(after, last) if (commit := link.commit)))
