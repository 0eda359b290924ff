"""Garbage collection of blobs. A node keeps a snapshot and the rounds since, which lead to its head.

It also keeps the blobs that lead to the final commit, to the best-scored round and to the saved rounds.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from math import inf

from rich.filesize import decimal

from pulse_swarm.config.settings import SNAPSHOT_ROUNDS
from pulse_swarm.errors import RefusedError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Snapshot
from pulse_swarm.protocol.retention import MAX_HELD_ROUNDS, RetentionPlan, plan_retention
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import blobs_to, leading_to, load_snapshots, save_snapshots
from pulse_swarm.swarm.best_rounds import BestRounds
from pulse_swarm.swarm.fetching import TREE_ROUNDS, Fetcher
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.swarm.saved_rounds import SavedRounds

OFFERED_SNAPSHOTS = 4
REPAIR_SECONDS = 5.0
COMMITS_IN_MEMORY = 64
RESERVED_ROUNDS = 4  # room under --max-disk for what arrives before the next collection
COLLECTIONS_BEFORE_WARNING = 3  # what has just arrived is always kept for one more


@dataclass(eq=False)
class GarbageCollector:
    """Tracks the node's snapshots, deletes the blobs that it no longer needs, and fetches those that it lacks."""

    chain: Chain
    folder: StateFolder
    membership: Membership
    fetcher: Fetcher
    best: BestRounds
    events: EventLog
    max_disk: int | None

    def __post_init__(self) -> None:
        self._role = self.membership.own.role
        self._model_files = tuple(self.chain.run.body.model_files.values())
        self._saved = SavedRounds(self.chain, self.folder.blobs, self._role)
        self._has_dropped_saved = False
        self._head: CommitHeader | None = None  # at the last collection
        self._seen: set[str] = set()
        self._incoming: tuple[BlobRef, ...] = ()  # of a snapshot that may take many rounds to arrive
        self._bad: set[Snapshot] = set()
        self._times_over_limit = 0
        self._has_warned = False
        self._finality_at_start = self.folder.finality()
        self._snapshots = load_snapshots(self.folder)
        self._offer()

    @property
    def _run_files(self) -> tuple[BlobRef, ...]:
        return *self._model_files, *self.chain.orders.manifest.trainer_files

    def lacking_saved(self, head: CommitHeader) -> list[CommitHeader]:
        """Returns the saved rounds up to `head` that this node lacks, and has room for."""
        return [] if self._has_dropped_saved else self._saved.lacking(head, self._snapshots)

    def known_snapshots(self) -> list[Snapshot]:
        """Returns this node's snapshots, and those that peers offer."""
        offered = (s for status in self.membership.live("trainer", "bootstrap").values() for s in status.snapshots)
        return [snapshot for snapshot in dict.fromkeys([*self._snapshots, *offered]) if snapshot not in self._bad]

    def add(self, snapshot: Snapshot) -> None:
        """Records a snapshot whose blobs are stored already."""
        held = snapshot.model_copy(update={"state": None}) if self._role == "rollout" else snapshot
        known = [held, *(other for other in self._snapshots if other.commit != held.commit)]
        self._record(sorted(known, key=lambda each: -self.chain[each.commit].round if each.commit in self.chain else 0))

    def reject_snapshot(self, snapshot: Snapshot) -> list[str]:
        """Rules out a snapshot that proved wrong. Returns the peers that offer it."""
        self._bad.add(snapshot)
        self._record([other for other in self._snapshots if other.weights != snapshot.weights])
        return [peer for peer, status in self.membership.live().items() if snapshot in status.snapshots]

    def holds(self, header: CommitHeader) -> bool:
        """Returns whether this node alone could bring another of its role to a commit."""
        return all(blob in self.folder.blobs for blob in blobs_to(header, self._snapshots, self._role))

    def collect(self, head: CommitHeader, in_use: Iterable[BlobRef]) -> None:
        """Deletes unneeded blobs, between rounds. One that is new since the last call stays: a round may need it."""
        self.best.update(head)
        if head is self._head or self.folder.outbox():  # which may hold a rollback
            return
        if self._is_short_of_final(head):
            return
        sizes, own = self.folder.blobs.sizes(), leading_to(head, self.chain, self._snapshots)
        # The next snapshot is written before the last one goes.
        reserved = sum(blob.size for snapshot in own[:1] for blob in snapshot_blobs(self._role, snapshot))
        reserved += RESERVED_ROUNDS * _size(round_blobs(self._role, head) if head.parent else ())
        protected = [*self.best.blobs, *takewhile(self.folder.blobs.__contains__, self._blobs_to_final(head))]
        room = self.max_disk - self.folder.bytes_besides_blobs() - reserved if self.max_disk else inf
        read_by_laggards, snapshots_read = self._collect_leases(head)
        kept = plan_retention(
            self.chain,
            head,
            own,
            role=self._role,
            sizes=sizes,
            pinned=[
                *(blob.hash for blob in (*self._run_files, *self._incoming, *in_use)),
                *(blob.hash for blob in protected if self._role == "bootstrap" or not self.max_disk),
                *(sizes.keys() - self._seen),
                *snapshots_read,
            ],
            saved=[[blob.hash for blob in route] for route in self._saved.to_keep(head, own)],
            being_read=read_by_laggards,
            room=room,
        )
        self._record(kept.snapshots)
        for name in sorted(sizes.keys() - kept.blobs):
            self.folder.blobs.delete(name)
        self._seen, self._head = kept.blobs, head
        self._release_commits(head, kept)
        if kept.drops_saved and self._role == "bootstrap" and not self._has_dropped_saved:
            self._has_dropped_saved = True
            self.events.warn("--max-disk leaves no room for all the rounds that save_every keeps, so the oldest go")
        self._times_over_limit = self._times_over_limit + 1 if kept.bytes > room else 0
        if self.max_disk and self._times_over_limit == COLLECTIONS_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            needed = decimal(int(self.max_disk + kept.bytes - room))
            self.events.warn(f"this run needs {needed} here, above --max-disk: nothing more can be deleted safely")

    async def keep_repairing(self) -> None:
        """Reports damage, and fetches again what is missing."""
        while True:
            while self.folder.damage:
                self.events.emit("damaged", file=self.folder.damage.popleft())
            if self._head:
                with suppress(UnavailableError):
                    await self._refill(self._head)
                if self._role == "bootstrap":
                    await self.best.fetch_missing()
                    with suppress(UnavailableError):
                        for blob in self._blobs_to_final(self._head):
                            await self.fetcher.file(blob)
                    await self._fetch_saved(self._head)
            await asyncio.sleep(REPAIR_SECONDS)

    async def _fetch_saved(self, head: CommitHeader) -> None:
        """Fetches the saved rounds that this bootstrap has missed, as far as peers offer a snapshot near each."""
        for header in self.lacking_saved(head):
            snapshots = leading_to(header, self.chain, (each for each in self.known_snapshots() if each.state))[:1]
            start = self.chain[snapshots[0].commit] if snapshots else self.chain.root
            if header.round - start.round < SNAPSHOT_ROUNDS:
                self._incoming = tuple(blobs_to(header, snapshots, self._role))
                with suppress(UnavailableError):
                    await self._repair(next(iter(snapshots), None), self.chain.between(start, header))
                    for snapshot in snapshots:
                        self.add(snapshot)
                self._incoming = ()

    def _is_short_of_final(self, head: CommitHeader) -> bool:
        """Returns whether the folder held final rounds beyond `head`. A damaged commit below them hides their blobs."""
        finality = self._finality_at_start
        if finality is None or finality.body.epoch < self.chain.orders.epoch:
            return False
        return self.chain.is_newer(finality) or head.round < finality.body.position.round

    def _blobs_to_final(self, head: CommitHeader) -> Iterable[BlobRef]:
        """Returns the blobs that lead to the final round, if it is older than the newest snapshot."""
        final = self.chain.fork_point(head, self.chain.final)
        snapshots = leading_to(head, self.chain, self._snapshots)
        is_older = snapshots and final.round < self.chain[snapshots[0].commit].round
        return blobs_to(final, snapshots, self._role) if is_older else ()

    def _collect_leases(self, head: CommitHeader) -> tuple[set[str], set[str]]:
        """Returns the blobs that lagging peers have read, and the snapshots that the other peers have read.

        A peer that is behind will need the later rounds too. One that has caught up does not, and one that has gone
        needs nothing.
        """
        peer_table, behind, caught_up = self.membership.peer_table, set[str](), set[str]()
        for peer, read in self.fetcher.server.prune_leases().items():
            status = peer_table.status_of(peer)
            if status and status.head and status.head.round >= head.round - 1:
                caught_up |= read
            elif status or peer not in peer_table.records:
                behind |= read
        snapshots = ({blob.hash for blob in snapshot_blobs(self._role, snapshot)} for snapshot in self._snapshots)
        return behind, {name for names in snapshots if names & caught_up for name in names}

    def _release_commits(self, head: CommitHeader, kept: RetentionPlan) -> None:
        """Frees the commits of pruned rounds from memory, which keeps only their headers."""
        oldest = self.chain[kept.snapshots[:2][-1].commit].round if kept.snapshots else 0
        oldest = max(oldest, head.round - MAX_HELD_ROUNDS)  # a saved round's snapshot may be far older
        headers = takewhile(lambda header: header.is_in_memory, self.chain.ancestry(head))
        old = (header for header in headers if header.round <= min(oldest, head.round - COMMITS_IN_MEMORY))
        for header in dropwhile(lambda header: round_blobs(self._role, header)[0].hash in kept.blobs, old):
            header.release(self.folder.load_commit)

    async def _refill(self, head: CommitHeader) -> None:
        own = next(iter(leading_to(head, self.chain, self._snapshots)), None)
        base = self.chain[own.commit] if own else self.chain.root
        usable = (snapshot for snapshot in self.known_snapshots() if snapshot.state or self._role == "rollout")
        newer = next((s for s in leading_to(head, self.chain, usable)[:1] if s.commit != base.id), None)
        if newer is None or not self._is_worth_fetching(newer, base):
            with suppress(RefusedError):
                await self._repair(own, self.chain.between(base, head))
                return
        if newer:
            self._incoming = snapshot_blobs(self._role, newer)
            await self.fetcher.snapshot(newer, self.chain[newer.commit].round, quietly=True)
            self.add(newer)
        self._incoming = ()

    async def _repair(self, snapshot: Snapshot | None, headers: list[CommitHeader]) -> None:
        if snapshot:
            await self.fetcher.snapshot(snapshot, self.chain[snapshot.commit].round, quietly=True)
        for header in headers:
            await self.fetcher.patch(header, TREE_ROUNDS)
            if self._role != "rollout":
                await self.fetcher.sums(header)
        has_data = self._role != "rollout" and self.chain.orders.may_train(self.membership.me)
        for blob in self._run_files if has_data else self._model_files:
            await self.fetcher.file(blob)

    def _is_worth_fetching(self, snapshot: Snapshot, base: CommitHeader) -> bool:
        """Returns whether to fetch a snapshot. One smaller than the rounds that it replaces at most doubles traffic."""
        headers = self.chain.between(base, self.chain[snapshot.commit])
        replaced = _size(blob for header in headers for blob in round_blobs(self._role, header))
        is_over_limit = self._times_over_limit >= COLLECTIONS_BEFORE_WARNING
        return is_over_limit or _size(snapshot_blobs(self._role, snapshot)) <= replaced

    def _record(self, snapshots: list[Snapshot]) -> None:
        if snapshots != self._snapshots:
            save_snapshots(self.folder, snapshots)
            self._snapshots = snapshots
            self._offer()

    def _offer(self) -> None:
        """Offers the newest snapshots, for joiners, and the oldest, which the organiser's bootstrap may lack."""
        half = OFFERED_SNAPSHOTS // 2
        self.membership.update(snapshots=(*self._snapshots[:half], *self._snapshots[half:][-half:]))


def _size(blobs: Iterable[BlobRef]) -> int:
    return sum(blob.size for blob in blobs)
