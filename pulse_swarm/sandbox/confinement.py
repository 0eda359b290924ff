"""Confines this process for good, and tests that it is: Landlock and seccomp on Linux, Seatbelt on macOS."""

import os
import resource
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import nono_py as nono

from pulse_swarm.errors import SandboxError
from pulse_swarm.sandbox import syscalls
from pulse_swarm.sandbox.limits import lower_rlimit
from pulse_swarm.sandbox.paths import installed_paths

IS_LINUX = sys.platform == "linux"
SECRET_FILE = "secret"  # beside the scratch folders, for the self-test to try


class Confinement:
    """A prepared policy. A program is one process without sockets; reward code may have more, and unconnected ones."""

    def __init__(self, *, is_program: bool, readable: Iterable[Path] = ()) -> None:
        """Raises `SandboxError` if this machine lacks the means."""
        if not nono.is_supported():
            raise SandboxError(
                "its kernel has no Landlock. That takes Linux 5.13 or later, with `landlock` among the `lsm=` boot "
                "options, as in Ubuntu 22.04, Debian 12 and later. Under WSL2, run `wsl --update`. "
                "A container needs Docker 23 or later, and not gVisor"
            )
        self._is_program, self._rights, self._filter = is_program, nono.CapabilitySet(), b""
        for path in (*installed_paths(), *readable):
            (self._rights.allow_path if path.is_dir() else self._rights.allow_file)(str(path), nono.AccessMode.READ)
        self._rights.allow_file(os.devnull, nono.AccessMode.READ_WRITE)
        if not IS_LINUX:
            self._rights.block_network()
            return
        try:
            self._filter = syscalls.compile_filter(is_program=is_program, scopes_signals=nono.detect_abi().has_scoping)
        except RuntimeError:
            raise SandboxError("it lacks libseccomp. Install it, as in: sudo apt install libseccomp2") from None

    def apply(self, scratch: Path) -> None:
        """Confines this process, which must have one thread, and all that it starts. Only `scratch` is writable."""
        lower_rlimit(resource.RLIMIT_CORE, 0)
        self._rights.allow_path(str(scratch), nono.AccessMode.READ_WRITE)
        try:
            nono.apply(self._rights)
            if IS_LINUX:
                syscalls.load_filter(self._filter)
            elif self._is_program:
                lower_rlimit(resource.RLIMIT_NPROC, 1)
        except (OSError, RuntimeError) as error:
            raise SandboxError(f"its kernel refused it: {error}") from None


def self_test(root: Path, outsider: int, port: int) -> None:
    """Raises `SandboxError` unless the kernel refuses this process a file, a process and a loopback port outside."""

    def connect() -> None:
        with socket.socket() as client:
            client.connect(("127.0.0.1", port))

    attempts: dict[str, Callable[[], object]] = {
        "read a file outside it": (root / SECRET_FILE).read_bytes,
        "write outside it": (root / "written").touch,
        "signal another process": lambda: os.kill(outsider, 0),
        "open a connection": connect,
    }
    if IS_LINUX:
        attempts["read another process's environment"] = Path(f"/proc/{outsider}/environ").read_bytes
    for action, attempt in attempts.items():
        with suppress(PermissionError):
            attempt()
            raise SandboxError(f"its self-test could {action}")
