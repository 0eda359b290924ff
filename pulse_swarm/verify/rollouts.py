"""Auditing one batch from a rollout node. See docs/security.md.

An audit replays a group at the very weights that the sampler names. The screen does the same on the training forward
pass, at no cost but with weights that have moved on since. So the screen only picks groups, and the audit judges them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.verify.replay import AuditFinding

# The winner of a draw is above -4 with its noise, which is below 17.
MIN_LOG_PROB = -30.0


@dataclass(frozen=True)
class AuditPlan:
    """Which groups of a batch to audit, and how strictly. Groups go by their prompts' places in the job."""

    job: SamplingJob
    staleness: int
    """How many rounds off-policy the batch is: how long ago the weights that the sampler names were the latest."""
    drawn: frozenset[int]
    """The groups to audit whatever the screen finds."""
    outlier: float
    """The severity on the screen above which a group is audited too."""
    tolerance: float

    def due(self, screened: Mapping[int, float]) -> frozenset[int]:
        """Returns the groups to audit, given their severities on the screen."""
        return self.drawn | {number for number, severity in screened.items() if not severity <= self.outlier}


@dataclass(frozen=True)
class AuditVerdict:
    """The groups that have passed an audit, and why the batch is rejected, if it is."""

    cleared: frozenset[int] = frozenset()
    fault: str | None = None


def audit(findings: Iterable[tuple[int, AuditFinding]], tolerance: float) -> AuditVerdict:
    """Judges the replays of some groups. It reads no further than the first that fails."""
    cleared = set[int]()
    for number, finding in findings:
        if finding.severity > tolerance:
            return AuditVerdict(frozenset(cleared), f"samples with {finding.reason}")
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
