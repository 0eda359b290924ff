"""All that a node knows of its run at one moment. Whatever is served is a function of this."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any, Self

from pulse_swarm.dashboard.chronicle import Chronicle
from pulse_swarm.protocol.accounts import Accounts
from pulse_swarm.protocol.messages import Example, Status
from pulse_swarm.protocol.methods import Applicant
from pulse_swarm.protocol.vitals import Vitals

Json = dict[str, Any]

TYPICAL_ROUNDS = 5

_ADDRESS = re.compile(r"/(ip[46]|dns[46]?)/\S+")


@dataclass(frozen=True)
class Seen:
    status: Status
    online: bool
    vitals: Vitals | None = None


@dataclass(frozen=True)
class Scene:
    chronicle: Chronicle
    accounts: Accounts
    me: str
    peers: Mapping[str, Seen]
    applicants: Sequence[Applicant] = ()
    ending: str | None = None
    """Why the run is over, if it is."""
    head_seconds: float = 0.0
    """Since this node got to the latest round, or a first trainer to this node."""
    news: Sequence[Json] = ()
    old_names: Mapping[str, str] = field(default_factory=dict)
    rejected: int = 0
    refusals: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    entry_point: str | None = None
    """The address that volunteers join at."""
    examples: Sequence[Example] | None = ()
    """Of the latest held-out score. None if the reader may not see the run's data."""

    def for_strangers(self) -> Self:
        """Returns the scene without held-out rows, unless the run is open and so shares its data with anyone."""
        return self if self.chronicle.chain.orders.is_open else replace(self, examples=None)

    def online(self, role: str) -> dict[str, Seen]:
        return {peer: seen for peer, seen in self.peers.items() if seen.online and seen.status.role == role}

    def name_of(self, peer: str) -> str:
        return self.peers[peer].status.name if peer in self.peers else self.old_names.get(peer, f"…{peer[-6:]}")

    def agrees(self, status: Status) -> bool | None:
        """Whether a peer's weights hash is the chain's for the round that it is at, if there is one to compare."""
        links, at = self.chronicle.links, status.head
        is_comparable = at is not None and at.round < len(links) and status.role != "bootstrap"
        return at.weights_hash == links[at.round].weights_hash if at and is_comparable else None

    @cached_property
    def round_seconds(self) -> float | None:
        """How long the latest rounds took."""
        timed = [sum(link.figures.phases) for link in self.chronicle.latest(TYPICAL_ROUNDS) if link.figures.phases]
        return median(timed) if timed else None

    @cached_property
    def under_way(self) -> tuple[list[str], list[str]]:
        """The trainers that have contributed to the next round, and those that it waits for."""
        trainers, parent = self.online("trainer"), self.chronicle.head.id
        done = {peer: seen.vitals for peer, seen in trainers.items() if seen.vitals and seen.vitals.announced == parent}
        busy = {peer for peer, seen in trainers.items() if peer not in done and seen.status.head}
        return sorted(done), sorted(busy or {peer for vitals in done.values() for peer in vitals.awaiting})


def without_addresses(text: str) -> str:
    """A peer may be waiting for one, or have been refused for one."""
    return _ADDRESS.sub("an address", text)
