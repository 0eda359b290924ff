"""Getting each kind of blob from the peers that are likely to hold it, and counting what that costs."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random
from typing import Literal
from weakref import WeakValueDictionary

from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.loco.layout import shard_spans
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transfer import BlobServer, Download, all_or_first_failure
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BlobRef, Manifest, Snapshot, Status
from pulse_swarm.protocol.route import snapshot_blobs
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.swarm.broadcast_tree import BroadcastTree
from pulse_swarm.swarm.membership import Membership

RETRY_SECONDS = 1.0
MAX_HOLDERS = 8
# A patch is passed along the line only while it is this new. Anyone who is further behind is on their own.
LINE_ROUNDS = 16
WAITS_PER_LEVEL = 2

Channel = Literal["updates", "patches"]


class Fetcher:
    """Each method returns at once if its blobs are here, and raises `UnavailableError` if nobody serves them."""

    def __init__(
        self,
        manifest: Manifest,
        blobs: Blobs,
        transport: Transport,
        membership: Membership,
        line: BroadcastTree,
        events: EventLog,
        random: Random,
    ) -> None:
        self.server = BlobServer(blobs, self._check_access)
        self.received: Counter[Channel] = Counter()
        self.dense: Counter[Channel] = Counter()
        """What the same fetches would have taken as FP32 shards and whole BF16 checkpoints."""
        self.total_bytes = 0
        self._manifest = manifest
        public = {blob.hash for blob in manifest.model_files.values()}
        self._restricted = {blob.hash for blob in manifest.trainer_files} - public
        self._blobs = blobs
        self._transport = transport
        self._membership = membership
        self._line = line
        self._events = events
        self._random = random
        self._spans = shard_spans(manifest.parameters, manifest.settings.swarm.shards)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def shard(self, number: int, blob: BlobRef, holders: Sequence[str]) -> None:
        if await self._fetch(blob, holders):
            self._count("updates", blob, 4 * (self._spans[number].stop - self._spans[number].start))

    async def sums(self, header: CommitHeader) -> None:
        assert header.commit is not None
        missing = [(number, blob) for number, blob in enumerate(header.commit.body.sums) if blob not in self._blobs]
        await all_or_first_failure(self.shard(number, blob, self.holders_of(header)) for number, blob in missing)

    async def patch(self, header: CommitHeader, rounds_old: int) -> None:
        assert header.commit is not None
        blob, sources = header.commit.body.outcome.patch, Counter[str]()
        if blob in self._blobs:
            return
        suppliers = await self._line.suppliers(header.commit) if rounds_old < LINE_ROUNDS else []
        for place, supplier in enumerate(suppliers):
            with suppress(UnavailableError):
                # Those nearer the usher give up sooner, and the rest then still get it from them.
                sources += await self._fetch(blob, [supplier], waits=WAITS_PER_LEVEL * (len(suppliers) - place))
        sources += await self._fetch(blob, self.holders_of(header))
        self._count("patches", blob, 2 * self._manifest.parameters)
        self._events.emit("fetched", what="patch", round=header.round, sources=dict(sources))

    async def snapshot(self, snapshot: Snapshot, round_number: int, *, quietly: bool = False) -> None:
        missing = [blob for blob in snapshot_blobs(self._membership.own.role, snapshot) if blob not in self._blobs]
        task, sources = f"downloading a snapshot of round {round_number}", Counter[str]()
        advance = None if quietly else self._events.counter(task, sum(blob.size for blob in missing))
        holders = self._some_peers(lambda status: any(s.commit == snapshot.commit for s in status.snapshots))
        for blob in missing:
            sources += await self._fetch(blob, holders, advance)
        if sources:
            self._events.emit("fetched", what="snapshot", round=round_number, sources=dict(sources))

    async def files(self, what: str, blobs: Sequence[BlobRef]) -> None:
        """Waits for as long as it takes somebody to serve them. What has arrived is never fetched again."""
        sources = Counter[str]()
        advance = self._events.counter(f"downloading {what}", sum(b.size for b in blobs if b not in self._blobs))
        for blob in blobs:
            while blob not in self._blobs:
                try:
                    await self._fetch(blob, self._some_peers(_may_hold_files), advance, sources)
                except UnavailableError:
                    self._events.waiting(f"{what} from {self.named(self._some_peers(_may_hold_files))}")
                    await asyncio.sleep(RETRY_SECONDS)
        if sources:
            self._events.emit("fetched", what=what, round=0, sources=dict(sources))

    async def file(self, blob: BlobRef, holders: Sequence[str] = ()) -> None:
        """Fetches one blob from `holders`, or else from the peers that are likely to have the run's files."""
        if blob not in self._blobs:
            await self._fetch(blob, holders or self._some_peers(_may_hold_files))

    def holders_of(self, header: CommitHeader) -> list[str]:
        """Those who have come at least as far, though perhaps on another branch."""
        return self._some_peers(lambda s: s.role != "rollout" and s.best is not None and s.best.round >= header.round)

    def named(self, holders: Sequence[str]) -> str:
        return self._membership.names(sorted(holders)) or "any peer that has it: none is there"

    def _some_peers(self, may_hold: Callable[[Status], bool]) -> list[str]:
        """In random order. Bootstraps keep the most, and strangers cannot crowd them or the trainers out."""
        live = self._membership.live("bootstrap", "trainer", "rollout")
        found = [(peer, status) for peer, status in live.items() if may_hold(status)]
        self._random.shuffle(found)
        sure = [peer for peer, status in found if status.role == "trainer"][:1]
        return [p for place, (p, s) in enumerate(found) if place < MAX_HOLDERS or s.role == "bootstrap" or p in sure]

    def _check_access(self, peer: str, blob: BlobRef) -> None:
        if blob.hash in self._restricted and (objection := self._transport.access.objection(peer, "trainers")):
            raise PeerError(f"a request for the run's data from {objection}")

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

        async with self._turns.setdefault(blob.hash, asyncio.Lock()):
            if blob not in self._blobs:
                await Download(self._transport, blob, holders, on_chunk, waits).into(self._blobs)
        return counted


def _may_hold_files(status: Status) -> bool:
    return status.role == "bootstrap" or status.head is not None
