"""Counting the bytes of a process's messages, in all and with each peer."""

from collections.abc import Mapping
from heapq import nlargest
from math import exp

from pulse_swarm.protocol.roster import MAX_PEERS
from pulse_swarm.protocol.vitals import MAX_PEERS_NAMED, Connection, Traffic
from pulse_swarm.recent import Recent

FADE_SECONDS = 10.0


class Meter:
    """A rate is a mean in which older bytes count for ever less."""

    def __init__(self) -> None:
        self._sent = self._received = 0
        self._rates = Recent[str, tuple[float, float, float]](MAX_PEERS)  # sent, received, and as of when

    def count(self, peer: str, now: float, *, sent: int = 0, received: int = 0) -> None:
        self._sent += sent
        self._received += received
        sending, receiving = self._rates_with(peer, now)
        self._rates[peer] = sending + sent / FADE_SECONDS, receiving + received / FADE_SECONDS, now

    def traffic(self, relayed: Mapping[str, bool], now: float) -> Traffic:
        """`relayed` has the peers that are connected."""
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
