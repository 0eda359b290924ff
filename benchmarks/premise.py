"""The paper's premise: how few BF16 weights a GRPO step changes, and how small its patch is."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

import grpo
import records
from pulse_swarm import Publisher
from pulse_swarm.envs.environment import Share

LEARNING_RATES = 1e-6, 3e-6, 2e-5
STEPS = 24


def steps_at(learning_rate: float) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    trainer = grpo.Trainer(Share(0, 1), grpo.changed(grpo.SETTINGS, learning_rate=learning_rate))
    old, steps, size = trainer.weights(), [], len(trainer.backend.master)
    publishers = {codec: Publisher(old, codec=codec) for codec in ("compact", "fast")}
    for _ in range(STEPS):
        trainer.step()
        new = trainer.weights()
        changed = sum(int((old[name].view(torch.int16) != new[name].view(torch.int16)).sum()) for name in new)
        ratios = {codec: 2 * size / len(publisher.publish(new)) for codec, publisher in publishers.items()}
        steps.append({"changed": changed / size, **ratios})
        print(learning_rate, steps[-1], flush=True)
        old = new
    return steps


def run(learning_rate: float) -> list[dict[str, Any]]:
    return records.once(f"premise-{learning_rate:g}", lambda: steps_at(learning_rate))


def main() -> None:
    grpo.base_model()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        records.save(
            "premise", dict(zip(map("{:g}".format, LEARNING_RATES), pool.map(run, LEARNING_RATES), strict=True))
        )


if __name__ == "__main__":
    main()
