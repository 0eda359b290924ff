"""The inner optimiser: AdamW on FP32 master weights, fed by gradients taken at their BF16 rounding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pulse_swarm.loco.layout import Layout
from pulse_swarm.rl import grpo
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group
from pulse_swarm.run.settings import GrpoSettings
from pulse_swarm.sync.tensors import State


class Learner:
    def __init__(self, policy: Policy, layout: Layout, settings: GrpoSettings) -> None:
        self.policy = policy
        self.master = torch.zeros(layout.size, device=policy.device)
        self._settings = settings
        self._tensors = layout.views(self.master)
        self._optimizer = torch.optim.AdamW(
            self._tensors.values(),
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            weight_decay=0.0,
            fused=True,
        )

    def start_from(self, theta: Tensor) -> None:
        """Adam's moments carry over from round to round."""
        self.master.copy_(theta)
        self.policy.load(self._tensors)

    def step(self, groups: Sequence[Group], check_in: Callable[[], None] = lambda: None) -> grpo.Loss:
        try:
            loss = grpo.backward(self.policy, groups, self._settings, check_in)
        finally:
            gradients = self.policy.take_gradients()
        self.descend(gradients)
        return loss

    def descend(self, gradients: State) -> None:
        """Takes one clipped AdamW step. Without a gradient, or with one that overflowed, nothing moves."""
        if not gradients:
            return
        for name, gradient in gradients.items():
            self._tensors[name].grad = gradient
        if torch.nn.utils.clip_grad_norm_(self._tensors.values(), self._settings.max_grad_norm).isfinite():
            self._optimizer.step()
            self.policy.load(self._tensors)
        self._optimizer.zero_grad(set_to_none=True)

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
