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
    """The `links` record without the first of several rounds, which warms up and scores the base model."""
    return {case: marks[len(marks) > 2 :] for case, marks in load("links").items()}


def bytes_a_round(marks: Any) -> dict[str, tuple[float, float]]:
    """Up and down for each role, from one case of the `links` record."""
    before, after, rounds = marks[0]["bytes"], marks[-1]["bytes"], len(marks) - 1

    def mean(role: str, way: int) -> float:
        return fmean(after[site][way] - before[site][way] for site in after if site.startswith(role)) / rounds

    return {role: (mean(role, 0), mean(role, 1)) for role in ("trainer", "rollout", "bootstrap")}
