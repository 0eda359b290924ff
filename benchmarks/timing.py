"""Times contestants in turns, so that a machine whose speed drifts treats them all alike."""

import gc
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median

import torch


def race(contestants: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """The median seconds of each, after a turn to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    gc.freeze()  # or a collection of all that torch has imported lands on one of them
    for _ in range(1 + turns):
        for name, work in contestants.items():
            began = _now()
            work()
            seconds[name].append(_now() - began)
    return {name: median(times[1:]) for name, times in seconds.items()}


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """In Markdown, as the docs have it."""
    header = list(header)
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def print_machine() -> None:
    print(f"{describe_machine()}\n", flush=True)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {vectors}, {torch.get_num_threads()} threads{gpu}; torch {torch.__version__}"


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
