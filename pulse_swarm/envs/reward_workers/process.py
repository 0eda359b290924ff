"""Calls a run's reward functions in a child process, so that a crash or a hang costs one call."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.reward_workers.variables import reward_environment
from pulse_swarm.errors import UserError

LOAD_SECONDS = 300.0
POLL_SECONDS = 0.1
LATE_SECONDS = 2.0  # the child ends itself on time, unless it is frozen

_HINTS = {
    "ModuleNotFoundError": "Install that package here or, if it is a file of the run's, list it in task.reward_files.",
    "string indices must be integers": 'If it expects messages, set task.prompt_form = "conversational".',
    "required positional argument": "Reward functions get the data's columns by name.",
    "unexpected keyword argument": "A reward function must take **kwargs.",
    "KeyError": "If that is an environment variable, pass it on with --reward-env.",
}


class RewardError(UserError):
    """A call of the reward functions failed."""


class RewardProcessError(RewardError):
    """The reward functions hung or crashed, and their process has to be started again."""


class RewardProcess:
    """Runs reward functions, one call at a time. Any thread may use it."""

    def __init__(
        self,
        settings: TaskSettings,
        code: Path | None = None,
        log: Path | None = None,
        raise_if_cancelled: Callable[[], None] = lambda: None,
        variables: Collection[str] = (),
    ) -> None:
        """`code` has the run's reward files, `log` gets what they print, and `variables` are passed on to them."""
        self.settings = settings
        self.slowest_seconds = 0.0
        """The longest that a successful call has taken."""
        self._code, self._log, self._raise_if_cancelled = code, log, raise_if_cancelled
        self._environment = reward_environment(variables)
        self._turn = threading.Lock()
        self._child: _Child | None = None

    def start(self) -> None:
        """Finds out at once whether the functions can be loaded."""
        with self._turn:
            self._ready_child()

    def grade(
        self, arguments: Mapping[str, Any], trainer_state: Mapping[str, Any], seconds: float = math.inf
    ) -> dict[str, list[float]]:
        """Returns each function's rewards under its short name, with NaN for None. `seconds` lowers the time limit."""
        with self._turn:
            child, seconds = self._ready_child(), min(seconds, self.settings.reward_timeout_seconds)
            began = time.monotonic()
            found = child.ask("grade", seconds, arguments=arguments, trainer_state=trainer_state)
            self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began)
        rewards = ([math.nan if reward is None else reward for reward in part] for part in found.values())
        return dict(zip(self.settings.reward_labels, rewards, strict=True))

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _ready_child(self) -> "_Child":
        if self._child is None or not self._child.is_running():
            names, pattern = self.settings.reward_funcs, self.settings.format_pattern
            self._child = _Child(self._code, self._log, self._environment, self._raise_if_cancelled)
            try:
                self._child.ask("load", LOAD_SECONDS, names=names, format_pattern=pattern)
            except RewardError:
                self._child.kill()
                raise
        return self._child


class _Child:
    def __init__(
        self, folder: Path | None, log: Path | None, environment: dict[str, str], raise_if_cancelled: Callable[[], None]
    ) -> None:
        self._raise_if_cancelled = raise_if_cancelled
        self._connection, theirs = Pipe()
        with theirs, (log or Path(os.devnull)).open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-PBu", "-m", "pulse_swarm.envs.reward_workers.child", str(theirs.fileno())],
                cwd=folder or Path(__file__).parent,
                env=environment,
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
                self._raise_if_cancelled()
                if self._process.poll() is not None or time.monotonic() - began > seconds + LATE_SECONDS:
                    raise EOFError
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.kill()
            raise RewardProcessError(self._obituary(method, seconds, time.monotonic() - began)) from None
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
        return f"The reward functions took over {seconds:.3g} s. See task.reward_timeout_seconds."


def _kill_group(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
