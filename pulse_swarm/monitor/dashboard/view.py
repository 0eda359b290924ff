"""What one node knows of its run at one moment, and what follows from it: who is in sync, and the run's progress."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

from pulse_swarm.monitor.dashboard.timeseries import Json, Timeseries
from pulse_swarm.monitor.format import counted
from pulse_swarm.protocol.group_records import GroupRecord
from pulse_swarm.protocol.messages import Example, Position, Status
from pulse_swarm.protocol.methods import Applicant
from pulse_swarm.protocol.reports import Vitals

MAX_NAMES = 3
ID_LETTERS = 6
OVERDUE_ROUNDS = 3
# A commit may take this long to reach a node, or as long as a typical round if that is more.
MIN_SPREAD_SECONDS = 3.0

Sync = Literal["in_sync", "loading", "behind", "ahead", "differs"]
Progress = Literal["training", "waiting", "overdue", "paused", "finished"]


@dataclass(frozen=True)
class PeerView:
    """What the serving node knows of one peer, from its heartbeats or from a bootstrap's peer table."""

    status: Status
    online: bool
    vitals: Vitals | None = None
    age_seconds: float | None = None
    """The time since its last heartbeat, if that is known."""
    delay_seconds: float = 0.0
    """The age of the copy of the bootstrap's peer table, if the peer is known only from that."""

    @property
    def has_finished(self) -> bool:
        return self.status.activity == "finished"


class NextRound(NamedTuple):
    """The trainers of the round that is under way, by peer id."""

    contributed: list[str]
    awaited: list[str]
    exchanging: list[str]
    """The contributors whose plan, sums or commit the all-reduce waits for."""


@dataclass(frozen=True)
class SwarmView:
    """A snapshot of the run, as the serving node `me` sees it. The page, JSON and metrics are functions of it."""

    series: Timeseries
    me: str
    peers: Mapping[str, PeerView]
    applicants: Sequence[Applicant] = ()
    end_reason: str | None = None
    """Why the run is over, if it is."""
    head_seconds: float = 0.0
    """The time since this node reached the latest round, or since the first trainer joined it."""
    events: Sequence[Json] = ()
    past_names: Mapping[str, str] = field(default_factory=dict)
    rejected: int = 0
    refusals: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    entry_point: str | None = None
    """The address that volunteers join at."""
    examples: Sequence[Example] | None = ()
    """The examples of the latest evaluation, or None if the reader may not see the run's data."""
    groups: Sequence[tuple[int, GroupRecord]] | None = ()
    """The latest training groups, numbered, or None if the reader may not see them."""
    is_restored: bool = False
    """Whether the serving node is a bootstrap that has yet to catch up from a backup."""

    @property
    def final_round(self) -> int | None:
        """The latest round of the history shown that is final, if the serving node has heard of any."""
        chain = self.series.chain
        return chain.fork_point(chain.final, self.series.head).round if chain.finality else None

    def redacted(self) -> Self:
        """Returns the view without training groups, and without held-out examples unless the run is open."""
        return replace(self, groups=None, examples=self.examples if self.series.chain.orders.is_open else None)

    def online(self, role: str) -> dict[str, PeerView]:
        return {peer: seen for peer, seen in self.peers.items() if seen.online and seen.status.role == role}

    def name_of(self, peer: str) -> str:
        """Returns a peer's name, with the end of its id if another peer has the same."""
        if peer not in self.peers:
            return self.past_names.get(peer, f"…{peer[-ID_LETTERS:]}")
        name = self.peers[peer].status.name
        return name if self._name_counts[name] == 1 else f"{name} ({peer[-ID_LETTERS:]})"

    def names(self, peers: Sequence[str]) -> str:
        more = f" and {counted(len(peers) - MAX_NAMES, 'other')}" if len(peers) > MAX_NAMES else ""
        return ", ".join(map(self.name_of, peers[:MAX_NAMES])) + more

    def agrees(self, at: Position) -> bool | None:
        """Returns whether a weights hash is the chain's for its round, or None if that round is unknown here."""
        chain, headers = self.series.chain, self.series.headers
        if at.round < len(headers):
            return at.weights_hash == headers[at.round].weights_hash
        return at.weights_hash == chain[at.commit].weights_hash if at.commit in chain else None

    @cached_property
    def sync(self) -> dict[str, Sync]:
        """The sync state of each trainer and rollout node that is online, or that stayed to the run's end."""
        found = {
            peer: self._sync_of(seen)
            for peer, seen in self.peers.items()
            if seen.status.role != "bootstrap" and (seen.online or seen.has_finished)
        }
        trainers = [found[peer] for peer in self.online("trainer")]
        if trainers.count("ahead") > trainers.count("in_sync"):  # the serving node's latest round is an old one
            return {peer: "behind" if sync == "in_sync" else sync for peer, sync in found.items()}
        return found

    @cached_property
    def progress(self) -> Progress:
        """Whether the run makes rounds. It is `waiting` if too few trainers are in sync with the serving node."""
        rules, typical = self.series.settings.swarm, self.series.round_seconds
        if self.end_reason:
            return "finished"
        if self.series.chain.orders.state != "running":  # a stop ends the run only once it has taken effect
            return "paused"
        ready = sum(self.sync[peer] == "in_sync" for peer in self.online("trainer"))
        if ready < (1 if self.series.head.round else rules.min_trainers):
            return "waiting"
        is_late = typical and self.head_seconds > OVERDUE_ROUNDS * typical + rules.grace_seconds
        return "overdue" if is_late else "training"

    @cached_property
    def next_round(self) -> NextRound:
        """The state of the round under way. It waits for no trainer that is catching up, or is past it already."""
        if self.progress in ("finished", "paused"):
            return NextRound([], [], [])
        trainers, head = self.online("trainer"), self.series.head
        done = {p: seen.vitals for p, seen in trainers.items() if seen.vitals and seen.vitals.announced == head.id}
        named = {peer for vitals in done.values() for peer in vitals.awaiting}
        rounds = {peer: seen.status.head.round for peer, seen in trainers.items() if seen.status.head}
        past = {peer for peer, number in rounds.items() if number > head.round}
        busy = {peer for peer in rounds if self.sync[peer] == "in_sync"} - done.keys() - past
        return NextRound(sorted(done), sorted(busy or named - done.keys() - past), sorted(named & done.keys()))

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(seen.status.name for seen in self.peers.values())

    def _sync_of(self, seen: PeerView) -> Sync:
        """Classifies a node's position, allowing for the time that a commit takes to reach every peer."""
        if (at := seen.status.head) is None:
            return "loading"
        if self.agrees(at) is False:
            return "differs"
        head, typical = self.series.head.round, self.series.round_seconds
        allowed = max(MIN_SPREAD_SECONDS, typical or 0.0)
        if at.round >= head:
            return "ahead" if (at.round - head - 1) * (typical or allowed) >= allowed else "in_sync"
        if at.round == 0 and head > 1:  # it has just started, however short the rounds are
            return "behind"
        is_behind = self.series.is_outdated(at.round, self.head_seconds - seen.delay_seconds, allowed)
        return "behind" if is_behind else "in_sync"


def name_sort_key(name: str) -> str:
    """Returns a key that sorts trainer-2 before trainer-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name.casefold())


def without_addresses(text: str) -> str:
    """Removes the multiaddrs from a text. A peer may be waiting for one, or have been refused for one."""
    return re.sub(r"/(ip[46]|dns[46]?)/\S+", "an address", text)
