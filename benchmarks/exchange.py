"""CPU seconds of a round's exchange on the demo, beside the first release. It needs this repository's history.

Both replay the same real inner steps of two trainers, on one thread.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from rich.progress import track
from safetensors.torch import save_file

import grpo
import records
from pulse_swarm.atomic import staged_folder
from pulse_swarm.config import presets
from pulse_swarm.envs.datasets.rows import format_rows
from pulse_swarm.envs.environment import Share
from pulse_swarm.train.backend import train_step
from records import CACHE
from release import release_path
from timing import print_machine, print_table, race

TRAINERS, ROUNDS = 2, 5
DEMO = presets.sums()
RULES = {
    "no momentum": "local_momentum = true\nouter_momentum = 0.0\nouter_learning_rate = 1.0\n",
    "the paper's rule": "local_momentum = false\n",
}
AS_THE_RELEASE = "critical_trainers = 1"  # it knows only the mean, which makes smaller patches than the default


def recorded_steps() -> Path:
    """Returns a folder with how far each trainer's steps move the weights in each round. It is made once, and kept."""
    if not (CACHE / "rounds").exists():
        with staged_folder(CACHE / "rounds") as staged:
            for slot in range(TRAINERS):
                trainer = grpo.Trainer(Share(slot, TRAINERS), DEMO.settings)
                for number in track(range(ROUNDS), "GRPO rounds"):
                    before = trainer.backend.master[:]
                    for _ in range(DEMO.settings.swarm.inner_steps):
                        trainer.step()
                    moved = trainer.backend.master[:].sub_(before).bfloat16()
                    save_file({"moved": moved}, staged / f"{number}-{slot}.safetensors")
    return CACHE / "rounds"


def step_seconds() -> float:
    """Returns how long one of the demo's inner steps takes on one thread, without sampling."""
    torch.set_num_threads(1)
    trainer = grpo.Trainer(Share(0, TRAINERS), DEMO.settings)
    groups = trainer.batch()
    return round(race({"step": partial(train_step, trainer.backend, groups)}, 3)["step"], 2)


def turn(version: str, rule: str, variables: dict[str, str]) -> dict[str, float]:
    """Returns a trainer's seconds in each part of a round, and its bytes. The first round is left out: it compiles."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("data.jsonl").write_text(format_rows(DEMO.rows))
        recipe = f"learning_rate = {DEMO.settings.grpo.learning_rate}\n[swarm]\ninner_steps = 2\n{rule}"
        (folder / "run.toml").write_text(f'model = "{grpo.base_model()}"\ndata = "data.jsonl"\n[grpo]\n{recipe}\n')
        command = [sys.executable, Path(__file__).with_name("exchange_turn.py"), version, folder, recorded_steps()]
        subprocess.run(command, env=os.environ | variables | {"OMP_NUM_THREADS": "1"}, check=True)
        rounds = json.loads((folder / "result.json").read_text())[1:]
    return {part: round(fmean(each[part] for each in rounds), 3) for part in rounds[0]}


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        released = {"PYTHONPATH": release_path(Path(name))}
        versions = ("0.1.0", "release", "", released), ("Now", "present", AS_THE_RELEASE, {})
        results = {
            f"{label}, {rule}": turn(version, RULES[rule] + more, variables)
            for rule in RULES
            for label, version, more, variables in versions
        }
    results[records.DEFAULT_EXCHANGE] = turn("overlapped", "", {})
    records.save("exchange", results | {"step": step_seconds()})
    rows = []
    for label, parts in results.items():
        size, *_ = (parts.pop(name) for name in ("contribution", "sums", "patch"))
        rows.append([label, f"{size / 1e6:.1f}", *(f"{s:.2f}" for s in (*parts.values(), sum(parts.values())))])
    print_table(["A trainer's CPU seconds", "MB sent", *parts, "all"], rows)


if __name__ == "__main__":
    main()
