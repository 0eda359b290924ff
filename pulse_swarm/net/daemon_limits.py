"""Limits on the libp2p daemon's memory and files. Its own resource manager is off, and no flag turns it on."""

import os
import resource
from dataclasses import dataclass
from typing import Self

import psutil

from pulse_swarm.errors import UserError

MEMORY_VARIABLE = "PULSE_DAEMON_MEMORY_MB"
DEFAULT_MEMORY_BYTES = 1000 * 10**6  # or half of a smaller machine's
MIN_MEMORY_BYTES = 200 * 10**6  # an idle daemon takes up to 90 MB
# Each connection takes one, and so does each stream to a handler of ours. Many containers would allow a million.
# A lower limit would let one address use them all up with idle TCP connections.
MAX_OPEN_FILES = 65536


@dataclass(frozen=True)
class MemoryLimit:
    """The daemon's resident memory at which it is killed, and the lower levels at which milder steps come first."""

    bytes: int

    @classmethod
    def from_environment(cls) -> Self:
        text = os.environ.get(MEMORY_VARIABLE)
        if not text:
            return cls(min(DEFAULT_MEMORY_BYTES, psutil.virtual_memory().total // 2))
        if not (text.isdecimal() and int(text) * 10**6 >= MIN_MEMORY_BYTES):
            raise UserError(
                f"{MEMORY_VARIABLE} is {text!r}. Make it a whole number, at least {MIN_MEMORY_BYTES // 10**6}."
            )
        return cls(int(text) * 10**6)

    def __str__(self) -> str:
        return f"{self.bytes // 10**6:,} MB"

    @property
    def collect_bytes(self) -> int:
        """The level from which Go collects garbage and frees it at once. That would otherwise take minutes."""
        return self.bytes // 2

    @property
    def disconnect_bytes(self) -> int:
        """The level from which strangers are disconnected. The rest is room for what arrives meanwhile."""
        return self.bytes * 3 // 4


def limiting_prefix(memory: MemoryLimit) -> list[str]:
    """Returns the start of a command line that runs the rest under the limits, with the same process id.

    hivemind takes neither an environment nor limits for its child. Go raises its soft limit on files to the hard one.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    # macOS may refuse a number above its own maximum for a process, which then holds instead.
    script = f'ulimit -n {files}; export GOMEMLIMIT={memory.collect_bytes}; exec "$@"'
    return ["/bin/sh", "-c", script, "sh"]
