"""What confined code may use, and how its use is measured."""

import os
import resource
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

ENTRY_BYTES = 4096  # what a file or folder counts for, besides its content

Limit = Literal["time", "memory", "processes", "disk", "output"]


class Limits(NamedTuple):
    """The most that a program, or reward code with its programs, may hold. `tasks` counts processes and threads."""

    memory_bytes: int
    disk_bytes: int
    tasks: int


PROGRAM_LIMITS = Limits(memory_bytes=512 << 20, disk_bytes=16 << 20, tasks=32)
PROGRAM_OUTPUT_BYTES = 4 << 20
PROGRAM_FILES = 64
# A program's timeout is of CPU time, so that a busy machine fails none. One that sleeps gets so many times that.
WALL_FACTOR = 3


def reward_code_limits() -> Limits:
    return Limits(psutil.virtual_memory().total // 2, 1 << 30, 512 + 8 * (os.cpu_count() or 1))


def lower_rlimit(kind: int, most: int) -> None:
    with suppress(ValueError):  # a lower limit is in force already, or macOS has none of this kind
        resource.setrlimit(kind, (most, most))


def exceeded(limits: Limits, processes: Iterable[psutil.Process], scratch: Path) -> Limit | None:
    """Returns the limit that these processes and their scratch folder are over, if any."""
    memory = tasks = disk = 0
    for process in processes:
        with suppress(psutil.Error):
            memory, tasks = memory + process.memory_info().rss, tasks + process.num_threads()
            disk += _deleted_bytes(process.pid)
    if tasks > limits.tasks:
        return "processes"
    if memory > limits.memory_bytes:
        return "memory"
    try:
        for size in _entry_sizes(scratch):
            if (disk := disk + size) > limits.disk_bytes:
                break
    except OSError:  # it has hidden a folder, by its depth or its mode
        return "disk"
    return "disk" if disk > limits.disk_bytes else None


def remove_scratch(folder: Path) -> None:
    """Deletes a scratch folder, however deep it is and whatever its modes are."""
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], capture_output=True, check=False)


def _entry_sizes(folder: Path) -> Iterator[int]:
    pending = [str(folder)]
    while pending:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    pending += [entry.path] * entry.is_dir(follow_symlinks=False)
                    yield ENTRY_BYTES + entry.stat(follow_symlinks=False).st_size


def _deleted_bytes(pid: int) -> int:
    """Returns the size of the files that a process has deleted and keeps open, its standard streams aside."""
    sizes = {}
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if int(link.name) > 2 and not (found := link.stat()).st_nlink:
                    sizes[found.st_ino] = found.st_size
    return sum(sizes.values())
