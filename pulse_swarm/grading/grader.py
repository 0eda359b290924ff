"""Calls a run's reward functions in a child process, so that a crash or a hang costs one batch."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from pulse_swarm.errors import UserError
from pulse_swarm.settings import TaskSettings

LOAD_SECONDS = 300.0
POLL_SECONDS = 0.1
LATE_SECONDS = 2.0  # the child ends itself on time, unless it is frozen

_HINTS = {
    "ModuleNotFoundError": "Install that package here or, if it is a file of the run's, list it in task.reward_files.",
    "string indices must be integers": 'If it expects messages, set task.prompt_form = "conversational".',
    "required positional argument": "Reward functions get the data's columns by name.",
    "unexpected keyword argument": "A reward function must take **kwargs.",
}


class RewardError(UserError):
    """A batch could not be scored."""


class Grader:
    """Any thread may call it. `code` is the folder with the run's reward files, and `log` gets what they print."""

    def __init__(
        self,
        settings: TaskSettings,
        code: Path | None = None,
        log: Path | None = None,
        check_in: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._code, self._log, self._check_in = settings, code, log, check_in
        self._turn = threading.Lock()
        self._child: _Child | None = None

    def start(self) -> None:
        """Finds out at once whether the functions can be loaded."""
        with self._turn:
            self._ready_child()

    def grade(self, arguments: Mapping[str, Any], trainer_state: Mapping[str, Any]) -> dict[str, list[float]]:
        """The rewards of each function, under a short name and in the settings' order. None becomes NaN."""
        with self._turn:
            seconds = self._settings.reward_timeout_seconds
            found = self._ready_child().ask("grade", seconds, arguments=arguments, trainer_state=trainer_state)
        rewards = ([math.nan if reward is None else reward for reward in part] for part in found.values())
        return dict(zip(self._settings.reward_labels, rewards, strict=True))

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _ready_child(self) -> "_Child":
        if self._child is None or not self._child.is_running():
            names, pattern = self._settings.reward_funcs, self._settings.format_pattern
            self._child = _Child(self._code, self._log, self._check_in)
            try:
                self._child.ask("load", LOAD_SECONDS, names=names, format_pattern=pattern)
            except RewardError:
                self._child.kill()
                raise
        return self._child


class _Child:
    def __init__(self, folder: Path | None, log: Path | None, check_in: Callable[[], None]) -> None:
        self._check_in = check_in
        self._connection, theirs = Pipe()
        with theirs, (log or Path(os.devnull)).open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-PBu", "-m", "pulse_swarm.grading.child", str(theirs.fileno())],
                cwd=folder or Path(__file__).parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that whatever it starts ends with it
            )
        self.kill = weakref.finalize(self, _kill_group, self._process)

    def is_running(self) -> bool:
        if self._process.poll() is not None:
            self.kill()
        return bool(self.kill.alive)

    def ask(self, method: str, seconds: float, **fields: object) -> Any:
        began = time.monotonic()
        try:
            self._connection.send_bytes(json.dumps({"method": method, "seconds": seconds, **fields}).encode())
            while not self._connection.poll(POLL_SECONDS):
                self._check_in()
                if self._process.poll() is not None or time.monotonic() - began > seconds + LATE_SECONDS:
                    raise EOFError
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.kill()
            raise RewardError(self._obituary(method, seconds, time.monotonic() - began)) from None
        except BaseException:
            self.kill()
            raise
        if error := reply.get("error"):
            hint = next((hint for sign, hint in _HINTS.items() if sign in error), "")
            raise RewardError(f"The reward function {error.rstrip('.')}. {hint}".strip())
        return reply["result"]

    def _obituary(self, method: str, seconds: float, elapsed: float) -> str:
        if elapsed < seconds:
            status = self._process.returncode
            cause = (signal.strsignal(-status) or "") if status < 0 else f"exit status {status}"
            return f"The reward functions' process crashed ({cause})."
        if method == "load":
            return (
                f"Loading the reward functions took over {seconds:g} s. Their file must not train when it is imported."
            )
        return f"The reward functions took over {seconds:g} s for one batch, the limit in task.reward_timeout_seconds."


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
