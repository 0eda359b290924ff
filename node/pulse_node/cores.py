"""Sharing the CPU cores between nodes. Processes that compete for them run many times slower."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import NoReturn

import psutil

from pulse_node.compute_thread import ComputeThread

RECOUNT_SECONDS = 15.0

_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON")


def limit_libraries(threads: int) -> None:
    """Caps the numeric libraries' thread pools, in child processes too. Call it before they are imported."""
    os.environ.update({f"{pool}_NUM_THREADS": str(threads) for pool in _POOLS})


def count_nodes() -> int:
    """Counts the nodes on this machine, this one included."""
    others = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.name().lower().startswith(("python", "pulse-node")):
                others += any(PurePath(word).name in ("pulse-node", "pulse_node") for word in process.cmdline()[1:4])
    return 1 + others


async def rebalance_threads(
    cores: int, threads: Sequence[ComputeThread], set_threads: Callable[[int], None]
) -> NoReturn:
    """Keeps this node's threads at an equal share of the cores, as other nodes start and stop."""
    held = cores
    while True:
        if (share := max(1, cores // await asyncio.to_thread(count_nodes))) != held:
            held = share
            for thread in threads:  # OpenMP keeps a count for each
                await thread.run(set_threads, share)
        await asyncio.sleep(RECOUNT_SECONDS)
