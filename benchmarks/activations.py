"""The resident memory of one step on a toy model, by the length of its two completions. Needs Linux."""

import multiprocessing
import os
from pathlib import Path

import torch

from loading import memory
from pulse_swarm.config.resources import MemoryPlan
from pulse_swarm.config.settings import GrpoSettings, Settings
from pulse_swarm.train.backend import train_step
from shapes import needs_of, random_backend, random_groups
from timing import print_machine, print_table

LENGTHS = 1024, 4096, 8192, 16384


def measure(length: int) -> tuple[float, float]:
    """Returns the peak above what the process held before, and the estimate of it."""
    plan = MemoryPlan(tokens=length, samples=1)
    short, long = (GrpoSettings(prompts_per_step=1, num_generations=2, max_completion_length=n) for n in (8, length))
    train_step(backend := random_backend("tiny", torch.device("cpu"), plan, bf16=False), random_groups(short))
    groups = random_groups(long)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = memory("VmRSS")
    train_step(backend, groups)
    return memory("VmHWM") - before, needs_of("tiny", Settings(grpo=long), bf16=False).training_bytes(plan)


if __name__ == "__main__":
    print_machine()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 16)  # so that a freed tensor is not resident
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [[f"{n:,}", *(f"{size / 1e6:.0f}" for size in pool.apply(measure, (n,)))] for n in LENGTHS]
    print_table(["Tokens in a completion", "Peak MB", "Estimated"], rows)
