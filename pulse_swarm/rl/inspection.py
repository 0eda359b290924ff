"""The checks on one batch from a rollout node.

An audit replays a group at the very weights that the sampler names. The screen does the same on the training forward
pass, at no cost but with weights that have moved on since. So the screen only picks groups, and the audit judges them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.rl.grpo import Loss
from pulse_swarm.rl.learner import Learner
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.replay import Replay, replay_each
from pulse_swarm.rl.samples import Group
from pulse_swarm.rl.scoring import Scores, Transcript
from pulse_swarm.sync.tensors import State

SCREENED_RIVALS = 16
# The winner of a draw scores above -4 with its noise, which is below 17.
MIN_LOG_PROB = -30.0


class AuditError(PeerError):
    pass


@dataclass
class Inspection:
    job: SamplingJob
    groups: Sequence[Group]
    staleness: int
    """How many rounds ago the weights that the sampler names were the latest."""
    drawn: frozenset[int]
    """The groups to audit whatever the screen finds."""
    outlier: float
    """The severity on the screen above which a group is audited too."""
    tolerance: float
    screened: dict[int, float] = field(default_factory=dict)
    cleared: dict[int, float] = field(default_factory=dict)
    """Like `screened`, the severity of each group."""
    seconds: float = 0.0
    """Spent on both."""

    @contextmanager
    def screen(self, transcript: Transcript) -> Iterator[Callable[[Scores], None]]:
        found = Replay(self.job, transcript, SCREENED_RIVALS)

        def see(scores: Scores) -> None:
            began = time.perf_counter()
            found.see(scores)
            self.seconds += time.perf_counter() - began

        yield see
        for number, deviation in found.deviations().items():
            self.screened[number] = deviation.finding(self.job.temperature).severity

    def due(self) -> dict[int, Group]:
        outliers = {number for number, severity in self.screened.items() if not severity <= self.outlier}
        return {number: self.groups[number] for number in sorted((self.drawn | outliers) - self.cleared.keys())}

    def audit(self, policy: Policy, check_in: Callable[[], None] = lambda: None) -> None:
        """The policy holds the weights that the sampler names. Raises `AuditError` if a group that is due fails."""
        for number, deviation in replay_each(policy, self.job, self.due(), check_in, self.tolerance):
            finding = deviation.finding(self.job.temperature)
            if finding.severity > self.tolerance:
                raise AuditError(f"samples with {finding.reason}")
            self.cleared[number] = finding.severity


def inspected_step(
    learner: Learner, inspection: Inspection, weights: Callable[[int], State], check_in: Callable[[], None]
) -> Loss:
    """`weights` gives those of so many rounds ago. Raises `AuditError` before the optimiser has seen anything."""

    def audit() -> None:
        if inspection.due():
            began = time.perf_counter()
            inspection.audit(learner.lend(weights(inspection.staleness)), check_in)
            inspection.seconds += time.perf_counter() - began

    if len(inspection.drawn) == len(inspection.groups):  # a newcomer's: if it is false, waste no backward pass on it
        audit()
    loss, gradients = learner.gradients(inspection.groups, check_in, inspection.screen)
    audit()
    return replace(loss, is_skipped=not learner.descend(gradients))


def problem_with_form(job: SamplingJob, completions: Sequence[Completion], stops: frozenset[int]) -> str | None:
    """What no model is needed to see."""
    if len(completions) != len(job.prompts) * job.samples_per_prompt:
        return "the wrong number of completions"
    for completion in completions:
        *before, last = completion.tokens
        if len(completion.tokens) > job.max_tokens:
            return "too many tokens"
        if not stops.isdisjoint(before) or (last not in stops and len(completion.tokens) < job.max_tokens):
            return "a completion that does not end at its first stop token"
        if min(completion.log_probs) < MIN_LOG_PROB:
            return "a log-prob that no draw can give"
    return None
