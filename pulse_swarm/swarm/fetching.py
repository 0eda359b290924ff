"""Getting blobs and commits from peers, and counting what that costs."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal
from weakref import WeakValueDictionary

from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.events import EventLog
from pulse_swarm.loco.layout import shard_spans
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.net.transfer import Download
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import BlobRef, Commit, Manifest
from pulse_swarm.protocol.methods import COMMITS, MAX_COMMITS_PER_REPLY, CommitsRequest
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.blobs import Blobs

RETRY_SECONDS = 1.0

Channel = Literal["updates", "patches"]


class Fetcher:
    def __init__(
        self, rpc: Rpc, blobs: Blobs, manifest: Manifest, events: EventLog, holders: Callable[[], list[str]]
    ) -> None:
        self.received: Counter[Channel] = Counter()
        self.dense: Counter[Channel] = Counter()
        """What the same fetches would have taken as FP32 shards and whole BF16 checkpoints."""
        self._rpc = rpc
        self._blobs = blobs
        self._manifest = manifest
        self._events = events
        self._holders = holders
        self._spans = shard_spans(manifest.parameters, manifest.settings.swarm.shards)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def shard(self, number: int, blob: BlobRef, holder: str | None = None) -> None:
        span = self._spans[number]
        await self._counted("updates", blob, 4 * (span.stop - span.start), holder)

    async def sums(self, commit: Commit) -> None:
        for number, blob in enumerate(commit.sums):
            await self.shard(number, blob)

    async def patch(self, commit: Commit) -> None:
        await self._counted("patches", commit.outcome.patch, 2 * self._manifest.parameters, None)

    async def files(self, what: str, blobs: Sequence[BlobRef]) -> None:
        """Waits for as long as it takes somebody to serve them."""
        missing = [blob for blob in blobs if blob not in self._blobs]
        advance = self._events.counter(f"downloading {what}", sum(blob.size for blob in missing))
        while missing:
            try:
                await self._fetch(missing[0], None, advance)
                del missing[0]
            except UnavailableError:
                self._events.waiting(f"a peer that holds {what}")
                await asyncio.sleep(RETRY_SECONDS)

    async def _counted(self, channel: Channel, blob: BlobRef, dense_bytes: int, holder: str | None) -> None:
        if await self._fetch(blob, holder, lambda count: self.received.update({channel: count})):
            self.dense[channel] += dense_bytes

    async def _fetch(self, blob: BlobRef, holder: str | None, on_bytes: Callable[[int], None]) -> bool:
        """Returns whether anything had to be downloaded. With no known `holder`, any peer may be one."""
        async with self._turns.setdefault(blob.hash, asyncio.Lock()):
            if blob in self._blobs:
                return False
            holders = [holder] if holder else self._holders()
            await Download(self._rpc, blob, random.sample(holders, len(holders)), on_bytes).into(self._blobs)
            return True


async def fetch_history(rpc: Rpc, peer: str, chain: Chain, newest: str, expected: int) -> None:
    """Adds the commits that lead to `newest` to the chain. `expected` is a guess at how many are missing."""
    missing: list[Signed[Commit]] = []
    wanted = newest
    while wanted not in chain:
        count = min(max(1, expected - len(missing), len(missing)), MAX_COMMITS_PER_REPLY)
        for commit in (await rpc.call(peer, COMMITS, CommitsRequest(newest=wanted, count=count))).commits:
            if wanted in chain:
                break
            if commit.id != wanted or (missing and commit.body.round != missing[-1].body.round - 1):
                raise PeerError("commits that do not form a chain")
            missing.append(commit)
            wanted = commit.body.parent
    for commit in reversed(missing):
        chain.add(commit)
