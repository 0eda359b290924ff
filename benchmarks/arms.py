"""PULSELoCo without a network: the trainers of one run take turns in this process, and sample for themselves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from random import Random
from statistics import fmean
from typing import Any

import torch

from grpo import base_model, changed
from pulse_swarm.config import presets
from pulse_swarm.config.settings import Exchange, GrpoSettings
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import SingleTurnEnvironment
from pulse_swarm.envs.groups import rewards_in
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.shards import sum_shards
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.spans import Spans
from pulse_swarm.train.backend import train_step
from pulse_swarm.train.device_backend import DeviceBackend

PROMPTS_PER_STEP = 8  # of all trainers together
SETTINGS = changed(presets.sums().settings, learning_rate=1e-5, held_out=48, eval_every=2, max_staleness=0)
ROWS = [
    Row(f"What is {a}{sign}{b}?", {"answer": str(answer)})
    for a, b in product(range(10), repeat=2)
    for sign, answer in (("+", a + b), ("-", a - b), ("*", a * b))
    if answer >= 0
]


@dataclass(frozen=True)
class Arm:
    exchange: Exchange
    trainers: int = 2
    local_momentum: bool = False
    lean: bool = False
    """Whether it has the product's optimizer state. Otherwise that is all FP32, and so no arm's result is due to it."""


class AdamWBackend(DeviceBackend):
    """The product's backend, with PyTorch's AdamW on plain FP32 master weights in place of its own."""

    def __init__(self, policy: Policy, layout: Layout, settings: GrpoSettings) -> None:
        super().__init__(policy, layout, settings)
        self.master, betas = torch.zeros(layout.size), (settings.adam_beta1, settings.adam_beta2)
        self._adamw = torch.optim.AdamW([self.master], settings.learning_rate, betas, weight_decay=0, fused=True)

    def start_from(self, theta: Spans, steps: int = 0) -> None:
        super().start_from(self.master.copy_(theta[:]), steps)

    def optimizer_step(self) -> bool:
        if totals := self.gradients.totals:
            gradient = self.parameters.read([totals[n] for n in sorted(totals)], slice(0, len(self.master)))
            self.master.grad = gradient.mul_(min(1.0, self._settings.max_grad_norm / (self.gradients.norm() + 1e-6)))
            self.gradients.clear()
            self._adamw.step()
            self._adamw.zero_grad()
            self.master_weights.load(self.master)
        return True


def train(arm: Arm, seed: int) -> Iterator[dict[str, Any]]:
    """Yields each round's figures. A seed gives all arms the same prompts, and all pairs of trainers the same noise."""
    prompts = PROMPTS_PER_STEP // arm.trainers
    settings = changed(SETTINGS, exchange=arm.exchange, local_momentum=arm.local_momentum, prompts_per_step=prompts)
    policy = Policy(base_model(), torch.device("cpu"), trainable=True)
    shared = SharedState(OnDisk(base_model()), settings)
    trainers = [
        (
            (DeviceBackend if arm.lean else AdamWBackend)(policy, shared.layout, settings.grpo),
            ErrorFeedback(shared.layout, settings),
        )
        for _ in range(arm.trainers)
    ]
    for _, feedback in trainers if not arm.lean else ():
        feedback.momentum = feedback.momentum.float()
    task, steps = SingleTurnEnvironment(base_model(), ROWS, settings, policy.stop_tokens), settings.swarm.inner_steps
    order = Random(seed).sample(task.training, settings.rounds * steps * PROMPTS_PER_STEP)

    def held_out_score(number: int) -> float | None:
        if number % settings.task.eval_every:
            return None
        policy.weights.load(shared.weights())
        job = task.held_out_job()
        return fmean(rewards_in(task.reward(task.held_out, job, sample(policy, job))))

    yield {"round": 0, "score": held_out_score(0), "reward": None, "bytes": 0}
    for done in range(settings.rounds):
        rewards, parts = [], []
        for slot, (backend, feedback) in enumerate(trainers):
            backend.start_from(shared.theta, done * steps)
            for step in range(done * steps, (done + 1) * steps):
                rows = order[step * PROMPTS_PER_STEP : (step + 1) * PROMPTS_PER_STEP][slot :: arm.trainers]
                job = task.training_job(rows, seed=Random(f"{seed}:{step}:{slot}").getrandbits(63))
                groups = task.reward(rows, job, sample(policy, job))
                train_step(backend, groups)
                rewards += rewards_in(groups)
            parts.append([sent.shard for sent in feedback.compress(shared.theta, backend.master)])
        shards = zip(zip(*parts, strict=True), shared.layout.shards, strict=True)
        sums = [sum_shards(of_shard, shared.theta[span], arm.exchange) for of_shard, span in shards]
        shared.apply(sums, arm.trainers * steps)
        yield {
            "round": done + 1,
            "score": held_out_score(done + 1),
            "reward": fmean(rewards),
            "bytes": _sent(parts, sums),
        }


def _sent(parts: list[list[bytes]], sums: list[bytes]) -> int:
    """As in a swarm: each shard's owner gets the others' parts, and sends them its sum."""
    trainers = range(len(parts))
    return sum(
        len(parts[other][shard]) + len(total)
        for shard, total in enumerate(sums)
        for other in trainers
        if other != shard % len(parts)
    )
