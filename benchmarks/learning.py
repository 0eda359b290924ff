"""Which outer rule learns best? Each arm's learning rate is tuned on one seed, and the arm is judged on others."""

from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import records
from arms import Arm, on_every_core, train, tuned_rate
from small_models import TASKS

NESTEROV = {"outer_learning_rate": 0.7, "outer_momentum": 0.9}
PUBLISHED = NESTEROV | {"local_momentum": False, "critical_trainers": 1.0}
ARMS = {
    "AdamW": Arm(is_swarm=False),
    "no momentum": Arm(),
    "local momentum": Arm(NESTEROV | {"local_momentum": True}),
    "the paper's rule": Arm(PUBLISHED),
    "dense DiLoCo": Arm(PUBLISHED | {"exchange": "dense"}),
}
# Where each arm's tuning begins at 2 inner steps. With more, it begins at half of that.
FIRST_RATES = {"AdamW": 1.2e-4, "no momentum": 6e-5, "local momentum": 1.5e-5}
OTHER_FIRST_RATE = 3e-5
CASES = [(task, inner_steps) for inner_steps in (2, 8) for task in TASKS]
ROUNDS, EVAL_EVERY, LAST_SCORES = 30, 3, 3
TUNING_SEED, SEEDS = 0, (1, 2, 3)


def final_score(curve: list[Any]) -> float:
    return fmean(score for _, score, _ in curve[-LAST_SCORES:])


def tune_and_judge(name: str, arm: Arm, task: str, inner_steps: int, first_rate: float) -> dict[str, Any]:
    def curve(rate: float, seed: int) -> list[Any]:
        progress = train(arm, task, seed, learning_rate=rate, inner_steps=inner_steps, eval_every=EVAL_EVERY)
        rounded = ([round(figure, 4) for figure in each] for each in islice(progress, ROUNDS // EVAL_EVERY + 1))
        return records.once(f"learning-{name}-{task}-{inner_steps}-{rate}-{seed}", partial(list, rounded))

    tried: dict[float, float] = {}
    rate = tuned_rate(lambda rate: tried.setdefault(rate, final_score(curve(rate, TUNING_SEED))), first_rate)
    curves = [curve(rate, seed) for seed in SEEDS]
    scores = [round(final_score(each), 3) for each in curves]
    print(f"{name}, {task}, H = {inner_steps}: {scores} at {rate:g}, {curves[0][-1][2]:.0%} sent", flush=True)
    return {"rate": rate, "tried": sorted((each, round(score, 4)) for each, score in tried.items()), "curves": curves}


def main() -> None:
    with on_every_core() as pool:

        def submit(name: str, arm: Arm, first_rate: float) -> list[Any]:
            return [pool.submit(tune_and_judge, name, arm, *case, first_rate / (1 + (case[1] > 2))) for case in CASES]

        jobs = {name: submit(name, arm, FIRST_RATES.get(name, OTHER_FIRST_RATE)) for name, arm in ARMS.items()}
        sparse = [name for name, arm in ARMS.items() if arm.is_swarm and "exchange" not in arm.changes]
        best = max(sparse, key=lambda name: sum(max(s for _, s in job.result()["tried"]) for job in jobs[name]))
        name, first_rate = f"{best}, overlapped", FIRST_RATES.get(best, OTHER_FIRST_RATE)
        jobs[name] = submit(name, replace(ARMS[best], overlap=1.0), first_rate)
        results = {
            f"{task}, H = {inner_steps}": {name: each[number].result() for name, each in jobs.items()}
            for number, (task, inner_steps) in enumerate(CASES)
        }
    records.save("learning", results)


if __name__ == "__main__":
    main()
