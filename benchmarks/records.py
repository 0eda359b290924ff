"""An experiment's measurements. Those behind the docs are in the repository, and running it again replaces them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pulse_swarm.atomic import write_file

ROOT = Path(__file__).parents[1]
CACHE = ROOT / "runs" / "benchmarks"


def once(name: str, measure: Callable[[], Any]) -> Any:
    """One part of an experiment, so that an interrupted one resumes. Delete runs/benchmarks to start afresh."""
    path = CACHE / "parts" / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps(measure()).encode())
    return json.loads(path.read_text())


def save(experiment: str, results: dict[str, Any]) -> None:
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    _file(experiment).parent.mkdir(exist_ok=True)
    _file(experiment).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(experiment: str) -> Any:
    return json.loads(_file(experiment).read_text())


def _file(experiment: str) -> Path:
    return ROOT / "docs" / "experiments" / f"{experiment}.json"
