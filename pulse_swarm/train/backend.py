"""The interface of a training backend, and one inner step through it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from pulse_swarm.envs.groups import Group
from pulse_swarm.model.policy import VersionedWeights
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.sync.tensors import State
from pulse_swarm.train.grpo import Loss
from pulse_swarm.verify.replay import AuditFinding
from pulse_swarm.verify.rollouts import NO_AUDITS, AuditPlan, AuditVerdict, audit


class TrainBackend(Protocol):
    """Forward and backward, the inner optimizer, and log-probs for audits. It knows nothing of rounds or peers."""

    master: Tensor
    """The FP32 master weights, flat. The outer optimizer reads them a span at a time."""
    weights: VersionedWeights
    """The same by name, for an inference engine."""
    steps: int
    """The run's inner steps so far, which the warm-up goes by."""

    def start_from(self, theta: Tensor, steps: int = 0) -> None:
        """Sets the master weights and the step count. The optimizer's state carries over."""

    def forward_backward(
        self, groups: Sequence[Group], screened: Mapping[int, SamplingJob] | None = None
    ) -> tuple[Loss, State]:
        """Returns the loss and the gradients, and changes no weight. It screens the groups whose jobs it is given."""

    def optimizer_step(self, gradients: State) -> bool:
        """Takes one step. Returns False, and moves nothing, if the gradient is not finite."""

    def replay(
        self, plan: AuditPlan, groups: Mapping[int, Group], weights: State
    ) -> Iterator[tuple[int, AuditFinding]]:
        """Yields how far each group is from what these weights give. It has no effect on training."""

    def is_sane(self) -> bool:
        """Returns whether the master weights are free of NaN and absurd values."""

    def repair(self, theta: Tensor) -> list[str]:
        """Resets whatever is corrupt, master weights to `theta`, and returns what that was."""

    def state_dict(self) -> State:
        """Returns the optimizer's state, for a checkpoint."""

    def load_state_dict(self, saved: State) -> None:
        """Takes its own entries from a checkpoint."""


@dataclass(frozen=True)
class StepResult:
    """The outcome of one inner step. If `verdict` has a fault, the optimizer has seen nothing of the batch."""

    loss: Loss
    verdict: AuditVerdict
    audit_seconds: float
    is_skipped: bool = False
    """Whether the gradient was not finite."""


def train_step(
    backend: TrainBackend,
    groups: Sequence[Group],
    plan: AuditPlan = NO_AUDITS,
    weights_at: Callable[[int], State] = lambda _: {},
    clock: Callable[[], float] = time.perf_counter,
) -> StepResult:
    """Trains on a batch unless a group fails its audit. `weights_at` gives the weights of so many rounds ago."""

    def findings(numbers: Sequence[int]) -> Iterator[tuple[int, AuditFinding]]:
        for staleness in sorted({plan.groups[number].staleness for number in numbers}):
            alike = {number: groups[number] for number in numbers if plan.groups[number].staleness == staleness}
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
    loss, gradients = backend.forward_backward(groups, plan.jobs)
    second, seconds = audited(plan.due(loss.screened))
    is_skipped = not second.fault and not backend.optimizer_step(gradients)
    verdict = AuditVerdict(first.cleared | second.cleared, second.fault)
    return StepResult(loss, verdict, first_seconds + seconds + loss.screen_seconds, is_skipped)
