"""What does the gate cost where it holds most entries back, as for real models? Small models need a low rate."""

from itertools import islice
from statistics import fmean

from arms import Arm, on_every_core, train
from learning import EVAL_EVERY, ROUNDS, SEEDS, final_score
from small_models import TASKS
from timing import print_table

RATE, INNER_STEPS = 4e-6, 8
# AdamW has both trainers' samples, and twice the rate, since their steps nearly add up.
ARMS = {
    "The default": (Arm(), RATE),
    "The same without the gate": (Arm({"exchange": "dense"}), RATE),
    "AdamW": (Arm(is_swarm=False), 2 * RATE),
}


def score_and_share_sent(name: str, task: str, seed: int) -> tuple[float, float]:
    arm, rate = ARMS[name]
    progress = train(arm, task, seed, learning_rate=rate, inner_steps=INNER_STEPS, eval_every=EVAL_EVERY)
    curve = list(islice(progress, 1, ROUNDS // EVAL_EVERY + 1))
    return final_score(curve), fmean(each.sent for each in curve)


def cell(results: list[tuple[float, float]]) -> str:
    scores, sent = zip(*results, strict=True)
    return f"{fmean(scores):.2f} ({min(scores):.2f}-{max(scores):.2f})" + f", {fmean(sent):.0%}" * any(sent)


if __name__ == "__main__":
    with on_every_core() as pool:
        jobs = {
            name: [[pool.submit(score_and_share_sent, name, task, seed) for seed in SEEDS] for task in TASKS]
            for name in ARMS
        }
        rows = [[name, *(cell([job.result() for job in runs]) for runs in tasks)] for name, tasks in jobs.items()]
    print_table(["Score (range), entries sent", *TASKS], rows)
