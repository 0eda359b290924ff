"""Serving blobs, and fetching them in verified chunks from whichever peers hold them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import CutOffError, RefusedError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.methods import BLOB_CHUNK, BLOB_INDEX, Bytes, ChunkRequest, IndexRequest
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.store.blobs import CHUNK_BYTES, Arrival, Blobs, chunks_in, is_chunk, is_index, reference_to

CHUNKS_IN_FLIGHT = 4
WAIT_SECONDS = 4.0
# What a peer last read is kept for this long, which must cover the time that it takes to load a snapshot.
LEASE_SECONDS = 120.0
LEASES_PER_PEER = 32
MIN_PIECE_BYTES = 4 << 10
MAX_CUTS_IN_A_ROW = 16


class BlobServer:
    """Serves the indexes and chunks of blobs, even while they arrive, and keeps a lease for each that a peer reads."""

    def __init__(self, blobs: Blobs, check_access: Callable[[str, BlobRef], None] = lambda peer, blob: None) -> None:
        self.arrived = Condition()
        self._blobs = blobs
        self._check_access = check_access
        self._reads: dict[str, dict[str, float]] = {}  # peer -> hash -> when

    async def serve(self, transport: Transport) -> None:
        await transport.serve(BLOB_INDEX, self._on_index)
        await transport.serve(BLOB_CHUNK, self._on_chunk)

    def prune_leases(self) -> dict[str, set[str]]:
        """Drops the peers whose leases have expired, and returns the hashes that each of the others has lately read."""
        since = now() - LEASE_SECONDS
        self._reads = {peer: reads for peer, reads in self._reads.items() if max(reads.values()) > since}
        return {peer: {name for name, when in reads.items() if when > since} for peer, reads in self._reads.items()}

    async def _on_index(self, peer: str, request: IndexRequest) -> Bytes:
        await self._expect(peer, request, None, wait=request.wait)
        return Bytes(data=await asyncio.to_thread(self._blobs.index, request))

    async def _on_chunk(self, peer: str, request: ChunkRequest) -> Bytes:
        await self._expect(peer, request.blob, request.chunk, wait=request.wait)
        data = await asyncio.to_thread(self._blobs.chunk, request.blob, request.chunk)
        return Bytes(data=data[request.start :][: request.length])

    async def _expect(self, peer: str, blob: BlobRef, chunk: int | None, *, wait: bool) -> None:
        self._check_access(peer, blob)
        if not await self.arrived.until(lambda: self._blobs.has_chunk(blob, chunk), WAIT_SECONDS if wait else 0):
            raise RefusedError("that blob is not here")
        if not wait and (peer in self._reads or len(self._reads) < MAX_PEERS):  # one that waits is not behind
            reads = self._reads.setdefault(peer, {})
            reads[blob.hash] = now()
            if len(reads) > LEASES_PER_PEER:
                del reads[min(reads, key=reads.__getitem__)]


@dataclass(eq=False)
class Download:
    """One attempt at one blob. Chunks are spread over the holders, and a holder that fails is not asked again.

    With `waits`, a holder may still be fetching the blob itself, and gets that many tries at each chunk.
    """

    transport: Transport
    blob: BlobRef
    holders: Sequence[str]
    on_chunk: Callable[[str, int], None]
    waits: int = 0

    def __post_init__(self) -> None:
        self._cuts: Counter[str] = Counter()
        self._piece_bytes: dict[str, int] = {}
        self._all_refused = bool(self.holders)

    async def into(self, blobs: Blobs) -> None:
        """Stores the blob. Raises `UnavailableError` once no holder is left, or `RefusedError` if all refused."""
        if chunks_in(self.blob) <= 1:  # a lone chunk is its own index
            await self._chunk(0, lambda data: reference_to(data) == self.blob, blobs.put)
            return
        request = IndexRequest(hash=self.blob.hash, size=self.blob.size, wait=bool(self.waits))

        async def fetch_index(holder: str) -> bytes:
            return (await self.transport.call(holder, BLOB_INDEX, request)).data

        _, index = await self._ask(0, fetch_index, partial(is_index, self.blob))
        arrival = await asyncio.to_thread(Arrival, blobs.path(self.blob), self.blob, index)
        blobs.arriving[self.blob.hash] = arrival
        try:
            blobs.require_room(0)  # it counts at its full size from now on
            await self._fill(arrival)
            await asyncio.to_thread(arrival.finish)
        finally:
            del blobs.arriving[self.blob.hash]

    async def _fill(self, arrival: Arrival) -> None:
        remaining = iter(sorted(arrival.missing))

        async def work() -> None:
            for number in remaining:
                await self._chunk(number, partial(is_chunk, arrival.index, number), partial(arrival.write, number))

        await all_or_first_failure(work() for _ in range(CHUNKS_IN_FLIGHT))

    async def _chunk(self, number: int, is_right: Callable[[bytes], bool], keep: Callable[[bytes], object]) -> None:
        size = min(CHUNK_BYTES, self.blob.size - number * CHUNK_BYTES)
        pieces: dict[str, bytes] = {}  # by holder, so that a wrong chunk is one peer's fault

        async def fetch(holder: str) -> bytes:
            while len(so_far := pieces.get(holder, b"")) < size:
                length = self._piece_bytes.get(holder)
                request = ChunkRequest(
                    blob=self.blob, chunk=number, wait=bool(self.waits), start=len(so_far), length=length
                )
                piece = (await self.transport.call(holder, BLOB_CHUNK, request)).data
                if len(piece) != min(length or size, size - len(so_far)):
                    break  # which leaves the chunk short, so the holder is reported
                pieces[holder], self._cuts[holder] = so_far + piece, 0
            return so_far

        holder, data = await self._ask(number, fetch, lambda data: len(data) == size and is_right(data))
        writing = asyncio.create_task(asyncio.to_thread(keep, data))
        try:
            await asyncio.shield(writing)
        finally:  # a thread cannot be stopped, so a download that is stopped waits for it and counts the chunk
            await writing
            self.on_chunk(holder, len(data))

    async def _ask(
        self, turn: int, fetch: Callable[[str], Awaitable[bytes]], is_right: Callable[[bytes], bool]
    ) -> tuple[str, bytes]:
        refusals = 0
        while self.holders:
            holder = self.holders[turn % len(self.holders)]
            try:
                data = await fetch(holder)
            except RefusedError:
                if (refusals := refusals + 1) < self.waits:
                    continue
            except UnavailableError as error:
                self._all_refused = False
                if isinstance(error, CutOffError) and self._try_smaller_pieces(holder):
                    turn += 1
                    continue
            else:
                if is_right(data):
                    return holder, data
                self.transport.reject(holder, f"a corrupt piece of blob {self.blob.hash[:12]}")
            self.holders = [peer for peer in self.holders if peer != holder]
        kind = RefusedError if self._all_refused else UnavailableError
        raise kind(f"no reachable peer holds blob {self.blob.hash[:12]}")

    def _try_smaller_pieces(self, holder: str) -> bool:
        """Halves a holder's piece size, and returns whether to try again. A relay may cut before a chunk is through."""
        self._cuts[holder] += 1
        self._piece_bytes[holder] = max(MIN_PIECE_BYTES, self._piece_bytes.get(holder, CHUNK_BYTES) // 2)
        return self._cuts[holder] <= MAX_CUTS_IN_A_ROW


async def all_or_first_failure(fetches: Iterable[Coroutine[Any, Any, object]]) -> None:
    """Runs fetches concurrently. If one fails, the rest are cancelled and its error is raised."""
    tasks = [asyncio.create_task(fetch) for fetch in fetches]
    try:
        for fetch in asyncio.as_completed(tasks):  # `gather` would lose a cancellation that coincides with a failure
            await fetch
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.gather(*running, return_exceptions=True)
