"""Serving blobs, and fetching them in verified chunks from whichever peers hold them."""

import asyncio
import os
from collections.abc import Callable, Sequence

from blake3 import blake3

from pulse_swarm.errors import UnavailableError
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.protocol.messages import BlobRef
from pulse_swarm.protocol.methods import BLOB_CHUNK, BLOB_INDEX, Bytes, ChunkRequest, Method, Request
from pulse_swarm.store.blobs import CHUNK_BYTES, DIGEST_BYTES, Blobs, reference

CHUNKS_IN_FLIGHT = 4


async def serve_blobs(rpc: Rpc, blobs: Blobs) -> None:
    async def read(load: Callable[[], bytes]) -> Bytes:
        try:
            return Bytes(data=await asyncio.to_thread(load))
        except FileNotFoundError:
            raise UnavailableError("that blob is not here") from None

    await rpc.serve(BLOB_INDEX, lambda _, blob: read(lambda: blobs.index(blob)))
    await rpc.serve(BLOB_CHUNK, lambda _, request: read(lambda: blobs.chunk(request.blob, request.chunk)))


class Download:
    """One attempt at one blob. Chunks are spread over the holders, and a holder that fails is not asked again."""

    def __init__(self, rpc: Rpc, blob: BlobRef, holders: Sequence[str], on_bytes: Callable[[int], None]) -> None:
        self._rpc = rpc
        self._blob = blob
        self._holders = list(holders)
        self._on_bytes = on_bytes
        self._index: bytes | None = None

    async def into(self, blobs: Blobs) -> None:
        """Raises `UnavailableError` once no holder is left."""
        chunks = range(-(-self._blob.size // CHUNK_BYTES))
        if len(chunks) > 1:  # a lone chunk is its own index
            self._index = await self._ask(0, BLOB_INDEX, self._blob, self._is_index)
        remaining = iter(chunks)
        with blobs.receive(self._blob) as staged, staged.open("wb") as file:

            async def work() -> None:
                for chunk in remaining:
                    os.pwrite(file.fileno(), await self._chunk(chunk), chunk * CHUNK_BYTES)

            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(CHUNKS_IN_FLIGHT, len(chunks))):
                        workers.create_task(work())
            except* UnavailableError as failures:
                raise failures.exceptions[0] from None
            await asyncio.to_thread(os.fsync, file.fileno())  # or the final sync would stall the event loop

    async def _chunk(self, number: int) -> bytes:
        def is_right(data: bytes) -> bool:
            digest = blake3(data).digest()
            if self._index is None:
                return self._is_index(digest)
            return digest == self._index[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]

        data = await self._ask(number, BLOB_CHUNK, ChunkRequest(blob=self._blob, chunk=number), is_right)
        self._on_bytes(len(data))
        return data

    def _is_index(self, index: bytes) -> bool:
        return reference(index, self._blob.size) == self._blob

    async def _ask(
        self, turn: int, method: Method[Request, Bytes], request: Request, is_right: Callable[[bytes], bool]
    ) -> bytes:
        while self._holders:
            holder = self._holders[turn % len(self._holders)]
            try:
                reply = await self._rpc.call(holder, method, request)
            except UnavailableError:
                pass
            else:
                if is_right(reply.data):
                    return reply.data
                self._rpc.reject(holder, f"a corrupt piece of blob {self._blob.hash[:12]}")
            self._holders = [peer for peer in self._holders if peer != holder]
        raise UnavailableError(f"no reachable peer holds blob {self._blob.hash[:12]}")
