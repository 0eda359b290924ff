"""Who is there: each peer's latest status, and when it was heard."""

from dataclasses import dataclass

from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.wire import Signed

LIVE_SECONDS = 15.0
MAX_PEERS = 4096


@dataclass(frozen=True)
class Sighting:
    status: Signed[Status]
    heard: float

    def is_live(self, now: float) -> bool:
        return not self.status.body.leaving and now - self.heard < LIVE_SECONDS


class Roster:
    def __init__(self) -> None:
        self.sightings: dict[str, Sighting] = {}

    def note(self, status: Signed[Status], heard: float) -> None:
        """After a silence any serial counts, since the peer may have restarted with its clock set back."""
        known = self.sightings.get(status.author)
        if known and status.body.serial < known.status.body.serial and heard - known.heard < LIVE_SECONDS:
            return
        self.sightings[status.author] = Sighting(status, heard)
        if len(self.sightings) > MAX_PEERS:
            del self.sightings[min(self.sightings, key=lambda peer: self.sightings[peer].heard)]

    def live(self, now: float, *roles: Role) -> dict[str, Status]:
        """Of these roles, or of all if none is given."""
        statuses = {peer: seen.status.body for peer, seen in self.sightings.items() if seen.is_live(now)}
        return {peer: status for peer, status in statuses.items() if not roles or status.role in roles}

    def name_of(self, peer: str) -> str:
        return self.sightings[peer].status.body.name if peer in self.sightings else peer
