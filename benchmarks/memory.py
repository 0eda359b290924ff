"""Peak memory of a trainer and a rollout node, for each parameter. Usage: memory.py [MODEL ...]. Needs Linux.

Batches are as small as they can be, which leaves out activations. The run is long enough to store a snapshot, and ends
with a checkpoint. What the same processes take with the tiny model is counted apart.
"""

import re
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from lone import POLL_SECONDS, events_in, hosting, started
from pulse_swarm.config.presets import DEMO_MODEL, sums
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.envs.datasets.rows import format_rows
from pulse_swarm.model.tiny import write_tiny_model
from pulse_swarm.protocol.route import SNAPSHOT_ROUNDS
from timing import print_machine, print_table

MODELS = DEMO_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"
ROLES = "rollout", "trainer"
REWARD = "def by_place(completions, **kwargs):\n    return list(range(len(completions)))\n"


def peaks(model: str) -> tuple[int, dict[str, int]]:
    """The number of parameters, and each role's most resident bytes, as the kernel recorded them."""
    table = {"model": model, "data": "data.jsonl", "open": True, "rounds": SNAPSHOT_ROUNDS + 1}
    table["task"] = {"reward_funcs": "reward.py:by_place", "held_out": 1, "require_stop": False}
    table["grpo"] = {"prompts_per_step": 1, "num_generations": 4, "max_completion_length": 3}
    table["swarm"] = {"inner_steps": 1}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "reward.py").write_text(REWARD)
        (folder / "data.jsonl").write_text(format_rows(sums().rows))
        flags = stack.enter_context(hosting(RunFile.model_validate(table), folder))
        nodes = {r: stack.enter_context(started("pulse_node", folder / r, "--role", r, *flags)) for r in ROLES}
        found = {}
        while running := {role: node for role, node in nodes.items() if node.poll() is None}:
            for role, node in running.items():
                with suppress(OSError, IndexError):
                    status = Path(f"/proc/{node.pid}/status").read_text()
                    found[role] = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
            if any(node.returncode for node in nodes.values()):
                sys.exit("A node failed.")
            time.sleep(POLL_SECONDS)
        return events_in(folder / "trainer", "briefing")[0]["parameters"], found


def main() -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as tiny:
        write_tiny_model(Path(tiny))
        _, floor = peaks(tiny)
    rows = [["The tiny model", role, f"{floor[role] / 1e9:.2f}", "", ""] for role in ROLES]
    for model in sys.argv[1:] or MODELS:
        parameters, found = peaks(model)
        for role, peak in found.items():
            shares = (f"{size / parameters:.1f}" for size in (peak, peak - floor[role]))
            rows.append([model.rpartition("/")[2], role, f"{peak / 1e9:.2f}", *shares])
    print_table(["Model", "Role", "Peak GB", "Bytes a parameter", "Above the tiny model's"], rows)


if __name__ == "__main__":
    main()
