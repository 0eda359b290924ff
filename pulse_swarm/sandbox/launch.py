"""Confines this process as reward code, and goes on as the Python command that follows its first argument.

That argument is JSON: the folder of the run's files, the allowed hosts, and a folder that must stay out of reach.
"""

import json
import os
import resource
import shutil
import site
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from pulse_swarm.errors import SandboxError
from pulse_swarm.sandbox.client import SERVER_VARIABLE, start_server
from pulse_swarm.sandbox.confinement import Confinement, self_test
from pulse_swarm.sandbox.limits import lower_rlimit, reward_code_limits
from pulse_swarm.sandbox.paths import installed_paths, loose_modules
from pulse_swarm.sandbox.server import WORKER_FOLDER


def launch(command: Sequence[str], code: str | None, hosts: Sequence[str], private: str | None) -> NoReturn:
    """The working directory becomes a scratch folder with copies of the run's files."""
    modules = loose_modules()
    certificates = [Path(os.environ[name]) for name in ("SSL_CERT_FILE", "SSL_CERT_DIR") if name in os.environ]
    readable = [*modules.values(), *filter(Path.exists, certificates)]
    for path in (*installed_paths(), *readable):
        if private and Path(private).resolve().is_relative_to(path):
            raise SandboxError(f"the state folder is in {path}, which confined code may read. Move the state folder")

    server = start_server(hosts, watches_caller=True)
    scratch, packages = server.root / WORKER_FOLDER, server.root / "packages"
    if code:
        shutil.copytree(code, scratch, dirs_exist_ok=True, copy_function=shutil.copyfile)
    packages.mkdir()
    for name, path in modules.items():
        (packages / name).symlink_to(path)
    os.chdir(scratch)
    lower_rlimit(resource.RLIMIT_FSIZE, reward_code_limits().disk_bytes)
    Confinement(is_program=False, readable=[packages, *readable]).apply(scratch)
    self_test(server.root, server.process.pid, server.port)

    server.control.send(b"+")
    server.control.set_inheritable(True)
    places = {
        "USER": "sandbox",
        "HOME": scratch,
        "TMPDIR": scratch,
        "PYTHONPATH": packages,
        SERVER_VARIABLE: server.control.fileno(),
    }
    if "PYTHONUSERBASE" not in os.environ:
        places["PYTHONUSERBASE"] = site.getuserbase()
    os.execve(sys.executable, [sys.executable, *command], os.environ | {k: str(v) for k, v in places.items()})


if __name__ == "__main__":
    try:
        launch(sys.argv[2:], *json.loads(sys.argv[1]))
    except SandboxError as error:  # the owner waits for an answer on the pipe, which is the last argument
        Connection(int(sys.argv[-1])).send_bytes(json.dumps({"sandbox": error.reason}).encode())
