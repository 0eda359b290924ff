"""How much memory the machine has to give, and not holding more of it than is in use."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_M_MMAP_THRESHOLD = -3
OWN_MAPPING_BYTES = 256 << 10


def available_memory() -> float:
    """In a container, the limit of its control group may be lower than what the machine has free."""
    limits = [float(psutil.virtual_memory().available)]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(float(Path(path).read_text()) - own_memory())
    return min(limits)


def own_memory() -> int:
    return psutil.Process().memory_info().rss


def hand_back_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MB in its heap: for the demo's trainer, 0.9 GB between steps.

    With a mapping of their own they go back to the system at once. The page faults cost about a tenth of a step.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
