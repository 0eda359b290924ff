"""The interface of a training backend, and one inner step through it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group, part_of
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.sync.spans import Spans
from pulse_swarm.train.grpo import Loss
from pulse_swarm.verify.replay import AuditFinding
from pulse_swarm.verify.rollouts import NO_AUDITS, AuditPlan, AuditVerdict, audit


class OptimizerStep(NamedTuple):
    """The gradient's length before clipping, and the share of the scheduled rate that `anneal_below` has left."""

    grad_norm: float = 0.0
    annealing: float = 1.0


class TrainBackend(Protocol):
    """Forward and backward, the inner optimizer, and log-probs for audits. It knows nothing of rounds or peers."""

    master: Spans
    """The FP32 master weights, flat. The trainer's engine samples from their BF16 rounding."""

    @property
    def steps(self) -> int:
        """The run's inner steps so far, which the schedule goes by."""

    def configure(self, settings: GrpoSettings) -> None:
        """Takes other settings for the steps to come. Adam's betas must be the same."""

    def start_from(self, origin: Spans, steps: int = 0) -> None:
        """Sets the master weights and the step count. The optimizer's state carries over."""

    def shift(self, start: int, stop: int, distances: Spans) -> None:
        """Adds to a span of the master weights."""

    def forward_backward(
        self, groups: Sequence[Group], screened: Mapping[int, SamplingJob] | None = None, reference: Spans | None = None
    ) -> Loss:
        """Computes the gradient, and changes no weight. It screens the groups whose jobs it is given.

        A KL term needs the `reference` model's weights.
        """

    def zero_grad(self) -> None:
        """Frees the gradient without a step."""

    def optimizer_step(self, schedule: float = 1.0) -> OptimizerStep:
        """Takes one step at that share of the learning rate, unless the gradient is not finite, and frees that."""

    def replay(self, plan: AuditPlan, groups: Mapping[int, Group], weights: Spans) -> list[tuple[int, AuditFinding]]:
        """Returns how far each group is from what these weights give, up to one that fails. Training is unaffected."""

    def is_sane(self) -> bool:
        """Returns whether the master weights are free of NaN and absurd values."""

    def repair(self, origin: Spans, is_suspect: bool = False) -> list[str]:
        """Resets master weights that no steps can have reached from `origin`, and returns what it has reset.

        That takes a pass over `origin`, so it is done only if they are not sane, or `is_suspect`.
        """

    def state_dict(self) -> Mapping[str, Spans]:
        """Returns the optimizer's state, for a checkpoint."""

    def load_state_dict(self, saved: Mapping[str, Spans]) -> list[str]:
        """Takes its own entries from a checkpoint, and returns those that were corrupt and have been reset."""


@dataclass(frozen=True)
class StepResult:
    """The outcome of one inner step. If `verdict` has a fault, the optimizer has seen nothing of the batch."""

    loss: Loss
    verdict: AuditVerdict
    audit_seconds: float
    update: OptimizerStep = OptimizerStep()  # noqa: RUF009 (a tuple)
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Of the batch and the step, under TRL's names."""

    @property
    def is_skipped(self) -> bool:
        """Whether the gradient was not finite."""
        return not math.isfinite(self.update.grad_norm)


def train_step(
    backend: TrainBackend,
    groups: Sequence[Group],
    plan: AuditPlan = NO_AUDITS,
    weights_at: Callable[[int], Spans] | None = None,
    clock: Callable[[], float] = time.perf_counter,
    *,
    schedule: float = 1.0,
    reference: Spans | None = None,
) -> StepResult:
    """Trains on a batch unless a group fails its audit. `weights_at` gives the weights of so many rounds ago."""

    def findings(numbers: Sequence[int]) -> Iterator[tuple[int, AuditFinding]]:
        for staleness in sorted({plan.groups[number].staleness for number in numbers}):
            alike = {n: part_of(groups, n) for n in numbers if plan.groups[n].staleness == staleness}
            assert weights_at
            yield from backend.replay(plan, alike, weights_at(staleness))

    def audited(numbers: Sequence[int]) -> tuple[AuditVerdict, float]:
        if not numbers:
            return AuditVerdict(), 0.0
        began = clock()
        return audit(findings(numbers), plan.tolerance), clock() - began

    # Newcomers' groups are audited first, so that a false one wastes no backward pass.
    first, first_seconds = audited(plan.on_probation)
    if first.fault:
        return StepResult(Loss(0.0, 1.0), first, first_seconds)
    loss = backend.forward_backward(groups, plan.jobs, reference)
    second, seconds = audited(plan.due(loss.screened))
    if second.fault:
        backend.zero_grad()
    update = OptimizerStep() if second.fault else backend.optimizer_step(schedule)
    verdict = AuditVerdict(first.cleared | second.cleared, second.fault)
    return StepResult(loss, verdict, first_seconds + seconds + loss.screen_seconds, update)
