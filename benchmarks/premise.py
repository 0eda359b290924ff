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
    layout, theta = grpo.start()
    trainer = grpo.Trainer(layout, Share(0, 1), grpo.changed(grpo.SETTINGS, learning_rate=learning_rate))
    trainer.backend.start_from(theta)
    old, steps = theta.bfloat16(), []
    publishers = {codec: Publisher(layout.views(old), codec=codec) for codec in ("compact", "fast")}
    for _ in range(STEPS):
        trainer.step()
        new = trainer.backend.master.bfloat16()
        changed = int((old.view(torch.int16) != new.view(torch.int16)).count_nonzero())
        sizes = {codec: len(publisher.publish(layout.views(new))) for codec, publisher in publishers.items()}
        steps.append({"changed": changed / layout.size, **{codec: new.nbytes / size for codec, size in sizes.items()}})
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
