"""Peak memory of a trainer and a rollout node, beside what each says it needs. Needs Linux.

Usage: memory.py [MODEL:DTYPE[:RANKS] ...]. Batches are as small as they can be, which leaves out activations.
The run is long enough to store a snapshot, and ends with a checkpoint.
"""

import re
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from lone import POLL_SECONDS, events_in, hosting, started
from pulse_swarm.config.presets import DEMO_MODEL, sums
from pulse_swarm.config.resources import PROCESS_BYTES
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.envs.datasets.rows import format_rows
from pulse_swarm.protocol.route import SNAPSHOT_ROUNDS
from timing import print_machine, print_table

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CASES = f"{LARGER_MODEL}:bfloat16", f"{LARGER_MODEL}:float32", f"{DEMO_MODEL}:float32"
ROLES = "rollout", "trainer"
REWARD = "def by_place(completions, **kwargs):\n    return list(range(len(completions)))\n"


def peak_of(process: psutil.Process) -> int:
    """The most resident bytes, as the kernel recorded them."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def measure(model: str, dtype: str, ranks: str = "1") -> list[list[str]]:
    table = {"model": model, "data": "data.jsonl", "open": True, "rounds": SNAPSHOT_ROUNDS + 1}
    table["task"] = {"reward_funcs": "reward.py:by_place", "held_out": 1, "require_stop": False}
    table["grpo"] = {"prompts_per_step": 1, "num_generations": 4, "max_completion_length": 3}
    table["swarm"] = {"inner_steps": 1}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "reward.py").write_text(REWARD)
        (folder / "data.jsonl").write_text(format_rows(sums().rows))
        flags = *stack.enter_context(hosting(RunFile.model_validate(table), folder)), "--dtype", dtype
        nodes, peaks = {}, {}
        for role in ROLES:
            count = int(ranks) if role == "trainer" else 1
            nodes[role] = stack.enter_context(started("pulse_node", folder / role, "--role", role, *flags, ranks=count))
        while running := {role: node for role, node in nodes.items() if node.poll() is None}:
            for role, node in running.items():
                with suppress(OSError, IndexError, KeyError, psutil.Error):
                    for each in node.children() if role == "trainer" and ranks != "1" else [node]:
                        peaks[role, each.environ()["RANK"] if each is not node else ""] = peak_of(each)
            if any(node.returncode for node in nodes.values()):
                sys.exit("A node failed.")
            time.sleep(POLL_SECONDS)

        rows, checkpoint = [], (folder / "trainer" / "trainer.safetensors").stat().st_size
        for (role, rank), peak in sorted(peaks.items()):
            (briefing,) = events_in(folder / role, "briefing")
            name, parameters = model.rpartition("/")[2], briefing["parameters"]
            sizes = f"{peak / 1e9:.2f}", f"{briefing['memory_bytes'] / 1e9:.2f}{' in all' * bool(rank)}"
            shares = (
                f"{(peak - PROCESS_BYTES) / parameters:.1f}",
                f"{checkpoint / parameters:.1f}" * (role == "trainer"),
            )
            rows.append([name, dtype, role + f", rank {rank} of {ranks}" * bool(rank), *sizes, *shares])
        return rows


if __name__ == "__main__":
    print_machine()
    rows = [row for case in sys.argv[1:] or CASES for row in measure(*case.split(":"))]
    print_table(["Model", "Computes in", "Role", "Peak GB", "Estimated", "Bytes a parameter", "In a checkpoint"], rows)
