"""Runs Python programs in the sandbox."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

from pulse_swarm.sandbox.client import borrowed_link
from pulse_swarm.sandbox.limits import PROGRAM_OUTPUT_BYTES, Limit
from pulse_swarm.sandbox.messages import receive, send

TIMEOUT_SECONDS = 3.0


@dataclass(frozen=True)
class ProgramResult:
    """What a program printed, and how it ended."""

    returncode: int
    """As in `subprocess`: negative after a signal. It is never 0 if a limit was exceeded."""
    stdout: str
    stderr: str
    exceeded: Limit | None = None
    """The limit that it went over: "time", "memory", "processes", "disk" or "output"."""


def run_python(source: str, stdin: str = "", timeout: float = TIMEOUT_SECONDS) -> ProgramResult:
    """Runs a Python program in the sandbox, for at most `timeout` seconds of CPU time. Any thread may call it.

    Raises `SandboxError` if this machine has no sandbox: the program never runs without one.
    """
    with started(source, stdin, timeout) as finish:
        return finish()


@contextmanager
def started(
    source: str, stdin: str, timeout: float, channels: Sequence[socket.socket] = ()
) -> Iterator[Callable[[], ProgramResult]]:
    """Starts a program, and yields the function that waits for it, which must be called.

    The program takes over `channels`, as its descriptors from 3 on.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(4)]
        for file, text in zip(files, (source, stdin), strict=False):
            os.pwrite(file.fileno(), text.encode(errors="replace"), 0)
        link = stack.enter_context(borrowed_link())
        send(link, ["run", float(timeout)], [file.fileno() for file in files] + [each.fileno() for each in channels])
        for channel in channels:
            channel.close()

        def finish() -> ProgramResult:
            (status, limit), _ = receive(link)
            return ProgramResult(status or int(bool(limit)), _text_of(files[2]), _text_of(files[3]), limit)

        yield finish


def _text_of(file: IO[bytes]) -> str:
    size = min(os.fstat(file.fileno()).st_size, PROGRAM_OUTPUT_BYTES)
    return os.pread(file.fileno(), size, 0).decode(errors="replace")
