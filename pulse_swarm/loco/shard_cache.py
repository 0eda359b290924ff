"""The entries of a round's shards, kept so that a trainer decodes none twice, and none that it has encoded."""

import threading
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from cachetools import FIFOCache

from pulse_kernels import Sparse


class _Cached(NamedTuple):
    entries: Sparse
    checksum: tuple[int, ...]


class ShardCache:
    """Maps a shard's number and bytes to its entries, on any thread. The oldest go when it is full."""

    def __init__(self, most_bytes: int) -> None:
        self._cached = FIFOCache[tuple[int, bytes], _Cached](most_bytes, lambda cached: _bytes_in(cached.entries))
        self._lock = threading.Lock()

    def get(self, shard: int, data: bytes) -> Sparse | None:
        """Returns the entries, unless a bit of them has flipped: a lone trainer's commit would have false hashes."""
        key = shard, blake3(data).digest()
        with self._lock:
            cached = self._cached.get(key)
        return cached.entries if cached and cached.checksum == _checksum(cached.entries) else None

    def put(self, shard: int, data: bytes, entries: Sparse) -> None:
        if _bytes_in(entries) <= self._cached.maxsize:
            key, cached = (shard, blake3(data).digest()), _Cached(entries, _checksum(entries))
            with self._lock:
                self._cached[key] = cached

    def clear(self) -> None:
        """Drops everything. The same bytes stand for other entries once `theta` has changed."""
        with self._lock:
            self._cached.clear()


def _bytes_in(entries: Sparse) -> int:
    return entries.indices.nbytes + entries.values.nbytes + 1024


def _checksum(entries: Sparse) -> tuple[int, ...]:
    return tuple(int(np.bitwise_xor.reduce(part.numpy().view(f"u{part.itemsize}"))) for part in entries)
