"""Time and peak memory of the commands on large data files, with the tiny model. Needs Linux."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from lone import POLL_SECONDS, events_in, started
from pulse_swarm.model.tiny import write_tiny_model
from timing import print_machine, print_table

# Rows, and characters of a column that the prompt does not use.
FILES = {
    "1,000 rows": (1000, 0),
    "100,000 rows": (10**5, 0),
    "A million rows": (10**6, 0),
    "100,000 wide rows": (10**5, 1870),
}
HUGE_PROMPT_CHARACTERS = 50_000_000


def write(path: Path, rows: Iterable[dict[str, str]]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def measure_command(*arguments: object, status: int = 0) -> str:
    """Runs `pulse-swarm`, and returns its seconds and its peak memory as the kernel recorded it."""
    began, command = time.monotonic(), [sys.executable, "-m", "pulse_swarm", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, peak_bytes(process.pid))
            time.sleep(POLL_SECONDS / 10)
    if process.returncode != status:
        sys.exit(f"{command} ended with status {process.returncode}.")
    return f"{time.monotonic() - began:.1f} s, {peak / 1e6:.0f} MB"


def peak_bytes(pid: int) -> int:
    """Returns a process's peak resident memory, or 0 if it has ended."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)


def measure_bootstrap(folder: Path) -> str:
    """Starts a bootstrap, and returns its seconds until it invites, its peak memory, and what it then holds."""
    began, state = time.monotonic(), folder / "bootstrap"
    with started("pulse_bootstrap", state, "--run", folder / "run.toml", "--dashboard", "127.0.0.1:0") as bootstrap:
        while not events_in(state, "inviting"):
            if bootstrap.poll() is not None:
                sys.exit("The bootstrap ended.")
            time.sleep(POLL_SECONDS)
        held = psutil.Process(bootstrap.pid).memory_info().rss
        return f"{time.monotonic() - began:.1f} s, {peak_bytes(bootstrap.pid) / 1e6:.0f} MB, then {held / 1e6:.0f} MB"


def main(scratch: Path) -> None:
    print_machine()
    write_tiny_model(model := scratch / "model")
    data, table = scratch / "data.jsonl", []
    for name, (count, width) in FILES.items():
        write(data, ({"prompt": " ".join(str(n)), "answer": str(n % 10), "notes": "x" * width} for n in range(count)))
        folder = scratch / name
        cells = [
            name,
            f"{data.stat().st_size / 1e6:.0f}",
            measure_command("init", folder, "--model", model, "--data", data),
        ]
        table.append([*cells, measure_bootstrap(folder)])
    print_table(["File", "MB", "`init`", "The bootstrap's first start"], table)

    write(data, ({"prompt": "1" * (HUGE_PROMPT_CHARACTERS if n == 5 else n + 1), "answer": "1"} for n in range(99)))
    print(f"`check` refuses a prompt of 50 MB in {measure_command('check', folder / 'run.toml', status=1)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
