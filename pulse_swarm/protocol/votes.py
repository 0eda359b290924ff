"""Counting the trainers' votes: which commits a majority has confirmed, and which it has refused."""

from collections import Counter
from collections.abc import Collection

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Position, Status


def confirmed(chain: Chain, tip: CommitHeader, heads: Collection[Position], absent: int = 0) -> CommitHeader:
    """Returns the latest commit up to `tip` that more than half of the voters hold, or else the final one.

    A trainer reports a head only once it has computed the same hashes, which confirms all that leads there too.
    `absent` voters confirm nothing.
    """
    known = (chain[head.commit] for head in heads if head.commit in chain)
    reached = [chain.fork_point(header, tip) for header in known if chain.is_after_final(header)]
    reached.sort(key=lambda header: -header.round)
    majority = (len(heads) + absent) // 2 + 1
    return reached[majority - 1] if len(reached) >= majority and chain.is_after_final(tip) else chain.final


def outvoted(chain: Chain, trainers: Collection[Status]) -> set[str]:
    """Returns the commits that more trainers have refused than hold, for nodes that cannot check the arithmetic."""
    refusals = Counter(status.refused for status in trainers if status.refused and status.refused in chain)
    if not refusals:
        return set()
    heads = [chain[status.head.commit] for status in trainers if status.head and status.head.commit in chain]
    return {commit for commit, count in refusals.items() if count > sum(chain.leads_to(commit, h) for h in heads)}
