"""An experiment's measurements. Those behind the docs are in the repository, and running it again replaces them."""

import json
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from pulse_swarm.atomic import write_file

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "runs" / "benchmarks"
PARTS = CACHE / "parts"
WARM_UP_ROUNDS = 2  # a trainer has to see an exchange before it decides to overlap the next
DEFAULT_EXCHANGE = "Now, the default rule, overlapped"


def once(name: str, measure: Callable[[], Any]) -> Any:
    """One part of an experiment, so that an interrupted one resumes. `name` begins with the experiment's."""
    path = PARTS / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps(measure()).encode())
    return json.loads(path.read_text())


def save(experiment: str, results: dict[str, Any]) -> None:
    """Ends the experiment, so that the next one measures again."""
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    file_of(experiment).parent.mkdir(exist_ok=True)
    file_of(experiment).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for part in PARTS.glob(f"{experiment}-*"):
        part.unlink()


def load(experiment: str) -> Any:
    return json.loads(file_of(experiment).read_text())


def file_of(experiment: str) -> Path:
    return ROOT / "docs" / "experiments" / f"{experiment}.json"


def steady_links() -> dict[str, Any]:
    """Each case's runs in the `links` record, without the rounds that warm up."""
    return {case: [marks[WARM_UP_ROUNDS:] for marks in runs] for case, runs in load("links").items()}


def simulated_jobs(cost: dict[str, float], step: float, trainers: int, growth: float = 1.0) -> dict[str, float]:
    """The simulator's seconds for each job, from a row of the `exchange` record. Rollout nodes keep up."""
    return {
        "step": step,
        "decode": step / 100,
        "contribute": cost["compress"],
        "reduce": growth * cost["reduce"] / 4,  # two trainers have four shards each
        "check_sums": growth * cost["check"] * (trainers > 1),
        "preview": growth * cost["hashes and patch"],
        "verify": growth * cost["check"] * (trainers > 1),
        "adopt": growth * cost["apply and restart"] / 2,
        "go_ahead": cost["apply and restart"] / 2,
    }


def bytes_a_round(marks: Any) -> dict[str, tuple[float, float]]:
    """Up and down for each role, from one run of the `links` record."""
    before, after, rounds = marks[0]["bytes"], marks[-1]["bytes"], len(marks) - 1

    def mean(role: str, way: int) -> float:
        return fmean(after[site][way] - before[site][way] for site in after if site.startswith(role)) / rounds

    return {role: (mean(role, 0), mean(role, 1)) for role in ("trainer", "rollout", "bootstrap")}
