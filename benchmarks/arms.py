"""PULSELoCo without a network: the trainers of one run take turns in this process, and sample for themselves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from random import Random
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file

from grpo import base_model, changed
from pulse_swarm.config import presets
from pulse_swarm.config.settings import Exchange
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import SingleTurnEnvironment
from pulse_swarm.envs.groups import rewards_in
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.shards import sum_shards
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.policy import Policy
from pulse_swarm.train.backend import train_step
from pulse_swarm.train.single_device import SingleDeviceBackend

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


def train(arm: Arm, seed: int) -> Iterator[dict[str, Any]]:
    """Yields each round's figures. A seed gives all arms the same prompts, and all pairs of trainers the same noise."""
    prompts = PROMPTS_PER_STEP // arm.trainers
    settings = changed(SETTINGS, exchange=arm.exchange, local_momentum=arm.local_momentum, prompts_per_step=prompts)
    policy = Policy(base_model(), torch.device("cpu"), trainable=True)
    shared = SharedState(load_file(base_model() / "model.safetensors"), settings)
    trainers = [
        (SingleDeviceBackend(policy, shared.layout, settings.grpo), ErrorFeedback(shared.layout, settings))
        for _ in range(arm.trainers)
    ]
    task, steps = SingleTurnEnvironment(base_model(), ROWS, settings, policy.stop_tokens), settings.swarm.inner_steps
    order = Random(seed).sample(task.training, settings.rounds * steps * PROMPTS_PER_STEP)

    def held_out_score(number: int) -> float | None:
        if number % settings.task.eval_every:
            return None
        policy.load(shared.weights())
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
