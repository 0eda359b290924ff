"""What a node tells bootstraps of its pace and its links, for the dashboard. Nobody can check it."""

from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.schema import MAX_FIGURE, Count, Frozen, Hash, Many

MAX_PEERS_NAMED = 8

Rate = Annotated[float, Field(ge=0, le=MAX_FIGURE)]


class Connection(Frozen):
    peer: PeerId
    relayed: bool
    received_per_second: Count
    sent_per_second: Count


class Traffic(Frozen):
    """In bytes of messages since the process started. libp2p's own, and what a bootstrap relays, are not counted."""

    sent: Count = 0
    received: Count = 0
    connections: Annotated[Many[Connection], Field(max_length=MAX_PEERS_NAMED)] = ()
    """The busiest."""


class Vitals(Frozen):
    samples: Count = 0
    """Delivered or trained on since the process started."""
    samples_per_second: Rate = 0.0
    traffic: Traffic = Traffic()
    announced: Hash | None = None
    """The commit on which a trainer last announced a contribution."""
    awaiting: Annotated[Many[PeerId], Field(max_length=MAX_PEERS_NAMED)] = ()
    """Whom that round waits for."""
