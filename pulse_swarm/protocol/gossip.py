"""The gossip schedule: which peers a node sends heartbeats to, and when."""

from bisect import insort
from collections.abc import Iterator, Sequence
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
class _Contact:
    role: Role
    last_seen: float
    failed: float | None = None


@dataclass(eq=False)
class GossipSchedule:
    """Picks the peers that are due a heartbeat. Rollout nodes contact only the bootstraps and a few trainers."""

    me: str
    role: Role
    entry_points: Sequence[str]
    peer_table: PeerTable
    heartbeat_seconds: float

    def __post_init__(self) -> None:
        self._entry_points = [peer for peer in self.entry_points if peer != self.me]
        self._contacts: dict[str, _Contact] = {}
        self._by_affinity: list[tuple[bytes, str]] = []
        self._told = FIFOCache[str, tuple[int, float]](2 * MAX_PEERS)  # each peer's revision of our status, and when

    def add(self, peer: str, role: Role, now: float) -> None:
        """Records a sign, from any source, that a trainer or bootstrap exists."""
        if peer == self.me or role == "rollout":
            return
        if contact := self._contacts.get(peer):
            contact.role, contact.last_seen = role, now
        elif len(self._contacts) < MAX_PEERS:
            self._contacts[peer] = _Contact(role, now)
            insort(self._by_affinity, (blake3((self.me + peer).encode()).digest(), peer))

    def told(self, peer: str, revision: int, now: float) -> None:
        self._told[peer] = max(revision, self._told.get(peer, (0, now))[0]), now
        if peer in self._contacts:
            self._contacts[peer].failed = None

    def failed(self, peer: str, revision: int, now: float) -> None:
        if peer in self._entry_points or self.peer_table.status_of(peer):
            self._told[peer] = revision, now - self.heartbeat_seconds + MIN_RETRY_SECONDS
        if peer in self._contacts:
            self._contacts[peer].failed = now

    def lost(self, peer: str) -> None:
        self._told.pop(peer, None)

    def forget_old(self, now: float) -> None:
        """Drops the contacts that have long been silent, unless it may be this node that is cut off."""
        old = {peer for peer, contact in self._contacts.items() if now - contact.last_seen > FORGET_SECONDS}
        if old and (self.peer_table.live["trainer"] or self.peer_table.live["bootstrap"]):
            self._contacts = {peer: contact for peer, contact in self._contacts.items() if peer not in old}
            self._by_affinity = [entry for entry in self._by_affinity if entry[1] not in old]

    def due(self, revision: int, now: float) -> list[str]:
        """Returns the peers that lack this revision of the status, or have been silent for a heartbeat interval."""
        return [peer for peer in dict.fromkeys(self._wanted()) if self._is_due(peer, revision, now)]

    def _is_due(self, peer: str, revision: int, now: float) -> bool:
        contact = self._contacts.get(peer)
        if contact and contact.failed is not None and not self.peer_table.status_of(peer):
            longest = self.heartbeat_seconds if peer in self._entry_points else MAX_RETRY_SECONDS
            pause = min(RETRY_SHARE * (now - contact.last_seen), longest)
            return now - contact.failed >= max(MIN_RETRY_SECONDS, pause)
        told = self._told.get(peer)
        return told is None or told[0] != revision or now - told[1] >= self.heartbeat_seconds

    def _wanted(self) -> Iterator[str]:
        yield from self._entry_points
        trainers = 0
        for _, peer in self._by_affinity:
            contact = self._contacts[peer]
            if self.role != "rollout" or contact.role == "bootstrap":
                yield peer
            elif trainers < TRAINERS_PER_ROLLOUT:
                trainers += contact.failed is None or peer in self.peer_table.live["trainer"]
                yield peer
        if self.role == "trainer":
            yield from self.peer_table.live["rollout"]
