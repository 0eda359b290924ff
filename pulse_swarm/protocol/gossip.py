"""Whom a node greets, and when."""

from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from blake3 import blake3
from cachetools import FIFOCache

from pulse_swarm.protocol.messages import Role
from pulse_swarm.protocol.peer_table import MAX_PEERS, PeerTable

TRAINERS_PER_ROLLOUT = 4
# A peer that does not answer is tried again after this share of the time since there was last a sign of it.
RETRY_SHARE = 1 / 8
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 30.0
FORGET_SECONDS = 3600.0


@dataclass
class _Lead:
    role: Role
    last_sign: float
    failed: float | None = None


class GossipSchedule:
    """Rollout nodes dial bootstraps and a few trainers. Everyone else keeps in touch with all trainers."""

    def __init__(
        self, me: str, role: Role, entry_points: Iterable[str], peer_table: PeerTable, heartbeat: float
    ) -> None:
        self._me = me
        self._role = role
        self._entry_points = [peer for peer in entry_points if peer != me]
        self._peer_table = peer_table
        self._heartbeat = heartbeat
        self._leads: dict[str, _Lead] = {}
        self._by_affinity: list[tuple[bytes, str]] = []
        self._told = FIFOCache[str, tuple[int, float]](2 * MAX_PEERS)  # the edition of news that each has, and when

    def add(self, peer: str, role: Role, now: float) -> None:
        """Takes a sign, from any source, that a trainer or bootstrap is there."""
        if peer == self._me or role == "rollout":
            return
        if lead := self._leads.get(peer):
            lead.role, lead.last_sign = role, now
        elif len(self._leads) < MAX_PEERS:
            self._leads[peer] = _Lead(role, now)
            insort(self._by_affinity, (blake3((self._me + peer).encode()).digest(), peer))

    def told(self, peer: str, edition: int, now: float) -> None:
        self._told[peer] = max(edition, self._told.get(peer, (0, now))[0]), now
        if peer in self._leads:
            self._leads[peer].failed = None

    def failed(self, peer: str, edition: int, now: float) -> None:
        if peer in self._entry_points or self._peer_table.status_of(peer):
            self._told[peer] = edition, now - self._heartbeat + MIN_RETRY_SECONDS
        if peer in self._leads:
            self._leads[peer].failed = now

    def lost(self, peer: str) -> None:
        self._told.pop(peer, None)

    def due(self, edition: int, now: float) -> list[str]:
        """A live peer is greeted when there is news, or when neither side has spoken for a heartbeat."""
        if (
            self._peer_table.live["trainer"] or self._peer_table.live["bootstrap"]
        ):  # else it may be this node that is cut off
            self._forget(now)
        return [peer for peer in dict.fromkeys(self._wanted()) if self._is_due(peer, edition, now)]

    def _is_due(self, peer: str, edition: int, now: float) -> bool:
        lead = self._leads.get(peer)
        if lead and lead.failed is not None and not self._peer_table.status_of(peer):
            longest = self._heartbeat if peer in self._entry_points else MAX_RETRY_SECONDS
            return now - lead.failed >= max(MIN_RETRY_SECONDS, min(RETRY_SHARE * (now - lead.last_sign), longest))
        told = self._told.get(peer)
        return told is None or told[0] != edition or now - told[1] >= self._heartbeat

    def _wanted(self) -> Iterator[str]:
        yield from self._entry_points
        trainers = 0
        for _, peer in self._by_affinity:
            lead = self._leads[peer]
            if self._role != "rollout" or lead.role == "bootstrap":
                yield peer
            elif trainers < TRAINERS_PER_ROLLOUT:
                trainers += lead.failed is None or peer in self._peer_table.live["trainer"]
                yield peer
        if self._role == "trainer":
            yield from self._peer_table.live["rollout"]

    def _forget(self, now: float) -> None:
        if old := {peer for peer, lead in self._leads.items() if now - lead.last_sign > FORGET_SECONDS}:
            self._leads = {peer: lead for peer, lead in self._leads.items() if peer not in old}
            self._by_affinity = [entry for entry in self._by_affinity if entry[1] not in old]
