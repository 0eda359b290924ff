"""Who is there: each peer's latest status, and when it was heard."""

from dataclasses import dataclass
from typing import Literal, get_args

from cachetools import FIFOCache

from pulse_swarm.config.settings import SwarmSettings
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.vitals import Vitals
from pulse_swarm.protocol.wire import Signed

LIVE_SECONDS = 15.0
MIN_LIVE_SECONDS = 4.0
MAX_PEERS = 4096

Standing = Literal[Role, "guest"]
"""A guest is a bootstrap that this node has no reason to trust. It is served, and not relied on."""


def silence_allowed(rules: SwarmSettings) -> float:
    """No longer than a round's grace, so that a death is noticed within one deadline."""
    return max(MIN_LIVE_SECONDS, min(LIVE_SECONDS, rules.grace_seconds))


@dataclass(frozen=True)
class PeerRecord:
    status: Signed[Status]
    heard: float
    is_guest: bool = False
    vitals: Vitals | None = None

    @property
    def standing(self) -> Standing:
        return "guest" if self.is_guest else self.status.body.role


class PeerTable:
    def __init__(self, silence_seconds: float = LIVE_SECONDS) -> None:
        self.records: dict[str, PeerRecord] = {}
        self.live: dict[Standing, dict[str, Status]] = {standing: {} for standing in get_args(Standing)}
        """Those who have neither said goodbye nor been found silent by `sweep`."""
        self._silence = silence_seconds
        self._swept = float("-inf")
        self._awake_since = float("-inf")

    def note(
        self, status: Signed[Status], heard: float, *, is_guest: bool = False, vitals: Vitals | None = None
    ) -> None:
        """After a silence any serial counts, since the peer may have restarted with its clock set back."""
        peer, known = status.author, self.records.get(status.author)
        if known and status.body.serial < known.status.body.serial and heard - known.heard < self._silence:
            return
        seen = PeerRecord(status, heard, is_guest, vitals)
        if known and (status.body.leaving or known.standing != seen.standing):
            self.drop(peer)
        self.records[peer] = seen
        if not status.body.leaving:
            self.live[seen.standing][peer] = status.body
        if len(self.records) > MAX_PEERS:
            spare = min(self.records, key=self._claim)
            self.drop(spare)
            del self.records[spare]

    def sweep(self, now: float) -> list[Signed[Status]]:
        """Returns those who have just been found silent. Call it several times within the silence that is allowed.

        A longer gap means that this process was frozen itself, and could not have heard anybody.
        """
        if now - self._swept > self._silence / 2:
            self._awake_since = now
        self._swept = now
        records = [self.records[peer] for peers in self.live.values() for peer in peers]
        silent = [seen.status for seen in records if now - max(seen.heard, self._awake_since) >= self._silence]
        for status in silent:
            self.drop(status.author)
        return silent

    def status_of(self, peer: str) -> Status | None:
        """If it is live."""
        return self.live[self.records[peer].standing].get(peer) if peer in self.records else None

    def name_of(self, peer: str) -> str:
        return self.records[peer].status.body.name if peer in self.records else peer

    def drop(self, peer: str) -> None:
        self.live[self.records[peer].standing].pop(peer, None)

    def _claim(self, peer: str) -> tuple[bool, bool, float]:
        """To a place in a full roster. A flood of new identities pushes out only the absent, and then itself."""
        seen, is_live = self.records[peer], bool(self.status_of(peer))
        return is_live, is_live and seen.standing in ("trainer", "bootstrap"), -seen.heard if is_live else seen.heard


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
    """Whether another status by the same key is of a process that started first, and ran on after this one began.

    So a peer cannot stop a node by replaying a status from before its restart.
    """
    return other.run == own.run and not other.leaving and other.started < own.started < other.serial
