"""Starting a node or bootstrap by a fork from a process that has imported torch already, which saves 5 s of CPU."""

import multiprocessing
import os
import subprocess
import sys
from importlib import import_module

MAIN_MODULES = {"pulse-node": "pulse_node.__main__", "pulse-bootstrap": "pulse_bootstrap.__main__"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pulse_node.main", "pulse_bootstrap.main", "transformers.models.llama.modeling_llama"])


class Forked:
    """Runs a command's real `main` in its own process group. It has what the tests use of `subprocess.Popen`."""

    def __init__(self, line, output):
        self._process = _context.Process(target=_run, args=(line, output, dict(os.environ)))
        self._process.start()
        self.pid, self._line = self._process.pid, line
        while self.poll() is None and os.getpgid(self.pid) != self.pid:
            self._process.join(0.01)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._line, timeout)
        return self.poll()


def _run(line, output, variables):
    os.setpgid(0, 0)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(variables)
    if "--invite" in line:  # or the node would execute itself afresh, to hide the invite
        _, os.environ["PULSE_INVITE"] = (line.pop(place) for place in [line.index("--invite")] * 2)
    sys.argv = line
    import_module(MAIN_MODULES[line[0]]).main()
