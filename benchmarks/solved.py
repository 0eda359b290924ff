"""Does a run keep a task once it has solved it? The tiny demo's task, for many rounds, at the tiny demo's high rate."""

from itertools import islice

from arms import Arm, on_every_core, train
from pulse_swarm.config import presets
from small_models import TINY
from timing import print_table

ARMS = {
    "The default": Arm(),
    "The default, overlapped": Arm(overlap=1.0),
    "A constant rate, overlapped": Arm({"anneal_below": 0.0}, overlap=1.0),
}
SEEDS, ROUNDS, SOLVED_BY, INNER_STEPS = (1, 2, 3), 60, 15, 8


def scores(name: str, seed: int) -> list[float]:
    """Returns the held-out score of each round from `SOLVED_BY` on."""
    tiny = presets.successor().settings
    recipe = tiny.grpo.model_dump(exclude_unset=True) | {"require_stop": False, "eval_every": 1}
    progress = train(ARMS[name], TINY, seed, inner_steps=INNER_STEPS, **recipe)
    return [each.score for each in islice(progress, SOLVED_BY, ROUNDS + 1)]


if __name__ == "__main__":
    with on_every_core([TINY]) as pool:
        jobs = {name: [pool.submit(scores, name, seed) for seed in SEEDS] for name in ARMS}
        rows = [
            [name, *(", ".join(f"{pick(job.result()):.2f}" for job in runs) for pick in (min, lambda s: s[-1]))]
            for name, runs in jobs.items()
        ]
    print_table(["Each seed's score", f"The lowest from round {SOLVED_BY} on", f"At round {ROUNDS}"], rows)
