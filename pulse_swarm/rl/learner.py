"""The inner optimiser: AdamW on FP32 master weights, fed by gradients taken at their BF16 rounding."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.residual import MAX_SANE, is_sane
from pulse_swarm.rl import grpo
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group
from pulse_swarm.settings import GrpoSettings
from pulse_swarm.sync.tensors import State


class Learner:
    def __init__(self, policy: Policy, layout: Layout, settings: GrpoSettings) -> None:
        self.policy = policy
        self.master = torch.zeros(layout.size, device=policy.device)
        self.steps = 0
        self._settings = settings
        self._is_lent = False
        self._spans = layout.shards
        self._tensors = layout.views(self.master)
        self._optimizer = torch.optim.AdamW(
            self._tensors.values(),
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            weight_decay=0.0,
            fused=True,
        )

    def start_from(self, theta: Tensor, steps_so_far: int = 0) -> None:
        """Adam's moments carry over from round to round. The warm-up goes by the run's steps, not by this trainer's."""
        self.steps = steps_so_far
        self.master.copy_(theta)
        self.reload()

    @property
    def learning_rate(self) -> float:
        """Of the latest step."""
        return self._settings.learning_rate * min(1.0, self.steps / max(1, self._settings.warmup_steps))

    def step(self, groups: Sequence[Group], check_in: Callable[[], None] = lambda: None) -> grpo.Loss:
        loss, gradients = self.gradients(groups, check_in)
        return replace(loss, is_skipped=not self.descend(gradients))

    def gradients(
        self, groups: Sequence[Group], check_in: Callable[[], None], screen: grpo.Screen | None = None
    ) -> tuple[grpo.Loss, State]:
        self.take_back()
        try:
            loss = grpo.backward(self.policy, groups, self._settings, check_in, screen)
        finally:
            gradients = self.policy.take_gradients()
        return loss, gradients

    def lend(self, weights: State) -> Policy:
        """The policy with other weights, which saves a second model. A step takes it back at no cost."""
        self._is_lent = True
        self.policy.load(weights)
        return self.policy

    def take_back(self) -> None:
        if self._is_lent:
            self.reload()

    def descend(self, gradients: State) -> bool:
        """Takes one clipped AdamW step. Returns False, and moves nothing, if the gradient is not finite."""
        self.steps += 1
        if not gradients:
            return True
        self._optimizer.param_groups[0]["lr"] = self.learning_rate
        for name, gradient in gradients.items():
            self._tensors[name].grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(self._tensors.values(), self._settings.max_grad_norm)
        if has_stepped := bool(norm.isfinite()):
            self._optimizer.step()
            self.reload()
        self._optimizer.zero_grad(set_to_none=True)
        return has_stepped

    def repair(self, theta: Tensor) -> list[str]:
        """Resets what is corrupt, and returns what that was. A master weight goes back to its value in `theta`."""
        reset = []
        moments = (moment for state in self._optimizer.state.values() for moment in state.values())
        is_master_sane = is_sane(self.master)
        if not all(map(is_sane, moments)):
            reset.append("the Adam state")
        elif not is_master_sane:
            reset.append("the master weights")
        if reset:  # moments that look sane may still be the cause
            self._optimizer.state.clear()
        if not is_master_sane:
            for span in self._spans:
                own = self.master[span]
                own.copy_(own.where(own.abs() < MAX_SANE, theta[span].to(own.device)))
            self.reload()
        return reset

    def reload(self) -> None:
        """Sets the policy's weights afresh from the master weights."""
        self.policy.load(self._tensors)
        self._is_lent = False

    def adam_state(self) -> dict[str, Tensor]:
        """Named `<moment>/<tensor>`."""
        return {
            f"{moment}/{name}": value
            for name, tensor in self._tensors.items()
            for moment, value in self._optimizer.state.get(tensor, {}).items()
        }

    def restore_adam_state(self, saved: State) -> None:
        for key, value in saved.items():
            moment, name = key.split("/", 1)
            self._optimizer.state[self._tensors[name]][moment] = value.to(self.master.device, copy=True)
