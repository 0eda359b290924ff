"""How much of each rollout node's work a trainer audits."""

from collections import deque
from collections.abc import Mapping
from random import Random

from cachetools import FIFOCache

from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.verify.rollouts import AuditPlan, AuditVerdict

# All of a newcomer's work is audited until this much has passed. So a new identity gets nothing false through.
PROBATION_GROUPS = 8
# From then on one group in every so many is. A peer never learns which.
AUDIT_GAPS = 6, 10
BARRED_SECONDS = 3600.0
NEWCOMER_REQUESTS = 4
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

    def newcomer_requests(self, now: float) -> int:
        return 1 if self.is_wary(now) else NEWCOMER_REQUESTS

    def draw_plan(self, peer: str, job: SamplingJob, staleness: int) -> AuditPlan:
        """Draws the groups of a peer's next batch that are audited."""
        drawn = self._draw(peer, len(job.prompts)) if self.is_proven(peer) else range(len(job.prompts))
        outlier = max([self._tolerance, *self._honest_screenings])
        return AuditPlan(job, staleness, frozenset(drawn), outlier, self._tolerance)

    def passed(self, peer: str, plan: AuditPlan, screened: Mapping[int, float], verdict: AuditVerdict) -> None:
        """Records a batch that has been accepted."""
        self._honest_screenings += [severity for number, severity in screened.items() if number in verdict.cleared]
        if not self.is_proven(peer):
            self._probation[peer] = self._probation.get(peer, 0) + len(plan.job.prompts)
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

    def _draw(self, peer: str, groups: int) -> list[int]:
        drawn, place = [], self._countdowns[peer] - 1
        while place < groups:
            drawn.append(place)
            place += self._random.randint(*AUDIT_GAPS)
        self._countdowns[peer] = place - groups + 1
        return drawn
