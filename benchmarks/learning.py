"""Do a sparse exchange and a lean optimizer learn as well as dense FP32? Six arms, with three seeds each."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import psutil
import torch

import records
from arms import Arm, train
from grpo import base_model

ARMS = {
    "packed": Arm("packed"),
    "dense": Arm("dense"),
    "local momentum": Arm("packed", local_momentum=True),
    "exact": Arm("exact"),
    "alone": Arm("packed", trainers=1),
    "lean": Arm("packed", local_momentum=True, lean=True),
}
SEEDS = range(3)
BYTES_PER_RUN = 10e9


def run(name: str, seed: int) -> list[dict[str, Any]]:
    def measure() -> list[dict[str, Any]]:
        torch.set_num_threads(1)
        rounds = []
        for figures in train(ARMS[name], seed):
            print(f"{name}, seed {seed}: {figures}", flush=True)
            rounds.append(figures)
        return rounds

    return records.once(f"learning-{name}-{seed}", measure)


def main() -> None:
    base_model()
    at_once = max(1, min(psutil.cpu_count() or 1, int(psutil.virtual_memory().available / BYTES_PER_RUN)))
    with ProcessPoolExecutor(at_once, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {(name, seed): pool.submit(run, name, seed) for seed in SEEDS for name in ARMS}
        records.save("learning", {name: [runs[name, seed].result() for seed in SEEDS] for name in ARMS})


if __name__ == "__main__":
    main()
