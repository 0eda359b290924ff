"""The events that go into a `Round`, and the actions that come out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Attestation, Commit, Contribution, Outcome, RoundMessage
from pulse_swarm.protocol.wire import Signed

Source = tuple[str, BlobRef]
"""A blob, and a peer that is known to hold it."""


@dataclass(frozen=True)
class Peers:
    """The current state of the other trainers. It is given again whenever time passes."""

    live: frozenset[str]
    at_head: frozenset[str]
    paces: Mapping[str, float] = field(default_factory=dict)
    """How long each takes for a whole round's steps, if it has said."""
    starved: frozenset[str] = frozenset()
    """The trainers that are working, but are in none of the latest commits."""
    barred: frozenset[str] = frozenset()
    """The trainers that this one has caught cheating. They are in none of the other sets."""


@dataclass(frozen=True)
class Reduced:
    """A `Reduce` is done, and its result is stored."""

    plan: str
    shard: int
    blob: BlobRef


@dataclass(frozen=True)
class Previewed:
    """A `AllGather` is done, and its sums and patch are stored."""

    plan: str
    sums: tuple[BlobRef, ...]
    outcome: Outcome
    attestations: tuple[Signed[Attestation], ...] = ()


@dataclass(frozen=True)
class Send:
    """Send a message to a peer."""

    peer: str
    message: RoundMessage


@dataclass(frozen=True)
class Prefetch:
    """Start fetching a blob that a `Reduce` or `AllGather` will most likely need, while other trainers compute."""

    shard: int
    source: Source


@dataclass(frozen=True)
class Reduce:
    """The reduce-scatter: fetch these parts of a shard, and add them up in this sequence."""

    plan: str
    shard: int
    parts: tuple[Source, ...]
    steps: tuple[int, ...]
    """The inner steps in each part, which bound its entries."""


@dataclass(frozen=True)
class AllGather:
    """The all-gather: fetch the summed shards, and compute the outer step's result without applying it."""

    plan: str
    sums: tuple[Source, ...]
    contributions: tuple[Signed[Contribution], ...]
    is_proposer: bool
    """The proposer also collects the attestations, and checks the sums against them."""


@dataclass(frozen=True)
class Publish:
    """Store this commit, then adopt it."""

    commit: Signed[Commit]


# A trainer's own contribution comes in as a message too.
Event = Peers | RoundMessage | Reduced | Previewed
Action = Send | Prefetch | Reduce | AllGather | Publish
