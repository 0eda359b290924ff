"""Programs a second in the sandbox, beside unconfined `subprocess.run`, and how far grading overlaps training."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from pulse_swarm.config.new_run import create_run
from pulse_swarm.monitor.events import EventReader
from pulse_swarm.rewards import code_tests, run_python
from timing import print_machine, print_table, race

PROGRAMS = 200
CORES = os.cpu_count() or 1
ASSERTS = ["assert f([1, 2, 3]) == 14", "assert f([]) == 0", "assert f([-4]) == 16"]
SLOW_TESTS = ["import time; time.sleep(0.08)", "assert True"]


def throughput() -> None:
    print_machine()
    rows = []
    for label, imports in (
        ("No imports", ""),
        ("Importing `re`, `typing` and `collections`", "import re, typing, collections\n"),
    ):
        sources = [f"{imports}def f(xs):\n    return sum(x * x for x in xs)  # {n}\n" for n in range(PROGRAMS)]
        scripts = [source + "\n".join(ASSERTS) for source in sources]

        def on_all_cores(passes, scripts=scripts) -> None:
            with ThreadPoolExecutor(CORES) as pool:
                assert all(pool.map(passes, scripts))

        def graded(sources=sources) -> None:
            assert all(code_tests(sources, [ASSERTS] * PROGRAMS))

        seconds = race(
            {
                "plain": lambda: on_all_cores(
                    lambda s: not subprocess.run([sys.executable, "-c", s], capture_output=True).returncode
                ),
                "run_python": lambda: on_all_cores(lambda s: not run_python(s).returncode),
                "code_tests": graded,
            },
            turns=5,
        )
        rows.append([label, *(f"{PROGRAMS / each:.0f} ({seconds['plain'] / each:.2f}x)" for each in seconds.values())])
    print_table(["Programs a second", "`subprocess.run`", "`run_python`", "`code_tests`"], rows)


def step_seconds(rewards: list[str]) -> float:
    """Returns the median time of a step in a real swarm, whose tiny model has long prompts so that training counts."""
    with tempfile.TemporaryDirectory() as scratch:
        path = create_run(folder := Path(scratch), tiny=True, rounds=8).path
        prompts = (" ".join("0123456789"[a] * 300 + f"{b}{c}") for a, b, c in product(range(10), repeat=3))
        rows = ({"prompt": prompt, "answer": prompt[-1], "tests": SLOW_TESTS} for prompt in prompts)
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        text = path.read_text().replace('["math_answer"]', json.dumps(rewards)).replace("0.003", "1e-6")
        path.write_text(text.replace("held_out = 64", "held_out = 0"))
        flags = "--run", path, "--trainers", "1", "--rollouts", "1", "--out", folder / "out"
        subprocess.run([sys.executable, "-m", "pulse_swarm", "demo", *flags], check=True, capture_output=True)
        events = EventReader(folder / "out" / "trainer-1" / "events.jsonl").new_events()
        return median(event["seconds"] for event in events if event["event"] == "step" and event["round"] > 2)


def overlap() -> None:
    replies = list("0123456789")  # which are all that the tiny model writes, and are programs
    grading = race({"": lambda: code_tests(replies, [SLOW_TESTS] * len(replies))}, turns=5)[""]
    alone, both = step_seconds(["math_answer"]), step_seconds(["math_answer", "code_tests"])
    print_table(
        ["Seconds: a step without `code_tests`", "Its grading alone", "A step with it"],
        [[f"{s:.2f}" for s in (alone, grading, both)]],
    )


if __name__ == "__main__":
    throughput()
    overlap()
