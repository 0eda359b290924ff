"""A run of the real commands on this machine, for the benchmarks that watch one."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from pulse_swarm.config.run_file import RunFile
from pulse_swarm.monitor.events import Event, EventReader

POLL_SECONDS = 0.2


def events_in(folder: Path, kind: str) -> list[Event]:
    return [event for event in EventReader(folder / "events.jsonl").new_events() if event["event"] == kind]


@contextmanager
def started(module: str, folder: Path, *flags: object, ranks: int = 1) -> Iterator[psutil.Popen]:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)] * (ranks > 1)
    command = [sys.executable, *torchrun, "-m", module, "--state-dir", str(folder), *map(str, flags)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


@contextmanager
def hosting(run: RunFile, folder: Path) -> Iterator[list[str]]:
    """Yields the flags to join with."""
    (folder / "run.toml").write_text(run.to_toml())
    with started("pulse_bootstrap", folder / "bootstrap", "--run", folder / "run.toml") as bootstrap:
        while not (invitations := events_in(folder / "bootstrap", "inviting")):
            if bootstrap.poll() is not None:
                sys.exit("The bootstrap ended.")
            time.sleep(POLL_SECONDS)
        yield ["--bootstrap", invitations[0]["address"], "--trust-code", invitations[0]["code_hash"] or "none"]
