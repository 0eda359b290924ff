"""A child process that answers requests, and that never outlives its owner."""

import math
import os
import signal
import site
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.1
MAX_REPLY_BYTES = 256 << 20


class ChildProcess:
    """A Python process that answers requests over a pipe, whose descriptor is its last argument."""

    def __init__(self, *arguments: str, pass_fds: Sequence[int] = (), **options: Any) -> None:
        """Starts Python. `options` are `Popen`'s: with `start_new_session`, all that it starts is killed with it."""
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, *arguments, str(theirs.fileno())]
            self.popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[*pass_fds, theirs.fileno()], **options
            )
        self.kill = weakref.finalize(self, _kill, self.popen, os.getpid(), options.get("start_new_session", False))

    def is_running(self) -> bool:
        if self.popen.poll() is not None:
            self.kill()
        return bool(self.kill.alive)

    def ask(
        self, request: bytes, seconds: float, raise_if_cancelled: Callable[[], None] = lambda: None
    ) -> bytes | None:
        """Returns the reply. Without one in time, it kills the process, so a late reply is never taken for the next."""
        reply = None
        try:
            with suppress(OSError):  # one that has exited may have said why
                self._connection.send_bytes(request)
            with suppress(EOFError, OSError):
                for _ in range(math.ceil(seconds / POLL_SECONDS)):
                    if self._connection.poll(POLL_SECONDS):
                        reply = self._connection.recv_bytes(MAX_REPLY_BYTES)
                        break
                    raise_if_cancelled()
                    if self.popen.poll() is not None:
                        break
        finally:
            if reply is None:
                self.kill()
        return reply


def _kill(process: "subprocess.Popen[bytes]", owner: int, has_own_group: bool) -> None:
    if os.getpid() == owner:  # a forked copy of the owner leaves it alone
        if has_own_group:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(PermissionError):  # in the sandbox before Linux 6.12
            process.kill()
            process.wait()


def import_path() -> str:
    """Returns the PYTHONPATH with which a child finds this package, installed or not."""
    root = str(Path(__file__).parents[1])
    installed = root in site.getsitepackages()
    return os.pathsep.join(filter(None, ["" if installed else root, os.environ.get("PYTHONPATH")]))
