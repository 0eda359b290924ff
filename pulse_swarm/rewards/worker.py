"""A worker that runs a yes-or-no check under CPU and memory limits.

The kernel enforces the limits, so they hold inside C code too, and the caller needs no signals.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from pulse_swarm.child_process import ChildProcess, import_path

MAX_CPU_SECONDS = 2.0
MAX_MEMORY_BYTES = 512 << 20  # macOS does not enforce it
MAX_WAIT_SECONDS = 120.0  # only a worker that is frozen, and so uses no CPU time, reaches this


class LimitedWorker:
    """Calls the check that `module` serves. Its process starts at the first call, and again after it has died."""

    _lock: threading.Lock
    _child: ChildProcess | None

    def __init__(self, module: str) -> None:
        self._module = module
        self._forget_process()
        os.register_at_fork(after_in_child=self._forget_process)

    def __call__(self, *texts: str) -> bool:
        """Returns the check's result, or False if it went past a limit."""
        with self._lock:
            if self._child is None or not self._child.is_running():
                self._child = self._start()
            return self._child.ask(json.dumps(texts).encode(), MAX_WAIT_SECONDS) == b"1"

    def _start(self) -> ChildProcess:
        # A fixed hash seed makes sympy take the same steps on every machine.
        variables = os.environ | {"PYTHONPATH": import_path(), "PYTHONHASHSEED": "0"}
        child = ChildProcess("-P", "-m", self._module, env=variables, stdout=subprocess.DEVNULL)
        if child.ask(b"", MAX_WAIT_SECONDS) is None:
            raise RuntimeError(f"the worker {self._module} did not start (exit status {child.popen.returncode})")
        return child

    def _forget_process(self) -> None:
        self._lock = threading.Lock()
        self._child = None


def serve(check: Callable[..., bool]) -> None:
    """Answers a `LimitedWorker`'s requests until it goes away. This is the worker process's main loop."""
    connection = Connection(int(sys.argv[-1]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever it is doing
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with suppress(EOFError, ConnectionError, MemoryError):
        connection.send_bytes(connection.recv_bytes())
        while True:
            texts = json.loads(connection.recv_bytes())
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            result = check(*texts)
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send_bytes(b"1" if result else b"0")
