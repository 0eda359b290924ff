"""Limits on what one peer, and all strangers together, may ask of a node. See docs/security.md."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from cachetools import FIFOCache

from pulse_swarm.errors import PeerError, RefusedError

# Of one method with one peer. A caller keeps to half of this at most, and to half of the method's rate.
MAX_STREAMS = 64
BURST_SECONDS = 10.0
MAX_PEER_BYTES = 32 << 20  # held for one peer at a time, unless one message is larger
# Identities are free, so those that the organiser has not admitted also share these.
MAX_STRANGER_STREAMS = 512
MAX_STRANGER_BYTES = 128 << 20
REMEMBERED_CALLERS = 16384

Key = TypeVar("Key")


class Rates:
    """A rate limiter for each key, which allows a burst of `BURST_SECONDS` at the rate."""

    def __init__(self) -> None:
        self._paid_until = FIFOCache[object, float](REMEMBERED_CALLERS)

    def try_acquire(self, key: object, per_second: float, now: float) -> bool:
        paid_until = max(now, self._paid_until.get(key, now))
        is_allowed = paid_until - now < BURST_SECONDS
        self._paid_until[key] = paid_until + is_allowed / per_second
        return is_allowed


class RequestLimits:
    """Counts the requests, streams and buffered bytes of each peer and of all strangers, and enforces their limits."""

    def __init__(self) -> None:
        self._rates = Rates()
        self._streams: Counter[tuple[str, str]] = Counter()
        self._bytes: Counter[str] = Counter()
        self._stranger_streams = 0
        self._stranger_bytes = 0

    @contextmanager
    def stream(
        self, peer: str, method: str, per_second: float, now: float, *, is_stranger: bool
    ) -> Iterator[Callable[[int], None]]:
        """Admits one stream. Yields a function to call with the size of each further buffer that is held for it.

        A peer above its own limits gets `PeerError`. One that only finds the strangers' share used up is not at fault.
        """
        key, held = (peer, method), 0
        if not self._rates.try_acquire(key, per_second, now):
            raise PeerError(f"more than {per_second:g} {method} requests a second")
        if self._streams[key] >= MAX_STREAMS:
            raise PeerError(f"more than {MAX_STREAMS} {method} streams at once")
        if is_stranger and self._stranger_streams >= MAX_STRANGER_STREAMS:
            raise RefusedError("too busy")

        def hold(size: int) -> None:
            nonlocal held
            is_greedy = self._bytes[peer] > held and self._bytes[peer] + size > MAX_PEER_BYTES
            if is_greedy or (is_stranger and self._stranger_bytes + size > MAX_STRANGER_BYTES):
                raise RefusedError("too busy")
            held += size
            self._bytes[peer] += size
            self._stranger_bytes += is_stranger * size

        self._streams[key] += 1
        self._stranger_streams += is_stranger
        try:
            yield hold
        finally:
            self._stranger_streams -= is_stranger
            self._stranger_bytes -= is_stranger * held
            _give_back(self._streams, key, 1)
            _give_back(self._bytes, peer, held)


def _give_back(counts: Counter[Key], key: Key, amount: int) -> None:
    counts[key] -= amount
    if not counts[key]:
        del counts[key]
