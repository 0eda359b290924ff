"""Who is there: each peer's latest status, and when it was heard."""

from dataclasses import dataclass
from typing import Literal, get_args

from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.vitals import Vitals
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.settings import SwarmSettings

LIVE_SECONDS = 15.0
MIN_LIVE_SECONDS = 4.0
MAX_PEERS = 4096

Standing = Literal[Role, "guest"]
"""A guest is a bootstrap that this node has no reason to trust. It is served, and not relied on."""


def silence_allowed(rules: SwarmSettings) -> float:
    """No longer than a round's grace, so that a death is noticed within one deadline."""
    return max(MIN_LIVE_SECONDS, min(LIVE_SECONDS, rules.grace_seconds))


@dataclass(frozen=True)
class Sighting:
    status: Signed[Status]
    heard: float
    is_guest: bool = False
    vitals: Vitals | None = None

    @property
    def standing(self) -> Standing:
        return "guest" if self.is_guest else self.status.body.role


class Roster:
    def __init__(self, silence_seconds: float = LIVE_SECONDS) -> None:
        self.sightings: dict[str, Sighting] = {}
        self.live: dict[Standing, dict[str, Status]] = {standing: {} for standing in get_args(Standing)}
        """Those who have neither said goodbye nor been found silent by `sweep`."""
        self._silence = silence_seconds
        self._swept = float("-inf")
        self._awake_since = float("-inf")

    def note(
        self, status: Signed[Status], heard: float, *, is_guest: bool = False, vitals: Vitals | None = None
    ) -> None:
        """After a silence any serial counts, since the peer may have restarted with its clock set back."""
        peer, known = status.author, self.sightings.get(status.author)
        if known and status.body.serial < known.status.body.serial and heard - known.heard < self._silence:
            return
        seen = Sighting(status, heard, is_guest, vitals)
        if known and (status.body.leaving or known.standing != seen.standing):
            self.drop(peer)
        self.sightings[peer] = seen
        if not status.body.leaving:
            self.live[seen.standing][peer] = status.body
        if len(self.sightings) > MAX_PEERS:
            spare = min(self.sightings, key=self._claim)
            self.drop(spare)
            del self.sightings[spare]

    def sweep(self, now: float) -> list[Signed[Status]]:
        """Returns those who have just been found silent. Call it several times within the silence that is allowed.

        A longer gap means that this process was frozen itself, and could not have heard anybody.
        """
        if now - self._swept > self._silence / 2:
            self._awake_since = now
        self._swept = now
        sightings = [self.sightings[peer] for peers in self.live.values() for peer in peers]
        silent = [seen.status for seen in sightings if now - max(seen.heard, self._awake_since) >= self._silence]
        for status in silent:
            self.drop(status.author)
        return silent

    def status_of(self, peer: str) -> Status | None:
        """If it is live."""
        return self.live[self.sightings[peer].standing].get(peer) if peer in self.sightings else None

    def name_of(self, peer: str) -> str:
        return self.sightings[peer].status.body.name if peer in self.sightings else peer

    def drop(self, peer: str) -> None:
        self.live[self.sightings[peer].standing].pop(peer, None)

    def _claim(self, peer: str) -> tuple[bool, bool, float]:
        """To a place in a full roster. A flood of new identities pushes out only the absent, and then itself."""
        seen, is_live = self.sightings[peer], bool(self.status_of(peer))
        return is_live, is_live and seen.standing in ("trainer", "bootstrap"), -seen.heard if is_live else seen.heard
