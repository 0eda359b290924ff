"""Counting each peer's work in a history. It is derived from commits alone, so every node counts the same."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

from pulse_swarm.errors import DamageError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.reports import Fate

LATE = "missed its round, and went into a later one"


@dataclass
class PeerCredit:
    """One peer's samples by their fate, and the rounds that it has contributed to as a trainer."""

    samples: dict[Fate, int] = field(default_factory=lambda: dict.fromkeys(get_args(Fate), 0))
    rounds: int = 0
    last_reasons: dict[Fate, str] = field(default_factory=dict)

    @property
    def summary(self) -> dict[str, object]:
        reasons = {fate: reason for fate, reason in self.last_reasons.items() if self.samples[fate]}
        return {str(fate): count for fate, count in self.samples.items()} | {"rounds": self.rounds, "reasons": reasons}


class Credits:
    """The credit of every peer at one head, which `follow` moves."""

    def __init__(self, chain: Chain) -> None:
        self.by_peer: defaultdict[str, PeerCredit] = defaultdict(PeerCredit)
        self._chain = chain
        self._head = chain.root

    def of(self, peer: str) -> PeerCredit:
        return self.by_peer.get(peer) or PeerCredit()

    def follow(self, head: CommitHeader) -> None:
        fork = self._chain.fork_point(self._head, head)
        for sign, end in ((-1, self._head), (1, head)):
            for header in self._chain.between(fork, end):
                with suppress(DamageError):  # of an old commit that has to be read again, after a deep rollback
                    self._apply(header, sign)
        self._head = head

    def _apply(self, header: CommitHeader, sign: int) -> None:
        for peer, fate, samples, reason in _entries(header):
            credit = self.by_peer[peer]
            credit.samples[fate] += sign * samples
            if reason and samples and sign > 0:
                credit.last_reasons[fate] = reason
        for peer in header.contributors:
            self.by_peer[peer].rounds += sign


def _entries(header: CommitHeader) -> Iterator[tuple[str, Fate, int, str]]:
    """Yields a commit's credits: a trainer's for the samples that it trained on, a rollout node's for those it made."""
    for contribution in header.contributions:
        trainer, report = contribution.author, contribution.body.report
        late = min(report.late_samples, contribution.body.samples)
        yield trainer, "accepted", contribution.body.samples - late, ""
        yield trainer, "stale", late, LATE
        yield from ((credit.peer, credit.fate, credit.samples, credit.reason) for credit in report.credits)
