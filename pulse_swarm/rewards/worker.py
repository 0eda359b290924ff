"""Runs a yes-or-no check in a process of its own, under limits on CPU time and memory.

The kernel enforces the limits, so they hold inside C code too, and the caller needs no signals.
"""

import json
import os
import resource
import signal
import site
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

MAX_CPU_SECONDS = 2.0
MAX_EXTRA_MEMORY_BYTES = 512 << 20  # beyond what the worker has once it has started; macOS does not enforce it
MAX_WAIT_SECONDS = 120.0  # only a worker that is frozen, and so uses no CPU time, reaches this


class Worker:
    """Calls the check that `module` serves. The process starts at the first call, and again after it has died."""

    _lock: threading.Lock
    _process: "_Process | None"

    def __init__(self, module: str) -> None:
        self._module = module
        self._forget_process()
        os.register_at_fork(after_in_child=self._forget_process)

    def __call__(self, *texts: str) -> bool:
        """The check's result, or False if it went past a limit."""
        with self._lock:
            if self._process is None or not self._process.is_running():
                self._process = _Process(self._module)
            return self._process.ask(json.dumps(texts).encode()) == b"1"

    def _forget_process(self) -> None:
        self._lock = threading.Lock()
        self._process = None


class _Process:
    def __init__(self, module: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                # A fixed hash seed makes sympy take the same steps on every machine.
                env=os.environ | {"PYTHONPATH": _import_path(), "PYTHONHASHSEED": "0"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._kill = weakref.finalize(self, _kill, self._popen, os.getpid())
        if self.ask(b"") is None:
            raise RuntimeError(f"the worker {module} did not start (exit status {self._popen.returncode})")

    def is_running(self) -> bool:
        return self._popen.poll() is None

    def ask(self, request: bytes) -> bytes | None:
        """The reply. Without one the process is killed, so that a late reply is never taken for the next."""
        reply = None
        try:
            with suppress(EOFError, ConnectionError):
                self._connection.send_bytes(request)
                if self._connection.poll(MAX_WAIT_SECONDS):
                    reply = self._connection.recv_bytes()
        finally:
            if reply is None:
                self._kill()
        return reply


def serve(check: Callable[..., bool]) -> None:
    """Answer a `Worker`'s requests until it goes away. This is the worker process's main loop."""
    connection = Connection(int(sys.argv[-1]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever it is doing
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _limit_memory()
    with suppress(EOFError, ConnectionError, MemoryError):
        connection.send_bytes(connection.recv_bytes())
        while True:
            texts = json.loads(connection.recv_bytes())
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            result = check(*texts)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send_bytes(b"1" if result else b"0")


def _limit_memory() -> None:
    import psutil

    limit = psutil.Process().memory_info().vms + MAX_EXTRA_MEMORY_BYTES
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _import_path() -> str:
    """Where the worker finds this package, installed or not. A run's reward files must not shadow its imports."""
    root = str(Path(__file__).parents[2])
    installed = root in site.getsitepackages()
    return os.pathsep.join(filter(None, ["" if installed else root, os.environ.get("PYTHONPATH")]))


def _kill(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # a forked copy of the owner leaves it alone
        process.kill()
        process.wait()
