"""Choosing a rollout node for each group by its measured pace. It does no I/O, and time and chance are arguments."""

from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import count
from math import inf
from random import Random
from statistics import median_low
from typing import NamedTuple

from cachetools import FIFOCache

from pulse_swarm.protocol.peer_table import MAX_PEERS

REMEMBERED_DELIVERIES = 64
DECAY = 0.97  # a pace is of about 32 groups, as a whole batch of them may end together
# A group is overdue after so many times what the longest recent one would typically take, and a grace period.
OVERDUE_FACTOR = 2
SLOW_FACTOR = 3  # no step waits for a node that needs so many typical waits for one group alone
# An untried node has all its groups audited, so it comes after an idle known one, and before a busy one.
UNTRIED_FACTOR = 1.5
JITTER = 1.1  # so that nodes of nearly the same pace share the work
PROBE_EVERY = 8  # one group in so many goes to the node that has been idle the longest, whatever its pace


class _Delivery(NamedTuple):
    peer: str
    seconds: float
    tokens: int


@dataclass
class _PaceMeter:
    """One node's busy seconds and delivered tokens. Each request that ends discounts the earlier ones."""

    seconds: float = 0.0
    tokens: float = 0.0
    counted_until: float = -inf

    def add(self, sent: float, now: float, tokens: int) -> None:
        self.seconds = DECAY * self.seconds + now - max(sent, self.counted_until)
        self.tokens = DECAY * self.tokens + tokens
        self.counted_until = now


class LoadBalancer:
    """Sends each group to the node that would be done first with it and with those that it has in hand.

    A node's pace is its seconds for each token: the time in which it had any of this trainer's groups, over the tokens
    that it delivered. So it includes the link and other trainers' load, and a long group is not held against a node.
    """

    def __init__(self, grace_seconds: float, random: Random) -> None:
        self._grace_seconds, self._random = grace_seconds, random
        self._deliveries: deque[_Delivery] = deque(maxlen=REMEMBERED_DELIVERIES)
        self._meters = FIFOCache[str, _PaceMeter](MAX_PEERS)
        self._last_turns = FIFOCache[str, int](MAX_PEERS)
        self._turns = count(1)
        self._typical_seconds = self._typical_tokens = self._most_tokens = 0.0

    @property
    def patience_seconds(self) -> float:
        longest_seconds = self._typical_seconds * self._most_tokens / (self._typical_tokens or 1)
        return OVERDUE_FACTOR * longest_seconds + self._grace_seconds

    def is_slow(self, peer: str) -> bool:
        return 0 < SLOW_FACTOR * self._typical_seconds < self._pace_of(peer) * self._typical_tokens

    def choose(self, groups_in_hand: Mapping[str, int]) -> str:
        """Returns which of these nodes gets the next group."""

        paces = {peer: self._pace_of(peer) for peer in groups_in_hand}
        untried = UNTRIED_FACTOR * median_low([pace for pace in paces.values() if pace] or [1.0])

        def cost(peer: str) -> float:
            return (paces[peer] or untried) * (groups_in_hand[peer] + 1) * self._random.uniform(1, JITTER)

        turn = next(self._turns)
        if turn % PROBE_EVERY == 0 and (idle := [peer for peer, groups in groups_in_hand.items() if not groups]):
            chosen = min(idle, key=lambda peer: (self._last_turns.get(peer, 0), self._random.random()))
        else:
            chosen = min(groups_in_hand, key=cost)
        self._last_turns[chosen] = turn
        return chosen

    def delivered(self, peer: str, sent: float, now: float, tokens: int) -> None:
        self._deliveries.append(_Delivery(peer, now - sent, tokens))
        self._meters.setdefault(peer, _PaceMeter()).add(sent, now, tokens)
        self._summarise()

    def abandoned(self, peer: str, sent: float, now: float) -> None:
        """Records that a node had not replied by now."""
        self._meters.setdefault(peer, _PaceMeter()).add(sent, now, 0)

    def retain(self, peers: Container[str]) -> None:
        """Counts only these nodes' deliveries as typical, so that a fast one that has left sets no standard."""
        if gone := [each for each in self._deliveries if each.peer not in peers]:
            for each in gone:
                self._deliveries.remove(each)
            self._summarise()

    def _pace_of(self, peer: str) -> float:
        """Returns a node's pace, or 0 if it is untried."""
        meter = self._meters.get(peer)
        return meter.seconds / (meter.tokens or self._typical_tokens or 1) if meter else 0.0

    def _summarise(self) -> None:
        self._typical_seconds = median_low([each.seconds for each in self._deliveries] or [0.0])
        self._typical_tokens = median_low([each.tokens for each in self._deliveries] or [0.0])
        self._most_tokens = max((each.tokens for each in self._deliveries), default=0.0)
