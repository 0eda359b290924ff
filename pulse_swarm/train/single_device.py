"""The training backend for one device: AdamW on FP32 master weights, with gradients taken at their BF16 rounding."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group
from pulse_swarm.loco.error_feedback import MAX_SANE, is_sane
from pulse_swarm.loco.layout import Layout
from pulse_swarm.model.policy import Policy, VersionedWeights
from pulse_swarm.protocol.sampling import SamplingJob
from pulse_swarm.sync.tensors import State
from pulse_swarm.train import grpo
from pulse_swarm.verify.replay import AuditFinding, replay
from pulse_swarm.verify.rollouts import AuditPlan

_ADAM = "adam/"


class SingleDeviceBackend:
    """A `TrainBackend` that holds the model, the master weights and Adam's state on one device."""

    def __init__(
        self,
        policy: Policy,
        layout: Layout,
        settings: GrpoSettings,
        raise_if_cancelled: Callable[[], None] = lambda: None,
    ) -> None:
        self.policy = policy
        self.master = torch.zeros(layout.size, device=policy.device)
        self.weights = VersionedWeights(layout.views(self.master), object())
        self.steps = 0
        self._settings = settings
        self._raise_if_cancelled = raise_if_cancelled
        self._spans = layout.shards
        self._tensors = self.weights.tensors
        self._optimizer = torch.optim.AdamW(
            self._tensors.values(),
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            weight_decay=0.0,
            fused=True,
        )

    def start_from(self, theta: Tensor, steps: int = 0) -> None:
        self.steps = steps
        self.master.copy_(theta)
        self._new_version()

    def forward_backward(
        self, groups: Sequence[Group], screened: Mapping[int, SamplingJob] | None = None
    ) -> tuple[grpo.Loss, State]:
        self.policy.use(self.weights)
        try:
            loss = grpo.backward(self.policy, groups, self._settings, self._raise_if_cancelled, screened)
        finally:
            gradients = self.policy.take_gradients()
        return loss, gradients

    def optimizer_step(self, gradients: State) -> bool:
        self.steps += 1
        if not gradients:
            return True
        warm_up = min(1.0, self.steps / max(1, self._settings.warmup_steps))
        self._optimizer.param_groups[0]["lr"] = self._settings.learning_rate * warm_up
        for name, gradient in gradients.items():
            self._tensors[name].grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(self._tensors.values(), self._settings.max_grad_norm)
        if is_finite := bool(norm.isfinite()):
            self._optimizer.step()
        self._new_version()  # after a skipped step too: the model's copy of the weights may have been the cause
        self._optimizer.zero_grad(set_to_none=True)
        return is_finite

    def replay(
        self, plan: AuditPlan, groups: Mapping[int, Group], weights: State
    ) -> Iterator[tuple[int, AuditFinding]]:
        self.policy.load(weights)
        for number, deviation in replay(self.policy, plan.jobs, groups, self._raise_if_cancelled, plan.tolerance):
            yield number, deviation.finding(plan.groups[number].job.temperature)

    def is_sane(self) -> bool:
        return is_sane(self.master)

    def repair(self, theta: Tensor) -> list[str]:
        reset = []
        is_master_sane = self.is_sane()
        if not all(map(is_sane, self.state_dict().values())):
            reset.append("the Adam state")
        elif not is_master_sane:
            reset.append("the master weights")
        if reset:  # moments that look sane may still be the cause
            self._optimizer.state.clear()
        if not is_master_sane:
            for span in self._spans:
                own = self.master[span]
                own.copy_(own.where(own.abs() < MAX_SANE, theta[span].to(own.device)))
            self._new_version()
        return reset

    def state_dict(self) -> State:
        return {
            f"{_ADAM}{moment}/{name}": value
            for name, tensor in self._tensors.items()
            for moment, value in self._optimizer.state.get(tensor, {}).items()
        }

    def load_state_dict(self, saved: State) -> None:
        for key in (key for key in saved if key.startswith(_ADAM)):
            _, moment, name = key.split("/", 2)
            self._optimizer.state[self._tensors[name]][moment] = saved[key].to(self.master.device, copy=True)

    def _new_version(self) -> None:
        """Marks the master weights as changed, and loads them into the model."""
        self.weights = VersionedWeights(self._tensors, object())
        self.policy.use(self.weights)
