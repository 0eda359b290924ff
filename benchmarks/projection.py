"""Larger models on paper: the bytes and seconds that exchange.py measured for each weight, scaled up and simulated."""

import math
import site
from statistics import fmean

import records
from pulse_swarm.config.presets import DEMO_SHAPE
from pulse_swarm.config.resources import TYPICAL_PROMPT_TOKENS
from pulse_swarm.config.settings import Settings
from pulse_swarm.monitor.format import size
from timing import print_table

site.addsitedir(str(records.ROOT / "tests"))

from simulator.links import LinkedWorld, RoundBytes, busy_shares

MODELS = {"1.5B": 1.5e9, "7B": 7e9}
LINKS = {"20 Mbit/s": 20e6, "100 Mbit/s": 100e6, "no limit": math.inf}
TRAINERS, ROUNDS, DELAY_SECONDS = 2, 6, 0.05
# Assumed of a volunteer's machine.
GPU_FLOPS = 50e12
CORES = 8


def simulated(rate: float, sizes: RoundBytes, jobs: dict[str, float], **changes: float) -> str:
    """Returns the share of the time that trainers are in inner steps, and a round's length."""
    rules = Settings().swarm.model_dump(include={"inner_steps", "shards", "grace_seconds"})
    with LinkedWorld(rate, DELAY_SECONDS, sizes, min_trainers=TRAINERS, **rules, **changes) as world:
        world.job_seconds |= jobs
        world.start(world.bootstrap)
        trainers = world.add("trainer", TRAINERS)
        world.add("rollout", TRAINERS)
        world.reach(3, [world.bootstrap], seconds=1e5)
        shares, seconds = busy_shares(world, trainers, ROUNDS)
    return f"{fmean(shares):.0%} of {_time(seconds / ROUNDS)}"


def column(parameters: float) -> dict[str, str]:
    scale, grpo = parameters / DEMO_SHAPE.parameters, Settings().grpo
    cost = {name: scale * value for name, value in records.load("exchange")[records.DEFAULT_EXCHANGE].items()}
    sizes = RoundBytes(*map(cost.pop, RoundBytes._fields))
    tokens = grpo.prompts_per_step * (TYPICAL_PROMPT_TOKENS + grpo.num_generations * grpo.max_completion_length)
    step = 6 * parameters * tokens / GPU_FLOPS
    jobs = records.simulated_jobs({part: seconds / CORES for part, seconds in cost.items()}, step, TRAINERS)
    found = {
        "A contribution, the sums and the patch": ", ".join(map(size, sizes)),
        "A round's inner steps": _time(step * Settings().swarm.inner_steps),
        "Coding, checking and the outer step": _time(sum(cost.values()) / CORES),
    }
    for name, rate in LINKS.items():
        found[f"Training's share of a round, {name}"] = simulated(rate, sizes, jobs)
        found[f"The same without overlap, {name}"] = simulated(rate, sizes, jobs, overlap_above=1.0)
    found["One dense FP32 exchange at 20 Mbit/s"] = _time(32 * parameters / LINKS["20 Mbit/s"])
    found["Fetching the base model at 20 Mbit/s"] = _time(16 * parameters / LINKS["20 Mbit/s"])
    return found


def _time(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 600 else f"{seconds / 60:.0f} min"


if __name__ == "__main__":
    columns = [column(parameters) for parameters in MODELS.values()]
    print_table(["Projected", *MODELS], ([what, *(found[what] for found in columns)] for what in columns[0]))
