"""Fetching each kind of blob from the peers that are likely to hold it, and counting the bytes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Literal
from weakref import WeakValueDictionary

from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.loco.layout import shard_spans
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transfer import BlobServer, Download, all_or_first_failure
from pulse_swarm.net.transport import AccessPolicy, Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Snapshot, Status
from pulse_swarm.protocol.route import snapshot_blobs
from pulse_swarm.retry import RETRY_SECONDS
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.swarm.broadcast_tree import BroadcastTree
from pulse_swarm.swarm.membership import Membership

MAX_HOLDERS = 8
# A patch is sent down the broadcast tree only while it is this new. A node further behind asks its holders directly.
TREE_ROUNDS = 16
WAITS_PER_LEVEL = 2

Channel = Literal["updates", "patches"]


@dataclass(eq=False)
class Fetcher:
    """Fetches and serves blobs. A fetch skips what is stored, and raises `UnavailableError` if no peer serves it."""

    chain: Chain
    blobs: Blobs
    transport: Transport
    access: AccessPolicy
    membership: Membership
    tree: BroadcastTree
    events: EventLog
    random: Random

    def __post_init__(self) -> None:
        self.server = BlobServer(self.blobs, self._check_access)
        self.received: Counter[Channel] = Counter()
        self.dense: Counter[Channel] = Counter()
        """What the same fetches would have taken as FP32 shards and whole BF16 checkpoints."""
        self.total_bytes = 0
        self.manifest = self.chain.run.body
        self._public = {blob.hash for blob in self.manifest.model_files.values()}
        self._spans = shard_spans(self.manifest.parameters, self.manifest.settings.swarm.shards)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def shard(self, number: int, blob: BlobRef, holders: Sequence[str]) -> None:
        if await self._fetch(blob, holders):
            self._count("updates", blob, 4 * (self._spans[number].stop - self._spans[number].start))

    async def sums(self, header: CommitHeader) -> None:
        assert header.commit is not None
        missing = [(number, blob) for number, blob in enumerate(header.commit.body.sums) if blob not in self.blobs]
        await all_or_first_failure(self.shard(number, blob, self.holders_of(header)) for number, blob in missing)

    async def patch(self, header: CommitHeader, rounds_old: int) -> None:
        assert header.commit is not None
        blob, sources = header.commit.body.outcome.patch, Counter[str]()
        if blob in self.blobs:
            return
        parents = await self.tree.join(header.commit) if rounds_old < TREE_ROUNDS else []
        for index, parent in enumerate(parents):
            with suppress(UnavailableError):
                # Nodes nearer the root give up sooner, so that their children can still get it from them.
                sources += await self._fetch(blob, [parent], waits=WAITS_PER_LEVEL * (len(parents) - index))
        sources += await self._fetch(blob, self.holders_of(header))
        self._count("patches", blob, 2 * self.manifest.parameters)
        self.events.emit("fetched", what="patch", round=header.round, sources=dict(sources))

    async def snapshot(self, snapshot: Snapshot, round_number: int, *, quietly: bool = False) -> None:
        missing = [blob for blob in snapshot_blobs(self.membership.own.role, snapshot) if blob not in self.blobs]
        task, sources = f"downloading a snapshot of round {round_number}", Counter[str]()
        advance = None if quietly else self.events.counter(task, sum(blob.size for blob in missing))
        holders = self._pick_peers(lambda status: any(s.commit == snapshot.commit for s in status.snapshots))
        for blob in missing:
            sources += await self._fetch(blob, holders, advance)
        if sources:
            self.events.emit("fetched", what="snapshot", round=round_number, sources=dict(sources))

    async def files(self, what: str, blobs: Sequence[BlobRef], unless: Callable[[], bool] = lambda: False) -> None:
        """Fetches some of the run's files, and retries until a peer serves them, `unless` they are no longer needed."""
        sources = Counter[str]()
        advance = self.events.counter(f"downloading {what}", sum(b.size for b in blobs if b not in self.blobs))
        for blob in blobs:
            while blob not in self.blobs and not unless():
                try:
                    await self._fetch(blob, self._pick_peers(_may_hold_files), advance, sources)
                except UnavailableError:
                    self.events.waiting(f"{what} from {self.named(self._pick_peers(_may_hold_files))}")
                    await asyncio.sleep(RETRY_SECONDS)
        if sources:
            self.events.emit("fetched", what=what, round=0, sources=dict(sources))

    async def file(self, blob: BlobRef, holders: Sequence[str] = ()) -> None:
        """Fetches one blob from `holders`, or else from the peers that are likely to have the run's files."""
        if blob not in self.blobs:
            await self._fetch(blob, holders or self._pick_peers(_may_hold_files))

    def holders_of(self, header: CommitHeader) -> list[str]:
        """Returns peers that have reached the commit's round, though perhaps on another branch."""
        return self._pick_peers(lambda s: s.role != "rollout" and s.best is not None and s.best.round >= header.round)

    def named(self, holders: Sequence[str]) -> str:
        return self.membership.names(sorted(holders)) or "any peer that has it: none is there"

    def _pick_peers(self, may_hold: Callable[[Status], bool]) -> list[str]:
        """Returns likely holders, shuffled. Strangers cannot crowd out the bootstraps, or all of the trainers."""
        live = self.membership.live("bootstrap", "trainer", "rollout")
        found = [(peer, status) for peer, status in live.items() if may_hold(status)]
        self.random.shuffle(found)
        trainer = next((peer for peer, status in found if status.role == "trainer"), None)
        return [p for index, (p, s) in enumerate(found) if index < MAX_HOLDERS or s.role == "bootstrap" or p == trainer]

    def _check_access(self, peer: str, blob: BlobRef) -> None:
        files = (file for manifest in self.chain.orders.manifests.values() for file in manifest.trainer_files)
        is_restricted = blob.hash not in self._public and any(file.hash == blob.hash for file in files)
        if is_restricted and (reason := self.access.deny_reason(peer, "trainers")):
            raise PeerError(f"a request for the run's data from {reason}")

    def _count(self, channel: Channel, blob: BlobRef, dense_bytes: int) -> None:
        self.received[channel] += blob.size
        self.dense[channel] += dense_bytes

    async def _fetch(
        self,
        blob: BlobRef,
        holders: Sequence[str],
        advance: Callable[[int], None] | None = None,
        sources: Counter[str] | None = None,
        waits: int = 0,
    ) -> Counter[str]:
        """Returns `sources`, with the bytes that came from each peer added."""
        counted = Counter[str]() if sources is None else sources

        def on_chunk(holder: str, size: int) -> None:
            counted[holder] += size
            self.total_bytes += size
            self.server.arrived.notify()
            if advance:
                advance(size)

        async with self._locks.setdefault(blob.hash, asyncio.Lock()):
            if blob not in self.blobs:
                await Download(self.transport, blob, holders, on_chunk, waits).into(self.blobs)
        return counted


def _may_hold_files(status: Status) -> bool:
    return status.role == "bootstrap" or status.head is not None
