"""Measures a patch's and an exchange's time per weight at two model sizes, and the `patch` commands' memory.

It needs 14 GB of memory, and 14 GB of disk.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from safetensors.torch import save_file

from pulse_swarm import Publisher, Replica
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.pulse_loco import PulseLoco
from pulse_swarm.sync.spans import SPAN_ELEMENTS, LazySpans
from pulse_swarm.sync.tensors import InMemory, State
from timing import print_machine, print_table, race

SMALL, LARGE = 135_000_000, 1_350_000_000
TENSORS = 100
TURNS = 7
SAMPLE_SECONDS = 0.02


class SyntheticWeights:
    """Weights that go back and forth between two versions that are one RL-sized step apart."""

    def __init__(self, elements: int) -> None:
        self.state, self._steps = {}, {}
        for number in range(TENSORS):
            master = torch.randn(elements // TENSORS).mul_(0.15)
            old = self.state[f"layer.{number}"] = master.bfloat16()
            new = master.add_(torch.randn_like(master), alpha=1e-6).bfloat16()
            flips = old.view(torch.int16) ^ new.view(torch.int16)
            changed = flips.nonzero().flatten()
            self._steps[f"layer.{number}"] = changed, flips[changed]

    def step(self) -> None:
        for name, (changed, flips) in self._steps.items():
            self.state[name].view(torch.int16)[changed] ^= flips


def library_work(weights: SyntheticWeights) -> dict:
    publisher, replica = Publisher(weights.state), Replica({name: t.clone() for name, t in weights.state.items()})
    patches = []
    return {
        "step": weights.step,
        "publish": lambda: patches.append(publisher.publish(weights.state)),
        "apply": lambda: replica.apply(patches.pop()),
    }


def time_library(by_size: dict[int, SyntheticWeights]) -> None:
    work = {f"{size} {name}": run for size, weights in by_size.items() for name, run in library_work(weights).items()}
    seconds, rows = race(work, TURNS), []
    for name in ("publish", "apply"):
        small, large = (1e9 * seconds[f"{size} {name}"] / size for size in (SMALL, LARGE))
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}x"])
    print_table(["Nanoseconds a weight", "135M", "1.35B", "Ratio"], rows)


def exchange_seconds(elements: int) -> float:
    """Returns a lone trainer's seconds from its master weights to the next `theta`, in a round that has warmed up."""
    block = torch.randn(SPAN_ELEMENTS).mul_(0.15).bfloat16()
    base = InMemory({f"layer.{number}": block for number in range(elements // len(block))})
    outer, noise = PulseLoco(SimpleNamespace(checked=lambda: base), Settings()), torch.randn(len(block)) * 1e-5
    master = LazySpans(
        len(outer.theta), torch.float32, lambda span: outer.theta[span] + noise[: span.stop - span.start]
    )

    def play_round() -> None:
        sums = [outer.reduce(number, [sent.shard], [8]) for number, sent in enumerate(outer.compress(master, 8))]
        outer.preview(sums, [8], "0" * 64)
        outer.apply(sums, [8])
        outer.state_hash()

    return race({"round": play_round}, 3)["round"] * elements / len(outer.theta)


def save_as_one_tensor(state: State, path: Path) -> None:
    """Saves all weights as one tensor, the worst case for a reader that takes a tensor at a time."""
    save_file({"weights": torch.cat(list(state.values()))}, path)


def measure_command(arguments: str, folder: str) -> list[str]:
    began, peak = time.monotonic(), 0
    command = [sys.executable, "-m", "pulse_swarm", "patch", *arguments.split()]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(SAMPLE_SECONDS)
    assert process.returncode == 0
    return [f"`{arguments}`", f"{time.monotonic() - began:.1f}", f"{peak / 1e6:.0f}"]


def measure_commands(weights: SyntheticWeights) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_as_one_tensor(weights.state, Path(folder, "old"))
        weights.step()
        save_as_one_tensor(weights.state, Path(folder, "new"))
        for tensor in weights.state.values():
            tensor.view(torch.int16).random_(-(2**15), 2**15)
        save_as_one_tensor(weights.state, Path(folder, "noise"))
        commands = ["hash old", "make old new -o step", "apply old step -o out"]
        commands += ["make old noise -o dense", "apply old dense -o noise"]
        print_table(["On 2.7 GB", "Seconds", "Peak MB"], [measure_command(command, folder) for command in commands])


def time_exchange() -> None:
    small, large = (1e9 * exchange_seconds(size) / size for size in (SMALL, LARGE))
    row = ["an exchange", f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}x"]
    print_table(["Nanoseconds a weight", "135M", "1.35B", "Ratio"], [row])


def main() -> None:
    print_machine()
    time_exchange()
    torch.manual_seed(0)
    by_size = {size: SyntheticWeights(size) for size in (SMALL, LARGE)}
    time_library(by_size)
    measure_commands(by_size[LARGE])


if __name__ == "__main__":
    main()
