"""A node's throughput and connections, which it reports to bootstraps for the dashboard. Nobody can check them."""

from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.schema import MAX_FIGURE, Count, Frozen, Hash, Many

MAX_PEERS_NAMED = 8

Rate = Annotated[float, Field(ge=0, le=MAX_FIGURE)]


class Connection(Frozen):
    """A connection to one peer, and its rates in bytes a second."""

    peer: PeerId
    relayed: bool
    received_per_second: Count
    sent_per_second: Count


class Traffic(Frozen):
    """The bytes of messages since the process started, without libp2p's own and what a bootstrap relays."""

    sent: Count = 0
    received: Count = 0
    connections: Annotated[Many[Connection], Field(max_length=MAX_PEERS_NAMED)] = ()
    """The busiest connections."""


class Vitals(Frozen):
    """A node's samples, delivered or trained on since it started, its traffic, and the peers that its round awaits."""

    samples: Count = 0
    samples_per_second: Rate = 0.0
    traffic: Traffic = Traffic()
    announced: Hash | None = None
    """The commit on which a trainer last announced a contribution."""
    awaiting: Annotated[Many[PeerId], Field(max_length=MAX_PEERS_NAMED)] = ()
