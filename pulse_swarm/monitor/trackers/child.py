"""The process that talks to one tracker, so that its crash or hang costs a node nothing.

It reads a JSON list of entries from each line of its input, and answers with a line once it has logged them.
"""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

STEP = "train/global_step"

Scalars = dict[str, float]
Log = Callable[[list[Scalars]], None]


@contextmanager
def tensorboard(folder: Path, _run: dict[str, Any]) -> Iterator[Log]:
    from tensorboard.summary import Writer

    writer = Writer(str(folder))

    def log(entries: list[Scalars]) -> None:
        for entry in entries:
            step = int(entry.pop(STEP))
            for name, value in entry.items():
                writer.add_scalar(name, float(value), step)
        writer.flush()

    yield log
    writer.close()


@contextmanager
def wandb(folder: Path, run: dict[str, Any]) -> Iterator[Log]:
    os.environ.setdefault("WANDB_PROJECT", "pulse-swarm")
    os.environ.setdefault("WANDB_NAME", run["settings"]["name"])
    os.environ.setdefault("WANDB_RUN_ID", run["id"])
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    settings = wandb.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True, x_disable_stats=True)
    with wandb.init(dir=folder.parent, config=run["settings"], resume="allow", settings=settings) as tracked:
        tracked.define_metric("*", step_metric=STEP)

        def log(entries: list[Scalars]) -> None:
            for entry in entries:
                tracked.log(entry)

        yield log


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # it ends when its input does, having logged the last round
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints is no answer
    folder = Path(sys.argv[1])
    with {"tensorboard": tensorboard, "wandb": wandb}[folder.name](folder, json.loads(input())) as log:
        for line in sys.stdin:
            log(json.loads(line))
            print(file=answers, flush=True)


if __name__ == "__main__":
    main()
