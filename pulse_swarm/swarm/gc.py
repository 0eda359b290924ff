"""Keeps on disk what it takes to reach a node's head, and little else: a snapshot, and the rounds since.

It also keeps the way to the final commit, and to the round with the best held-out score.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile, takewhile
from math import inf

from rich.filesize import decimal

from pulse_swarm.errors import RefusedError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BlobRef, Manifest, Snapshot
from pulse_swarm.protocol.retention import MAX_HELD_ROUNDS, Kept, plan_retention
from pulse_swarm.protocol.route import round_blobs, snapshot_blobs
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import blobs_to, leading_to, load_snapshots, save_snapshots
from pulse_swarm.swarm.best_rounds import BestRounds
from pulse_swarm.swarm.fetching import LINE_ROUNDS, Fetcher
from pulse_swarm.swarm.membership import Membership

OFFERED_SNAPSHOTS = 4
RESTOCK_SECONDS = 5.0
COMMITS_IN_MEMORY = 64
RESERVED_ROUNDS = 4  # room under --max-disk for what arrives before the next tidying
TIDYINGS_BEFORE_WARNING = 3  # what has just arrived is always kept for one more


class GarbageCollector:
    def __init__(
        self,
        manifest: Manifest,
        chain: Chain,
        folder: StateFolder,
        membership: Membership,
        fetcher: Fetcher,
        best: BestRounds,
        events: EventLog,
        max_disk: int | None,
    ) -> None:
        self._chain = chain
        self._folder = folder
        self._membership = membership
        self._role = membership.own.role
        self._run_files = (*manifest.model_files.values(), *manifest.trainer_files)
        self._model_files = tuple(manifest.model_files.values())
        self._fetcher = fetcher
        self._events = events
        self._max_disk = max_disk
        self._head: CommitHeader | None = None  # at the last tidying
        self._seen: set[str] = set()
        self._incoming: tuple[BlobRef, ...] = ()  # of a snapshot that may take many rounds to arrive
        self._bad: set[Snapshot] = set()
        self._times_over_limit = 0
        self._has_warned = False
        self._best = best
        self._snapshots = load_snapshots(folder)
        self._offer()

    def known_snapshots(self) -> list[Snapshot]:
        """Its own, and those that peers offer."""
        offered = (s for status in self._membership.live("trainer", "bootstrap").values() for s in status.snapshots)
        return [snapshot for snapshot in dict.fromkeys([*self._snapshots, *offered]) if snapshot not in self._bad]

    def add(self, snapshot: Snapshot) -> None:
        """Its blobs are stored already."""
        held = snapshot.model_copy(update={"state": None}) if self._role == "rollout" else snapshot
        self._record([held, *(other for other in self._snapshots if other.commit != held.commit)])

    def condemn(self, snapshot: Snapshot) -> list[str]:
        """Rules out a snapshot that proved wrong. Returns the peers that offer it."""
        self._bad.add(snapshot)
        self._record([other for other in self._snapshots if other.weights != snapshot.weights])
        return [peer for peer, status in self._membership.live().items() if snapshot in status.snapshots]

    def holds(self, header: CommitHeader) -> bool:
        """Whether this node alone could bring another of its role there."""
        return all(blob in self._folder.blobs for blob in blobs_to(header, self._snapshots, self._role))

    def collect(self, head: CommitHeader, in_use: Iterable[BlobRef]) -> None:
        """Call between rounds. A blob that is new since the last call may belong to a round still under way."""
        self._best.update(head)
        if head is self._head or self._folder.outbox():  # which may hold a rollback
            return
        sizes, own = self._folder.blobs.sizes(), leading_to(head, self._chain, self._snapshots)
        # The next snapshot is written before the last one goes.
        reserved = sum(blob.size for snapshot in own[:1] for blob in snapshot_blobs(self._role, snapshot))
        reserved += RESERVED_ROUNDS * _size(round_blobs(self._role, head) if head.parent else ())
        promised = [*self._best.blobs, *takewhile(self._folder.blobs.__contains__, self._way_to_final(head))]
        room = self._max_disk - self._folder.bytes_besides_blobs() - reserved if self._max_disk else inf
        read_by_laggards, snapshots_read = self._being_read(head)
        kept = plan_retention(
            self._chain,
            head,
            own,
            role=self._role,
            sizes=sizes,
            pinned=[
                *(blob.hash for blob in (*self._run_files, *self._incoming, *in_use)),
                *(blob.hash for blob in promised if self._role == "bootstrap" or not self._max_disk),
                *(sizes.keys() - self._seen),
                *snapshots_read,
            ],
            being_read=read_by_laggards,
            room=room,
        )
        self._record(kept.snapshots)
        for name in sorted(sizes.keys() - kept.blobs):
            self._folder.blobs.delete(name)
        self._seen, self._head = kept.blobs, head
        self._release_commits(head, kept)
        self._times_over_limit = self._times_over_limit + 1 if kept.bytes > room else 0
        if self._max_disk and self._times_over_limit == TIDYINGS_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            needed = decimal(int(self._max_disk + kept.bytes - room))
            self._events.warn(f"this run needs {needed} here, above --max-disk: nothing more can be deleted safely")

    async def keep_stocked(self) -> None:
        """Reports damage, and fetches again what is missing."""
        while True:
            while self._folder.damage:
                self._events.emit("damaged", file=self._folder.damage.popleft())
            if self._head:
                with suppress(UnavailableError):
                    await self._restock(self._head)
                if self._role == "bootstrap":
                    await self._best.fetch_missing()
                    with suppress(UnavailableError):
                        for blob in self._way_to_final(self._head):
                            await self._fetcher.file(blob)
            await asyncio.sleep(RESTOCK_SECONDS)

    def _way_to_final(self, head: CommitHeader) -> Iterable[BlobRef]:
        """Returns the blobs that lead to the final round, if it is older than the newest snapshot."""
        final, snapshots = (
            self._chain.fork_point(head, self._chain.final),
            leading_to(head, self._chain, self._snapshots),
        )
        is_older = snapshots and final.round < self._chain[snapshots[0].commit].round
        return blobs_to(final, snapshots, self._role) if is_older else ()

    def _being_read(self, head: CommitHeader) -> tuple[set[str], set[str]]:
        """What peers that are behind have read, and the snapshots that the others have.

        A peer that is behind will need the later rounds too. One that has caught up does not, and one that has gone
        needs nothing.
        """
        peer_table, behind, caught_up = self._membership.peer_table, set[str](), set[str]()
        for peer, read in self._fetcher.server.lately_read().items():
            status = peer_table.status_of(peer)
            if status and status.head and status.head.round >= head.round - 1:
                caught_up |= read
            elif status or peer not in peer_table.records:
                behind |= read
        snapshots = ({blob.hash for blob in snapshot_blobs(self._role, snapshot)} for snapshot in self._snapshots)
        return behind, {name for names in snapshots if names & caught_up for name in names}

    def _release_commits(self, head: CommitHeader, kept: Kept) -> None:
        """From the latest round that has been pruned backwards, memory holds only each round's figures."""
        oldest = self._chain[kept.snapshots[-1].commit].round if kept.snapshots else 0
        oldest = max(oldest, head.round - MAX_HELD_ROUNDS)  # the final commit's snapshot may be far older
        headers = takewhile(lambda header: header.is_in_memory, self._chain.ancestry(head))
        old = (header for header in headers if header.round <= min(oldest, head.round - COMMITS_IN_MEMORY))
        for header in dropwhile(lambda header: round_blobs(self._role, header)[0].hash in kept.blobs, old):
            header.release(self._folder.load_commit)

    async def _restock(self, head: CommitHeader) -> None:
        own = next(iter(leading_to(head, self._chain, self._snapshots)), None)
        base = self._chain[own.commit] if own else self._chain.root
        usable = (snapshot for snapshot in self.known_snapshots() if snapshot.state or self._role == "rollout")
        newer = next((s for s in leading_to(head, self._chain, usable)[:1] if s.commit != base.id), None)
        if newer is None or not self._is_worth_fetching(newer, base):
            with suppress(RefusedError):
                await self._repair(own, self._chain.between(base, head))
                return
        if newer:
            self._incoming = snapshot_blobs(self._role, newer)
            await self._fetcher.snapshot(newer, self._chain[newer.commit].round, quietly=True)
            self.add(newer)
        self._incoming = ()

    async def _repair(self, snapshot: Snapshot | None, headers: list[CommitHeader]) -> None:
        if snapshot:
            await self._fetcher.snapshot(snapshot, self._chain[snapshot.commit].round, quietly=True)
        for header in headers:
            await self._fetcher.patch(header, LINE_ROUNDS)
            if self._role != "rollout":
                await self._fetcher.sums(header)
        has_data = self._role != "rollout" and self._chain.orders.may_train(self._membership.me)
        for blob in self._run_files if has_data else self._model_files:
            await self._fetcher.file(blob)

    def _is_worth_fetching(self, snapshot: Snapshot, base: CommitHeader) -> bool:
        """A bootstrap cannot make snapshots. Ones smaller than the rounds they replace at most double its traffic."""
        headers = self._chain.between(base, self._chain[snapshot.commit])
        replaced = _size(blob for header in headers for blob in round_blobs(self._role, header))
        return (
            self._times_over_limit >= TIDYINGS_BEFORE_WARNING or _size(snapshot_blobs(self._role, snapshot)) <= replaced
        )

    def _record(self, snapshots: list[Snapshot]) -> None:
        if snapshots != self._snapshots:
            save_snapshots(self._folder, snapshots)
            self._snapshots = snapshots
            self._offer()

    def _offer(self) -> None:
        self._membership.update(snapshots=tuple(self._snapshots[:OFFERED_SNAPSHOTS]))


def _size(blobs: Iterable[BlobRef]) -> int:
    return sum(blob.size for blob in blobs)
