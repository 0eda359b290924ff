"""The peer table, which has each peer's latest status, and the detection of two processes under one identity."""

from dataclasses import dataclass
from typing import Literal, get_args

from cachetools import FIFOCache

from pulse_swarm.config.settings import SwarmSettings
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.reports import Vitals
from pulse_swarm.protocol.wire import Signed

LIVE_SECONDS = 15.0
MIN_LIVE_SECONDS = 4.0
MAX_PEERS = 4096

Standing = Literal[Role, "guest"]
"""A guest is a bootstrap that this node has no reason to trust. It is served, and not relied on."""


def silence_allowed(rules: SwarmSettings) -> float:
    """Returns the seconds after which a silent peer is gone. One grace period lets a round notice within a deadline."""
    return max(MIN_LIVE_SECONDS, min(LIVE_SECONDS, rules.grace_seconds))


@dataclass(frozen=True)
class PeerRecord:
    """A peer's latest status and vitals, and when they arrived."""

    status: Signed[Status]
    heard: float
    is_guest: bool = False
    vitals: Vitals | None = None
    ready_at: float = 0.0
    """When a trainer expects to have a round's steps, by this node's clock."""

    @property
    def standing(self) -> Standing:
        return "guest" if self.is_guest else self.status.body.role


class PeerTable:
    """The known peers, up to `MAX_PEERS`, and which of them are live."""

    def __init__(self, silence_seconds: float = LIVE_SECONDS) -> None:
        self.records: dict[str, PeerRecord] = {}
        self.live: dict[Standing, dict[str, Status]] = {standing: {} for standing in get_args(Standing)}
        """The peers that have neither left nor been found silent by `sweep`."""
        self._silence = silence_seconds
        self._swept = float("-inf")
        self._awake_since = float("-inf")

    def note(
        self,
        status: Signed[Status],
        heard: float,
        *,
        is_guest: bool = False,
        vitals: Vitals | None = None,
        ready_in: float = 0.0,
    ) -> None:
        """Records a status. After a silence any serial counts: the peer may have restarted with its clock set back."""
        peer, known = status.author, self.records.get(status.author)
        if known and status.body.serial < known.status.body.serial and heard - known.heard < self._silence:
            return
        record = PeerRecord(status, heard, is_guest, vitals, heard + ready_in)
        if known and (status.body.leaving or known.standing != record.standing):
            self.drop(peer)
        self.records[peer] = record
        if not status.body.leaving:
            self.live[record.standing][peer] = status.body
        if len(self.records) > MAX_PEERS:
            evicted = min(self.records, key=self._priority)
            self.drop(evicted)
            del self.records[evicted]

    def sweep(self, now: float) -> list[Signed[Status]]:
        """Drops and returns the peers that have gone silent. Call it several times within the allowed silence.

        A longer gap means that this process was frozen itself, and could not have heard anybody.
        """
        if now - self._swept > self._silence / 2:
            self._awake_since = now
        self._swept = now
        records = [self.records[peer] for peers in self.live.values() for peer in peers]
        silent = [record.status for record in records if now - max(record.heard, self._awake_since) >= self._silence]
        for status in silent:
            self.drop(status.author)
        return silent

    def status_of(self, peer: str) -> Status | None:
        """Returns a peer's status if it is live."""
        return self.live[self.records[peer].standing].get(peer) if peer in self.records else None

    def name_of(self, peer: str) -> str:
        return self.records[peer].status.body.name if peer in self.records else peer

    def drop(self, peer: str) -> None:
        self.live[self.records[peer].standing].pop(peer, None)

    def _priority(self, peer: str) -> tuple[bool, bool, float]:
        """Ranks a peer for eviction. A flood of new identities pushes out only absent peers, and then itself."""
        record, is_live = self.records[peer], bool(self.status_of(peer))
        return (
            is_live,
            is_live and record.standing in ("trainer", "bootstrap"),
            -record.heard if is_live else record.heard,
        )


class DuplicateDetector:
    """Tells a duplicate from a restart: after a restart, the earlier process is never heard again."""

    def __init__(self) -> None:
        self._last_start = FIFOCache[str, int](MAX_PEERS)
        self._originals = FIFOCache[str, Signed[Status]](MAX_PEERS)

    def note(self, status: Signed[Status]) -> None:
        """Remembers a status that is heard after one from a later process of the same peer."""
        peer, started, original = status.author, status.body.started, self._originals.get(status.author)
        if started < self._last_start.get(peer, 0) or (original and original.body.started == started):
            self._originals[peer] = status
        self._last_start[peer] = started

    def original_of(self, status: Signed[Status]) -> Signed[Status] | None:
        """Returns the status that shows the sender of this one to be a duplicate, if there is one."""
        original = self._originals.get(status.author)
        return original if original and proves_duplicate(status.body, original.body) else None


def proves_duplicate(own: Status, other: Status) -> bool:
    """Returns whether another status by the same key is of an earlier process that ran on after this one began.

    So a peer cannot stop a node by replaying a status from before its restart.
    """
    return other.run == own.run and not other.leaving and other.started < own.started < other.serial
