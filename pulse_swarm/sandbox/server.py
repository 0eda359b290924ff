"""The sandbox server: the unconfined process that does for its client what confined code cannot.

It forks a supervisor for each link that the client opens. If the client is confined reward code, the server also
connects it to the run's allowed hosts, and ends it at its limits. It exits with the client, and removes its files.
"""

import atexit
import gc
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import psutil

from pulse_swarm.errors import SandboxError
from pulse_swarm.sandbox.confinement import SECRET_FILE
from pulse_swarm.sandbox.hosts import AllowedHosts
from pulse_swarm.sandbox.limits import exceeded, remove_scratch, reward_code_limits
from pulse_swarm.sandbox.messages import receive, send
from pulse_swarm.sandbox.supervisor import Supervisor

CHECK_SECONDS = 0.2
MAX_LINKS = 1024
WORKER_FOLDER = "rewards"
# Imported once, and not by each program. Programs can read no other module of ours.
PRELOADED = "bisect collections functools heapq itertools math re string typing pulse_swarm.sandbox.remote_objects"
SELF_TEST = (
    "from pathlib import Path\nfrom pulse_swarm.sandbox.confinement import self_test\nself_test(Path({!r}), {}, {})"
)


def main(control: socket.socket, hosts: Sequence[str], worker: int | None, owner: int) -> None:
    """`worker` is the process group of the reward code, if that is the client, and `owner` the process above it."""
    root, is_serving = Path(tempfile.mkdtemp(prefix="pulse-sandbox-")).resolve(), False
    try:
        (root / SECRET_FILE).touch()
        (root / WORKER_FOLDER).mkdir()
        for name in PRELOADED.split():
            import_module(name)
        atexit._clear()
        with socket.create_server(("127.0.0.1", 0)) as listener:  # for the self-tests, which must fail to reach it
            port = listener.getsockname()[1]
            try:
                _test(supervisor := Supervisor(root), SELF_TEST.format(str(root), os.getpid(), port), control)
            except SandboxError as error:
                send(control, {"problem": error.reason})
                return
            send(control, {"root": str(root), "port": port})
            is_serving = bool(control.recv(1))
        gc.freeze()  # so that a collection in a fork copies no pages
        _serve(control, supervisor, AllowedHosts(hosts), root, worker, owner)
    finally:
        if worker and is_serving:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)  # the supervisors
        with suppress(ChildProcessError):
            while True:
                os.wait()
        remove_scratch(root)


def _test(supervisor: Supervisor, source: str, control: socket.socket) -> None:
    with tempfile.TemporaryFile() as script, tempfile.TemporaryFile() as output:
        os.pwrite(script.fileno(), source.encode(), 0)
        status, _ = supervisor.run([os.dup(file.fileno()) for file in (script, script, output, output)], 60, control)
        if status:
            said = os.pread(output.fileno(), 1 << 16, 0).decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(SandboxError.reason_in(said) or f"its self-test ended with status {status}")


def _serve(
    control: socket.socket, supervisor: Supervisor, hosts: AllowedHosts, root: Path, worker: int | None, owner: int
) -> None:
    limits, check_at, client, links = reward_code_limits(), 0.0, os.getppid(), set[int]()
    while os.getppid() == client and psutil.pid_exists(owner):
        if select.select([control], [], [], CHECK_SECONDS)[0]:
            data, files, _, _ = socket.recv_fds(control, 1, 1)
            if not data:
                return
            for file in files:
                if len(links) < MAX_LINKS:
                    links.add(os.fork() or _serve_link(socket.socket(fileno=file), control, supervisor, hosts))
                os.close(file)
        if time.monotonic() >= check_at:
            check_at = time.monotonic() + CHECK_SECONDS
            links = {pid for pid in links if not os.waitpid(pid, os.WNOHANG)[0]}
            if worker and (limit := exceeded(limits, _members(worker), root / WORKER_FOLDER)):
                print(f"The sandbox has ended the reward code, which was over its limit on {limit}.", file=sys.stderr)
                return


def _serve_link(link: socket.socket, control: socket.socket, supervisor: Supervisor, hosts: AllowedHosts) -> NoReturn:
    try:
        control.close()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while True:
            request, files = receive(link)
            match request:
                case ["run", float(timeout)]:
                    send(link, supervisor.run(files, timeout, link))
                case ["resolve", str(host)]:
                    send(link, hosts.resolve(host))
                case ["connect", str(address), int(port)]:
                    send(link, hosts.connect(files[0], address, port))
                case _:
                    break
    finally:
        os._exit(0)


def _members(group: int) -> Iterator[psutil.Process]:
    """Yields the processes of that group, and of this one, which has the programs."""
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) in (group, os.getpgrp()):
                yield psutil.Process(pid)


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(socket.socket(fileno=int(sys.argv[1])), *json.loads(sys.argv[2]))
