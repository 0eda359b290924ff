"""Auditing the groups of a batch that rollout nodes have sampled. See docs/security.md.

An audit replays a group at the very weights that the sampler names. The screen does the same on the training forward
pass, at no cost but with weights that have moved on since. So the screen only picks groups, and the audit judges them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.verify.replay import AuditFinding

# The winner of a draw is above -4 with its noise, which is below 17.
MIN_LOG_PROB = -30.0

AuditTier = Literal["probation", "drawn", "screened"]
"""Whether a group is audited before the backward pass, after it, or only if it stands out on the screen."""


class RemoteGroup(NamedTuple):
    """Where a group came from, and how closely it is checked."""

    sampler: str
    job: SamplingJob
    """It has the group's prompt alone."""
    staleness: int
    """How many rounds off-policy the group is: how long ago the weights that the sampler names were the latest."""
    tier: AuditTier
    is_last: bool = True
    """Whether this sampler and these weights finished the group. Episodes may have had others before."""


@dataclass(frozen=True)
class AuditPlan:
    """Which groups of a batch to audit, and how strictly. They go by `part_number`: for one turn, their place."""

    groups: Mapping[int, RemoteGroup] = field(default_factory=dict)
    outlier: float = 1.0
    """The severity on the screen above which a group is audited too."""
    tolerance: float = 1.0

    @property
    def jobs(self) -> dict[int, SamplingJob]:
        return {number: each.job for number, each in self.groups.items()}

    @property
    def on_probation(self) -> list[int]:
        return [number for number, each in self.groups.items() if each.tier == "probation"]

    def due(self, screened: Mapping[int, float]) -> list[int]:
        """Returns the groups to audit after the backward pass, given their severities on the screen."""
        return [
            number
            for number, each in self.groups.items()
            if each.tier == "drawn" or (each.tier == "screened" and not screened.get(number, 0.0) <= self.outlier)
        ]


NO_AUDITS = AuditPlan()


class AuditFault(NamedTuple):
    """The group that has failed an audit, and why."""

    group: int
    reason: str


@dataclass(frozen=True)
class AuditVerdict:
    """The groups that have passed an audit, and the one that has failed, if any."""

    cleared: frozenset[int] = frozenset()
    fault: AuditFault | None = None


def audit(findings: Iterable[tuple[int, AuditFinding]], tolerance: float) -> AuditVerdict:
    """Judges the replays of some groups. It reads no further than the first that fails."""
    cleared = set[int]()
    for number, finding in findings:
        if finding.severity > tolerance:
            return AuditVerdict(frozenset(cleared), AuditFault(number, f"samples with {finding.reason}"))
        cleared.add(number)
    return AuditVerdict(frozenset(cleared))


def problem_with_form(job: SamplingJob, completions: Sequence[Completion], stops: frozenset[int]) -> str | None:
    """Returns what is wrong with a job's completions, as far as that shows without a model."""
    if len(completions) != len(job.prompts) * job.samples_per_prompt:
        return "the wrong number of completions"
    for completion in completions:
        *before, last = completion.tokens
        if len(completion.tokens) > job.max_tokens:
            return "too many tokens"
        if not stops.isdisjoint(before) or (last not in stops and len(completion.tokens) < job.max_tokens):
            return "a completion that does not end at its first stop token"
        if min(completion.logprobs) < MIN_LOG_PROB:
            return "a log-prob that no draw can give"
    return None
