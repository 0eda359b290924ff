"""Whether a node's weights keep up with the chain, allowing for the moment that a commit takes to reach everybody."""

from typing import Literal

from pulse_swarm.monitor.dashboard.chronicle import Chronicle
from pulse_swarm.protocol.messages import Position

# A commit may take this long to reach a node, or as long as a typical round if that is more.
MIN_SPREAD_SECONDS = 3.0

Sync = Literal["in_sync", "loading", "behind", "ahead", "differs"]


def has_chains_hash(chronicle: Chronicle, at: Position) -> bool | None:
    """Whether a weights hash is the chain's for its round. None if the serving node has not heard of that round."""
    if at.round < len(chronicle.headers):
        return at.weights_hash == chronicle.headers[at.round].weights_hash
    chain = chronicle.chain
    return at.weights_hash == chain[at.commit].weights_hash if at.commit in chain else None


def sync_of(chronicle: Chronicle, at: Position | None, head_seconds: float) -> Sync:
    """Classifies the position that a node had `head_seconds` after the serving node got to its latest round."""
    if at is None:
        return "loading"
    if has_chains_hash(chronicle, at) is False:
        return "differs"
    head, typical = chronicle.head.round, chronicle.round_seconds
    allowed = max(MIN_SPREAD_SECONDS, typical or 0.0)
    if at.round > head:
        return "ahead" if (at.round - head - 1) * (typical or allowed) >= allowed else "in_sync"
    if at.round == head:
        return "in_sync"
    if at.round == 0 and head > 1:  # it has just started, however short the rounds are
        return "behind"
    outdated_seconds = head_seconds
    for number in range(head, at.round + 1, -1):
        phases = chronicle.headers[number].figures.phases
        outdated_seconds += sum(phases) if phases else allowed
        if outdated_seconds > allowed:
            break
    return "behind" if outdated_seconds > allowed else "in_sync"
