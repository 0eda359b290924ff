"""Sharing out the cores. Processes that compete for them run many times slower than with a share each."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import NoReturn

import psutil

from pulse_swarm.swarm.worker import Worker

RECOUNT_SECONDS = 15.0

_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")


def limit_libraries(threads: int) -> None:
    """Call before any of them is imported. The reward functions' process inherits it."""
    os.environ.update({f"{pool}_NUM_THREADS": str(threads) for pool in _POOLS})


def count_nodes() -> int:
    """This one, and the others on this machine."""
    others = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.name().lower().startswith(("python", "pulse-node")):
                others += any(PurePath(word).name in ("pulse-node", "pulse_node") for word in process.cmdline()[1:4])
    return 1 + others


async def keep_sharing(cores: int, worker: Worker, set_threads: Callable[[int], None]) -> NoReturn:
    held = cores
    while True:
        if (share := max(1, cores // await asyncio.to_thread(count_nodes))) != held:
            await worker.run(set_threads, held := share)
        await asyncio.sleep(RECOUNT_SECONDS)
