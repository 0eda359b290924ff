"""How much memory the machine has to give, and not holding more of it than is in use."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None)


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

    Within a step that is wanted, since fresh pages would slow it by a third.
    """
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
