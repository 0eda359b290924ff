"""Do more trainers reach a score sooner? Rounds are from real training, and a round's length is from the simulator.

The simulator has the costs and sizes that `exchange.py` has recorded for the demo's model.
"""

import math
import site
from functools import partial
from itertools import islice, pairwise
from statistics import fmean
from typing import Any

import records
from arms import Arm, on_every_core, train, tuned_rate

site.addsitedir(str(records.ROOT / "tests"))

TARGETS = {"sums": 0.6, "spell_backward": 0.25}
TRAINERS, INNER_STEPS, MAX_ROUNDS, FIRST_RATE = (1, 2, 4, 8), 2, 120, 6e-5
TUNING_SEED, SEEDS = 0, (1, 2, 3)
ARMS = {
    **{f"{count}": Arm(speeds=(1,) * count) for count in TRAINERS},
    **{
        f"{count}, {n} overlapped": Arm(speeds=(1,) * count, overlap=n / INNER_STEPS)
        for count in TRAINERS
        for n in (1, 2)
    },
    "8, averaged": Arm({"critical_trainers": 1.0}, speeds=(1,) * 8),
    "3": Arm(speeds=(1, 1, 1)),
    "3, one ten times as fast": Arm(speeds=(10, 1, 1)),
}
DELAY_SECONDS, SIMULATED_ROUNDS = 0.05, 12
# Bits a second, and a step's length in the demo's. Longer completions lengthen a step, and add nothing to its exchange.
CASES = {"20 Mbit/s": (20e6, 1), "100 Mbit/s": (100e6, 1), "20 Mbit/s, steps 10 times as long": (20e6, 10)}


def rounds_to_target(name: str, task: str, rate: float, seed: int) -> float:
    """Returns where the held-out score, drawn as a line from round to round, first reaches the task's target."""

    def measure() -> float:
        every = max(1, 4 // sum(ARMS[name].speeds))
        progress = train(ARMS[name], task, seed, learning_rate=rate, inner_steps=INNER_STEPS, eval_every=every)
        for before, after in pairwise(islice(progress, MAX_ROUNDS // every + 1)):
            if after.score >= TARGETS[task]:
                return round(after.round - every * (after.score - TARGETS[task]) / (after.score - before.score), 1)
        return math.inf

    rounds: float = records.once(f"volunteers-{name}-{task}-{rate}-{seed}", measure)
    print(f"{name}, {task}, seed {seed}, at {rate:g}: {rounds} rounds", flush=True)
    return rounds


def rate_for_one_trainer(task: str) -> float:
    return tuned_rate(lambda rate: -rounds_to_target("1", task, rate, TUNING_SEED), FIRST_RATE)


def measure_rounds() -> dict[str, Any]:
    """Every arm has the rate that is best for one trainer, since a run's rate does not change as volunteers come."""
    with on_every_core() as pool:
        rates = dict(zip(TARGETS, pool.map(rate_for_one_trainer, TARGETS), strict=True))
        runs = {
            task: {name: pool.map(partial(rounds_to_target, name, task, rate), SEEDS) for name in ARMS}
            for task, rate in rates.items()
        }
        return {
            task: {"target": TARGETS[task], "rate": rates[task], "rounds": {n: list(r) for n, r in arms.items()}}
            for task, arms in runs.items()
        }


def simulated_round(count: int, bits_per_second: float, step_factor: float) -> dict[str, Any]:
    """Sums, patches and their costs are taken to grow with each doubling as the sums do from one trainer to two."""
    from simulator.links import LinkedWorld, RoundBytes, busy_shares

    record = records.load("exchange")
    cost = record[records.DEFAULT_EXCHANGE]
    growth = (cost["sums"] / cost["contribution"]) ** math.log2(count / 2)
    sizes = RoundBytes(cost["contribution"], growth * cost["sums"], growth * cost["patch"])
    settings = {"inner_steps": INNER_STEPS, "shards": 8, "grace_seconds": 30.0, "max_steps_factor": 1}
    with LinkedWorld(bits_per_second, DELAY_SECONDS, sizes, min_trainers=count, **settings) as world:
        world.job_seconds |= records.simulated_jobs(cost, step_factor * record["step"], count, growth)
        world.start(world.bootstrap)
        trainers = world.add("trainer", count)
        world.add("rollout", count)
        world.reach(3, [world.bootstrap], seconds=1e4)
        shares, seconds = busy_shares(world, trainers, SIMULATED_ROUNDS)
        steps = (step for host in trainers for step in world.story_of(host, "step") if step["round"] > 3)
        overlapped = round(INNER_STEPS * fmean(step["overlapped"] for step in steps))
    return {"seconds": round(seconds / SIMULATED_ROUNDS, 2), "busy": round(fmean(shares), 3), "overlapped": overlapped}


if __name__ == "__main__":
    results = measure_rounds()
    simulated = {name: {count: simulated_round(count, *case) for count in TRAINERS} for name, case in CASES.items()}
    records.save("volunteers", results | {"simulated": simulated})
