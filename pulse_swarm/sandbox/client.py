"""Starts this process's sandbox server, and lends links to it."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pulse_swarm.child_process import import_path
from pulse_swarm.errors import SandboxError
from pulse_swarm.sandbox.messages import receive

SERVER_VARIABLE = "PULSE_SANDBOX_SERVER"  # in confined reward code, the descriptor that leads to its server
# The server's whole environment, and so a program's. More arenas or threads would use up a program's address space.
_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PATH": os.defpath,
}
_NEEDED_TO_START = "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE", "TMPDIR"


class Server(NamedTuple):
    """A server that has passed its self-test. It begins to serve once a byte is sent to `control`."""

    process: "subprocess.Popen[bytes]"
    control: socket.socket
    root: Path
    port: int
    """Until then it listens here on loopback, for a self-test."""


def start_server(hosts: Sequence[str] = (), *, watches_caller: bool = False) -> Server:
    """Raises `SandboxError` if this machine cannot confine programs."""
    control, theirs = socket.socketpair()
    options = [hosts, os.getpid(), os.getppid()] if watches_caller else [hosts, None, os.getpid()]
    variables = {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-PB", "-m", "pulse_swarm.sandbox.server", str(theirs.fileno()), json.dumps(options)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=variables | _VARIABLES | {"PYTHONPATH": import_path()},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        reply, _ = receive(control)
    except (EOFError, ConnectionError):
        reply = {"problem": f"its server did not start (exit status {process.wait()})"}
    if "problem" in reply:
        control.close()
        process.wait()
        raise SandboxError(reply["problem"])
    return Server(process, control, Path(reply["root"]), reply["port"])


def require_sandbox() -> None:
    """Raises `SandboxError` if this machine cannot confine code."""
    server = start_server()
    server.control.close()
    server.process.wait()


class _Links:
    """The idle links of this process. A link has one request under way at most."""

    _server: Server | None
    _idle: list[socket.socket]

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    @contextmanager
    def borrowed(self) -> Iterator[socket.socket]:
        """Lends a link. After an error it is closed, which ends a program that runs on it."""
        with self._lock:
            if self._server and self._server.process.poll() is not None:
                self._server, self._idle = None, []
            link = self._idle.pop() if self._idle else self._open()
        try:
            yield link
        except BaseException:
            link.close()
            raise
        self._idle.append(link)

    def _open(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.settimeout(None)  # whatever default the reward code has set
        theirs.settimeout(None)
        with theirs, self._control() as control:
            socket.send_fds(control, [b"+"], [theirs.fileno()])
        return ours

    def _control(self) -> socket.socket:
        if SERVER_VARIABLE in os.environ:
            return socket.socket(fileno=os.dup(int(os.environ[SERVER_VARIABLE])))
        if self._server is None:
            self._server = start_server()
            self._server.control.send(b"+")
        return self._server.control.dup()

    def _forget(self) -> None:
        self._lock, self._idle = threading.Lock(), []
        self._server = None


borrowed_link = _Links().borrowed
