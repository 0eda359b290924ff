"""All that a node knows of its run at one moment. Whatever is served is a function of this."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from pulse_swarm.monitor.dashboard.chronicle import Chronicle
from pulse_swarm.monitor.dashboard.names import ID_LETTERS, distinct_names
from pulse_swarm.monitor.dashboard.sync import Sync, has_chains_hash, sync_of
from pulse_swarm.monitor.format import counted
from pulse_swarm.protocol.credit import Credits
from pulse_swarm.protocol.messages import Example, Status
from pulse_swarm.protocol.methods import Applicant
from pulse_swarm.protocol.vitals import Vitals

Json = dict[str, Any]

MAX_NAMES = 3

_ADDRESS = re.compile(r"/(ip[46]|dns[46]?)/\S+")


@dataclass(frozen=True)
class Seen:
    status: Status
    online: bool
    vitals: Vitals | None = None
    age_seconds: float | None = None
    """Since the status was heard, if that is known."""
    delay_seconds: float = 0.0
    """For how long news of the peer may have gone unheard: the age of the census, if it is known only from one."""

    @property
    def has_finished(self) -> bool:
        return self.status.activity == "finished"


class Health(NamedTuple):
    """One finding, as the banner shows it."""

    level: Literal["good", "note", "warning", "bad"]
    text: str


class RoundUnderWay(NamedTuple):
    """The trainers of the next round, by peer id."""

    contributed: list[str]
    awaited: list[str]
    """Those that have yet to contribute."""
    exchanging: list[str]
    """Those that have contributed, and whose plan, sums or commit the others wait for."""


@dataclass(frozen=True)
class Scene:
    chronicle: Chronicle
    credits: Credits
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
    is_restored: bool = False
    """Whether the serving node is a bootstrap that has yet to catch up from a backup."""

    @property
    def final_round(self) -> int | None:
        """The latest round of the history shown that is final, if the serving node has heard of any."""
        chain = self.chronicle.chain
        return chain.fork_point(chain.final, self.chronicle.head).round if chain.finality else None

    def for_strangers(self) -> Self:
        """Returns the scene without held-out rows, unless the run is open and so shares its data with anyone."""
        return self if self.chronicle.chain.orders.is_open else replace(self, examples=None)

    def online(self, role: str) -> dict[str, Seen]:
        return {peer: seen for peer, seen in self.peers.items() if seen.online and seen.status.role == role}

    def name_of(self, peer: str) -> str:
        """Returns a name that no other peer in the scene has."""
        return self._names[peer] if peer in self.peers else self.old_names.get(peer, f"…{peer[-ID_LETTERS:]}")

    def names(self, peers: Sequence[str]) -> str:
        more = f" and {counted(len(peers) - MAX_NAMES, 'other')}" if len(peers) > MAX_NAMES else ""
        return ", ".join(map(self.name_of, peers[:MAX_NAMES])) + more

    def agrees(self, status: Status) -> bool | None:
        """Whether a peer's weights hash is the chain's for the round that it is at, if there is one to compare."""
        return has_chains_hash(self.chronicle, status.head) if status.head and status.role != "bootstrap" else None

    @cached_property
    def sync(self) -> dict[str, Sync]:
        """How the weights stand of each trainer and rollout node that is online, or that stayed to the run's end."""
        found: dict[str, Sync] = {}
        for peer, seen in self.peers.items():
            if seen.status.role != "bootstrap" and (seen.online or seen.has_finished):
                found[peer] = sync_of(self.chronicle, seen.status.head, self.head_seconds - seen.delay_seconds)
        trainers = [found[peer] for peer in self.online("trainer")]
        if trainers.count("ahead") > trainers.count("in_sync"):  # the serving node's latest round is an old one
            return {peer: "behind" if sync == "in_sync" else sync for peer, sync in found.items()}
        return found

    @cached_property
    def under_way(self) -> RoundUnderWay:
        """Who has done what for the next round. It waits for no trainer that is catching up, or is past it already."""
        if self.ending or self.chronicle.chain.orders.state != "running":
            return RoundUnderWay([], [], [])
        trainers, head = self.online("trainer"), self.chronicle.head
        done = {p: seen.vitals for p, seen in trainers.items() if seen.vitals and seen.vitals.announced == head.id}
        named = {peer for vitals in done.values() for peer in vitals.awaiting}
        rounds = {peer: seen.status.head.round for peer, seen in trainers.items() if seen.status.head}
        past = {peer for peer, number in rounds.items() if number > head.round}
        busy = {peer for peer in rounds if self.sync[peer] == "in_sync"} - done.keys() - past
        return RoundUnderWay(sorted(done), sorted(busy or named - done.keys() - past), sorted(named & done.keys()))

    @cached_property
    def _names(self) -> dict[str, str]:
        return distinct_names({peer: seen.status.name for peer, seen in self.peers.items()})


def without_addresses(text: str) -> str:
    """A peer may be waiting for one, or have been refused for one."""
    return _ADDRESS.sub("an address", text)
