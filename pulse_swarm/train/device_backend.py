"""The training backend of one device: Adam on FP32 master weights, with gradients taken at their BF16 rounding."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from pulse_swarm.config.resources import ALL_ON_DEVICE, Placement
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group, unsolved_share
from pulse_swarm.loco.layout import Layout
from pulse_swarm.model.logprobs import all_logprobs
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.sync.spans import LazySpans, Spans
from pulse_swarm.train import grpo
from pulse_swarm.train.adam import MOMENTS, STEPS, Adam
from pulse_swarm.train.backend import OptimizerStep
from pulse_swarm.train.gradients import Gradients
from pulse_swarm.train.master_weights import MasterWeights
from pulse_swarm.train.parameters import LocalParameters
from pulse_swarm.verify.replay import AuditFinding, replay
from pulse_swarm.verify.rollouts import AuditPlan

Result = TypeVar("Result")


class DeviceBackend:
    """A `TrainBackend` for the policy's device. Under FSDP2 each rank has one, and they all make the same calls."""

    def __init__(
        self,
        policy: Policy,
        layout: Layout,
        settings: GrpoSettings,
        placement: Placement = ALL_ON_DEVICE,
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self.policy, self.parameters = policy, LocalParameters(policy, layout)
        self.master_weights = MasterWeights(self.parameters, placement.optimizer_on_host)
        self.adam = Adam(self.parameters, self.master_weights, settings, placement.optimizer_on_host)
        head = policy.model.get_output_embeddings().weight
        self.gradients = Gradients(self.parameters, head, placement.gradients_on_host)
        self.master: Spans = LazySpans(layout.size, torch.float32, self.master_weights.read)
        self.steps = self._first_step = 0
        self._settings, self._raise_if_cancelled = settings, raise_if_cancelled
        self._unsolved = 1.0  # of the batch that the gradients are from

    def configure(self, settings: GrpoSettings) -> None:
        self._settings = settings

    def start_from(self, origin: Spans, steps: int = 0) -> None:
        self.steps = self._first_step = steps
        self.master_weights.load(origin)

    def shift(self, start: int, stop: int, distances: Spans) -> None:
        self.master_weights.shift(slice(start, stop), distances)

    def forward_backward(
        self, groups: Sequence[Group], screened: Mapping[int, SamplingJob] | None = None, reference: Spans | None = None
    ) -> grpo.Loss:
        policy, settings, cancelled = self.policy, self._settings, self._raise_if_cancelled
        self._unsolved, earlier = unsolved_share(groups), dict[str, Tensor]()

        def logprobs() -> Tensor:
            packed = grpo.WeightedBatch(policy, groups, settings).packed
            own = self._run_passes(partial(all_logprobs, policy, packed, settings.temperature, cancelled))
            return policy.ranks.all_reduce(own)

        def attempt() -> grpo.Loss:
            with self.gradients.collecting():
                return grpo.backward(policy, groups, settings, cancelled, screened, **earlier)

        if settings.beta:
            assert reference is not None
            with self.master_weights.replaced_by(reference):
                earlier["reference_logprobs"] = logprobs()
        if settings.importance_sampling_level == "sequence":
            earlier["policy_logprobs"] = logprobs()
        return self._run_passes(attempt)

    def zero_grad(self) -> None:
        self.gradients.clear()

    def optimizer_step(self, schedule: float = 1.0) -> OptimizerStep:
        self.steps += 1
        settings, norm = self._settings, self.gradients.norm() if self.gradients.totals else 0.0
        # The rate falls once a task is solved: Adam would scale rare failures up to full steps.
        annealing = self._unsolved / settings.anneal_below if self._unsolved < settings.anneal_below else 1.0
        if self.gradients.totals and math.isfinite(norm):
            clip, rate = min(1.0, settings.max_grad_norm / (norm + 1e-6)), settings.learning_rate * schedule * annealing
            self.adam.step(self.gradients.totals, clip, rate, settings.adam_epsilon)
        self.gradients.clear()
        return OptimizerStep(norm, annealing)

    def replay(self, plan: AuditPlan, groups: Mapping[int, Group], weights: Spans) -> list[tuple[int, AuditFinding]]:
        def attempt() -> list[tuple[int, AuditFinding]]:
            findings = []
            for number, deviation in replay(self.policy, plan.jobs, groups, self._raise_if_cancelled, plan.tolerance):
                findings.append((number, finding := deviation.finding(plan.groups[number].job.temperature)))
                if finding.severity > plan.tolerance:
                    break
            return findings

        with self.master_weights.replaced_by(weights):
            return self._run_passes(attempt)

    def is_sane(self) -> bool:
        return self.master_weights.is_sane()

    def repair(self, origin: Spans, is_suspect: bool = False) -> list[str]:
        reach = (self.steps - self._first_step) * self._settings.learning_rate * self.adam.max_step
        if (is_suspect or not self.is_sane()) and self.master_weights.reset_beyond(origin, reach):
            self.adam.reset()  # it has had gradients from those weights
            return ["the master weights"]
        return []

    def read_moment(self, name: str, span: slice) -> Tensor:
        return self.parameters.read(self.adam.moments[name], span)

    def state_dict(self) -> dict[str, Spans]:
        size = self.parameters.layout.size
        moments = {name: LazySpans(size, dtype, partial(self.read_moment, name)) for name, dtype in MOMENTS.items()}
        return {STEPS: torch.tensor([self.adam.steps]), **moments}

    def load_state_dict(self, saved: Mapping[str, Spans]) -> list[str]:
        return [] if self.adam.load(saved) else ["the Adam state"]

    def _run_passes(self, attempt: Callable[[], Result]) -> Result:
        policy = self.policy
        return policy.limits.run_micro_batches(lambda: policy.ranks.in_lockstep(policy.model, attempt))
