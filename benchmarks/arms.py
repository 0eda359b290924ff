"""A run without a network: its trainers take turns in this process, with the product's parts, on a small model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from multiprocessing import get_context
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import psutil
import torch

from grpo import changed
from pulse_kernels import Sparse, sparse_sum
from pulse_swarm.config.settings import GrpoSettings, Settings
from pulse_swarm.envs.environment import SingleTurnEnvironment
from pulse_swarm.envs.groups import Group, rewards_in
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.rules import gate_rule
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.train.backend import OptimizerStep, train_step
from pulse_swarm.train.device_backend import DeviceBackend
from small_models import TASKS, rows_of, small_model

CPU = torch.device("cpu")
SETTINGS = changed(
    Settings(),
    reward_funcs=["exact_match"],
    held_out=128,
    num_generations_eval=2,
    max_completion_length=6,
    prompts_per_step=4,
    shards=1,
)


@dataclass(frozen=True)
class Arm:
    """A way to train: the settings that it changes, and its trainers."""

    changes: dict[str, object] = field(default_factory=dict)
    speeds: tuple[int, ...] = (1, 1)
    """For each trainer, its steps in a round, as a multiple of `inner_steps`."""
    overlap: float = 0.0
    """The share of each round's steps that come before the last round's commit."""
    is_swarm: bool = True
    """Otherwise it is one on-policy AdamW that has all the trainers' samples."""


class Progress(NamedTuple):
    """The held-out score after a round, and the share of all entries that its mean contribution had."""

    round: int
    score: float
    sent: float = 0.0


class AdamWBackend(DeviceBackend):
    """The product's backend, with PyTorch's AdamW on plain FP32 master weights in place of its own."""

    def __init__(self, policy: Policy, layout: Layout, settings: GrpoSettings) -> None:
        super().__init__(policy, layout, settings)
        self.master, betas = self.master[:].clone(), (settings.adam_beta1, settings.adam_beta2)
        self._adamw = torch.optim.AdamW([self.master], settings.learning_rate, betas, weight_decay=0, fused=True)

    def optimizer_step(self, schedule: float = 1.0) -> OptimizerStep:
        if totals := self.gradients.totals:
            gradient = self.parameters.read([totals[n] for n in sorted(totals)], slice(0, len(self.master)))
            self.master.grad = gradient.mul_(min(1.0, self._settings.max_grad_norm / (self.gradients.norm() + 1e-6)))
            self.gradients.clear()
            self._adamw.step()
            self._adamw.zero_grad()
            self.master_weights.load(self.master)
        return OptimizerStep()


class Sampler:
    """Samples and rewards groups. A seed gives every arm the same prompts in the same order."""

    def __init__(self, task: str, settings: Settings, seed: int, policy: Policy) -> None:
        self.policy, self._random = policy, Random(seed)
        self._noise = Random(f"noise {seed}")
        self._task = SingleTurnEnvironment(small_model(task), rows_of(task), settings, policy.stop_tokens)

    def groups(self, prompts: int) -> list[Group]:
        rows = self._random.choices(self._task.training, k=prompts)
        job = self._task.training_job(rows, self._noise.getrandbits(63))
        return self._task.reward(rows, job, sample(self.policy, job))

    def held_out_score(self) -> float:
        job = self._task.held_out_job()
        return fmean(rewards_in(self._task.reward(self._task.held_out, job, sample(self.policy, job))))

    def close(self) -> None:
        self._task.close()


def tuned_rate(quality: Callable[[float], float], rate: float) -> float:
    """Doubles or halves a learning rate until both of its neighbours have a lower quality."""
    while (best := max((rate, rate * 2, rate / 2), key=quality)) != rate:
        rate = best
    return rate


def on_every_core(tasks: Iterable[str] = TASKS) -> ProcessPoolExecutor:
    """Returns a pool for runs, with one thread each, once their base models are made."""
    for task in tasks:
        small_model(task)
    return ProcessPoolExecutor(psutil.cpu_count(), get_context("spawn"), torch.set_num_threads, (1,))


def train(arm: Arm, task: str, seed: int, **changes: Any) -> Iterator[Progress]:
    """Yields the progress at round 0 and at every `eval_every` rounds, without end."""
    settings = changed(SETTINGS, **arm.changes | changes)
    policy = Policy(small_model(task), CPU, trainable=True)
    sampling = Policy(small_model(task), CPU, trainable=False) if arm.is_swarm else policy
    with closing(Sampler(task, settings, seed, sampling)) as sampler:
        yield Progress(0, sampler.held_out_score())
        shared = SharedState(OnDisk(small_model(task)), settings)
        rounds = (_swarm_rounds if arm.is_swarm else _adamw_rounds)(arm, settings, policy, shared, sampler)
        for number, sent in enumerate(rounds, 1):
            if number % settings.task.eval_every == 0:
                yield Progress(number, sampler.held_out_score(), sent)


def _adamw_rounds(
    arm: Arm, settings: Settings, policy: Policy, shared: SharedState, sampler: Sampler
) -> Iterator[float]:
    backend = AdamWBackend(policy, shared.layout, settings.grpo)
    while True:
        for _ in range(settings.swarm.inner_steps):
            train_step(backend, sampler.groups(sum(arm.speeds) * settings.grpo.prompts_per_step))
        yield 0.0


def _swarm_rounds(
    arm: Arm, settings: Settings, policy: Policy, shared: SharedState, sampler: Sampler
) -> Iterator[float]:
    """Trains on samples of the latest commit, as rollout nodes make them. They are requested one step ahead."""
    size = settings.grpo.prompts_per_step
    steps = [speed * settings.swarm.inner_steps for speed in arm.speeds]
    backends = [DeviceBackend(policy, shared.layout, settings.grpo) for _ in steps]
    feedbacks = [ErrorFeedback(shared.layout, settings) for _ in steps]
    early = [round(arm.overlap * own) for own in steps]
    queues = [deque(sampler.groups(size * (1 + ahead))) for ahead in early]
    origins, stale_steps = [shared.theta.clone() for _ in steps], 0
    while True:
        parts: list[Sparse] = []
        for own, ahead, backend, feedback, queue, origin in zip(
            steps, early, backends, feedbacks, queues, origins, strict=True
        ):
            queue.extend(sampler.groups(size * own))
            backend.start_from(origin if ahead else shared.theta)
            for step in range(1, own + 1):
                train_step(backend, [queue.popleft() for _ in range(size)])
                if step == ahead:
                    backend.shift(0, len(origin), shared.theta - origin)
            parts += feedback.compress(shared.theta, backend.master, own)
            if ahead:
                origin.copy_(shared.theta)[parts[-1].indices] -= parts[-1].values * (gate_rule(settings).quantum or 1)
        shared.apply([sparse_sum(parts, len(shared.theta))], steps, stale_steps=stale_steps)
        stale_steps = sum(early)
        sampler.policy.weights.load(shared.weights())
        yield fmean(len(part.indices) for part in parts) / len(shared.theta)
