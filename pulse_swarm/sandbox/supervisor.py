"""Runs one program at a time in a confined fork of this process, and ends it at its limits.

A fork starts in a millisecond, where Python takes ten or more. The supervisor never reads a program, its input or
its output, so that a later program finds nothing of them in the memory that it inherits.
"""

import math
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import psutil

from pulse_swarm.sandbox import syscalls
from pulse_swarm.sandbox.confinement import IS_LINUX, Confinement
from pulse_swarm.sandbox.limits import (
    PROGRAM_FILES,
    PROGRAM_LIMITS,
    PROGRAM_OUTPUT_BYTES,
    WALL_FACTOR,
    Limit,
    exceeded,
    lower_rlimit,
    remove_scratch,
)

CHECK_SECONDS = 0.02
NICENESS = 5  # so that training goes first
MAX_TIMEOUT_SECONDS = 3600
MEMORY_STATUS = 121  # the exit status after a `MemoryError`
SOURCE_NAME = "<program>"


class Supervisor:
    """Forks, confines and watches programs, each in a new scratch folder under `root`."""

    def __init__(self, root: Path) -> None:
        self._root, self._confinement = root, Confinement(is_program=True)
        self._address_space = psutil.Process().memory_info().vms + PROGRAM_LIMITS.memory_bytes

    def run(self, files: Sequence[int], timeout: float, client: socket.socket) -> tuple[int, Limit | None]:
        """Returns a program's exit status, and the limit that ended it. It is also ended if the client hangs up.

        `files` are its source, its three standard streams, and any more that it gets from number 3 on.
        """
        scratch, timeout = Path(tempfile.mkdtemp(dir=self._root)), min(timeout, MAX_TIMEOUT_SECONDS)
        exited, alive = os.pipe()
        if not (pid := os.fork()):
            self._become_program([*files, alive], timeout, scratch)
        os.close(alive)
        for file in files[4:]:  # so that whoever has the other end sees the program's end at once
            os.close(file)
        limit, deadline, waited_for = None, time.monotonic() + WALL_FACTOR * timeout, [exited, client.fileno()]
        try:
            while not limit:
                ready, _, _ = select.select(waited_for, [], [], CHECK_SECONDS)
                if ready:  # a program that has closed the pipe early is ended too, and has failed
                    break
                limit = self._exceeded(pid, timeout, deadline, scratch, files[2:4])
        finally:
            os.kill(pid, signal.SIGKILL)  # which does not change the status of one that is exiting
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            limit = limit or _output_exceeded(files[2:4]) or exceeded(PROGRAM_LIMITS, [], scratch)
            for file in (exited, *files[:4]):
                os.close(file)
            remove_scratch(scratch)
        by_kernel: dict[int, Limit] = {MEMORY_STATUS: "memory", -signal.SIGXFSZ: "disk"}
        return status, limit or by_kernel.get(status)

    def _exceeded(
        self, pid: int, timeout: float, deadline: float, scratch: Path, outputs: Sequence[int]
    ) -> Limit | None:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if sum(process.cpu_times()[:2]) > timeout:
                return "time"
            if limit := _output_exceeded(outputs) or exceeded(PROGRAM_LIMITS, [process], scratch):
                return limit
            # A deleted file that is only mapped shows nowhere else.
            if IS_LINUX and process.io_counters().write_bytes > 4 * PROGRAM_LIMITS.disk_bytes:
                return "disk"
        return "time" if time.monotonic() > deadline else None

    def _become_program(self, files: Sequence[int], timeout: float, scratch: Path) -> NoReturn:
        status = 1
        try:
            if IS_LINUX:
                syscalls.signal_at_parents_death(signal.SIGKILL)
            os.nice(NICENESS)
            os.chdir(scratch)
            tempfile.tempdir = os.environ["HOME"] = os.environ["TMPDIR"] = str(scratch)
            self._confinement.apply(scratch)
            with open(files[0], "rb") as file:  # noqa: PTH123 (a descriptor)
                source = file.read()
            _keep_only(files[1:])
            for kind, most in (
                (resource.RLIMIT_AS, self._address_space),
                (resource.RLIMIT_FSIZE, PROGRAM_LIMITS.disk_bytes),
                (resource.RLIMIT_NOFILE, PROGRAM_FILES),
                (resource.RLIMIT_CPU, math.ceil(timeout) + 1),
            ):
                lower_rlimit(kind, most)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            status = _execute(source)
        finally:
            os._exit(status)


def _output_exceeded(outputs: Sequence[int]) -> Limit | None:
    return "output" if sum(os.fstat(file).st_size for file in outputs) > PROGRAM_OUTPUT_BYTES else None


def _keep_only(files: Sequence[int]) -> None:
    """Numbers these files from 0 on, and closes all others."""
    above = max(*files, len(files)) + 1
    for number, file in enumerate([os.dup2(file, above + number) for number, file in enumerate(files)]):
        os.dup2(file, number)
    os.closerange(len(files), above + PROGRAM_FILES)


def _execute(source: bytes) -> int:
    """Runs a script as the interpreter would, and returns its exit status."""
    sys.argv, sys.modules["__main__"] = [SOURCE_NAME], ModuleType("__main__")
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    status = 0
    try:
        exec(compile(source, SOURCE_NAME, "exec"), vars(sys.modules["__main__"]))
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            print(ending.code, file=sys.stderr)
        status = ending.code or 0 if isinstance(ending.code, int | None) else 1
    except BaseException as error:
        status = MEMORY_STATUS if isinstance(error, MemoryError) else 1
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    sys.modules["threading"]._shutdown()  # which waits for the program's threads
    sys.modules["atexit"]._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    return status
