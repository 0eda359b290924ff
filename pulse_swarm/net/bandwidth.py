"""Measuring the traffic with each peer, and limiting the upload rate."""

import asyncio
from collections.abc import Mapping
from heapq import nlargest
from math import exp

from cachetools import FIFOCache

from pulse_swarm.condition import now
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.reports import MAX_PEERS_NAMED, Connection, Traffic

FADE_SECONDS = 10.0  # the time constant of a measured rate
MIN_BYTES_PER_SECOND = 20_000  # or a chunk would not get through before its request times out
PIECES_PER_SECOND = 50
MAX_BACKLOG_SECONDS = 60.0
# What libp2p and TCP add: a share of every piece, and the opening of a stream.
OVERHEAD, MESSAGE_BYTES = 1.06, 600
SHORT_MESSAGE_BYTES = 16 << 10


class Meter:
    """Counts the bytes sent and received, with an exponential moving average of the rates for each peer."""

    def __init__(self) -> None:
        self._sent = self._received = 0
        self._rates = FIFOCache[str, tuple[float, float, float]](MAX_PEERS)  # sent, received, and as of when

    def count(self, peer: str, now: float, *, sent: int = 0, received: int = 0) -> None:
        self._sent += sent
        self._received += received
        sending, receiving = self._rates_with(peer, now)
        self._rates[peer] = sending + sent / FADE_SECONDS, receiving + received / FADE_SECONDS, now

    def traffic(self, relayed: Mapping[str, bool], now: float) -> Traffic:
        """Returns the totals and the busiest connections. `relayed` has the peers that are connected."""
        rates = {peer: self._rates_with(peer, now) for peer in relayed if peer in self._rates}
        connections = (
            Connection(peer=peer, relayed=relayed[peer], sent_per_second=round(out), received_per_second=round(into))
            for peer, (out, into) in nlargest(MAX_PEERS_NAMED, rates.items(), key=lambda entry: sum(entry[1]))
        )
        return Traffic(sent=self._sent, received=self._received, connections=tuple(connections))

    def _rates_with(self, peer: str, now: float) -> tuple[float, float]:
        sending, receiving, since = self._rates.get(peer, (0.0, 0.0, now))
        left = exp((since - now) / FADE_SECONDS)
        return sending * left, receiving * left


class Uplink:
    """Limits the upload rate. Streams take turns, and short messages such as heartbeats have their own queue."""

    def __init__(self, bytes_per_second: int) -> None:
        self._rate = bytes_per_second
        self._queues = {is_short: asyncio.Lock() for is_short in (True, False)}
        self._free_at = 0.0
        self._backlog = 0

    def is_overloaded_by(self, size: int) -> bool:
        """Returns whether one more message would make every transfer time out, and waste what it had sent."""
        return size > SHORT_MESSAGE_BYTES and 0 < self._backlog > MAX_BACKLOG_SECONDS * self._rate - size

    async def send(self, writer: asyncio.StreamWriter, data: bytes) -> None:
        size, queue = self._rate // PIECES_PER_SECOND, self._queues[len(data) <= SHORT_MESSAGE_BYTES]
        self._backlog += len(data)
        try:
            for start in range(0, len(data), size):
                piece = data[start : start + size]
                async with queue:
                    # Making up for a late wake-up keeps the rate, and lets at most one more piece through at once.
                    begins = max(self._free_at, now() - 1 / PIECES_PER_SECOND)
                    self._free_at = begins + (OVERHEAD * len(piece) + MESSAGE_BYTES * (start == 0)) / self._rate
                    await asyncio.sleep(begins - now())
                writer.write(piece)
                await writer.drain()
        finally:
            self._backlog -= len(data)
