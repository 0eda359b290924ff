"""How much of each rollout node's work a trainer audits."""

from collections import deque
from collections.abc import Mapping
from random import Random

from cachetools import FIFOCache

from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.verify.rollouts import AuditPlan, AuditTier, AuditVerdict, RemoteGroup

# All of a newcomer's work is audited until this much has passed. So a new identity gets nothing false through.
PROBATION_GROUPS = 8
# From then on one group in every so many is. A peer never learns which.
AUDIT_GAPS = 6, 10
BARRED_SECONDS = 3600.0
NEWCOMERS_AT_ONCE = 4
# After a newcomer has failed, a trainer tries only one at a time for this long, and waits for none.
WARY_SECONDS = 120.0
REMEMBERED_SCREENINGS = 32


class AuditPolicy:
    """Tracks which rollout nodes are on probation, proven or barred. Time and chance are arguments."""

    def __init__(self, tolerance: float, random: Random) -> None:
        self._tolerance = tolerance
        self._random = random
        self._probation = FIFOCache[str, int](MAX_PEERS)  # groups passed so far
        self._countdowns = FIFOCache[str, int](MAX_PEERS)  # of proven peers: groups until the next audited one
        self._barred = FIFOCache[str, float](MAX_PEERS)  # until when
        self._wary_until = float("-inf")
        # How far training carries the weights from the samplers'. Only cleared groups count, so no peer can raise it.
        self._honest_screenings: deque[float] = deque(maxlen=REMEMBERED_SCREENINGS)

    def is_proven(self, peer: str) -> bool:
        return peer in self._countdowns

    def is_barred(self, peer: str, now: float) -> bool:
        return now < self._barred.get(peer, now)

    def is_wary(self, now: float) -> bool:
        return now < self._wary_until

    def max_newcomers(self, now: float) -> int:
        return 1 if self.is_wary(now) else NEWCOMERS_AT_ONCE

    def draw_tier(self, peer: str) -> AuditTier:
        """Draws how closely a peer's next group is checked."""
        if not self.is_proven(peer):
            return "probation"
        left = self._countdowns[peer] - 1
        self._countdowns[peer] = left or self._random.randint(*AUDIT_GAPS)
        return "screened" if left else "drawn"

    def plan(self, groups: Mapping[int, RemoteGroup]) -> AuditPlan:
        return AuditPlan(groups, max([self._tolerance, *self._honest_screenings]), self._tolerance)

    def passed(self, plan: AuditPlan, screened: Mapping[int, float], verdict: AuditVerdict) -> None:
        """Records a batch that has been accepted."""
        self._honest_screenings += [severity for number, severity in screened.items() if number in verdict.cleared]
        for peer in (plan.groups[number].sampler for number in plan.on_probation):
            if not self.is_proven(peer):
                self._probation[peer] = self._probation.get(peer, 0) + 1
                if self._probation[peer] >= PROBATION_GROUPS:
                    del self._probation[peer]
                    self._countdowns[peer] = self._random.randint(1, AUDIT_GAPS[1])

    def failed(self, peer: str, now: float) -> None:
        """Records that a peer delivered nothing usable, which may not be its fault."""
        if not self.is_proven(peer):
            self._wary_until = now + WARY_SECONDS

    def caught(self, peer: str, now: float) -> None:
        """Bars a peer whose work has failed an audit."""
        self.failed(peer, now)
        self._probation.pop(peer, None)
        self._countdowns.pop(peer, None)
        self._barred[peer] = now + BARRED_SECONDS
