"""Calls a run's reward functions in a child process, so that a crash or a hang costs one call."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from pulse_swarm.child_process import ChildProcess
from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.reward_workers.variables import reward_variables
from pulse_swarm.errors import UserError

LOAD_SECONDS = 300.0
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
    """Runs reward functions in a child process, one call at a time. Any thread may use it.

    `code` has the run's reward files, `log` gets what they print, and `variables` are passed on to them.
    """

    def __init__(
        self,
        settings: TaskSettings,
        code: Path | None = None,
        log: Path | None = None,
        raise_if_cancelled: Callable[[], None] = lambda: None,
        variables: Collection[str] = (),
    ) -> None:
        self.settings = settings
        self.slowest_seconds = 0.0
        """The longest that a successful call has taken."""
        self._code, self._log, self._raise_if_cancelled = code, log, raise_if_cancelled
        self._variables = reward_variables(variables)
        self._lock = threading.Lock()
        self._child: ChildProcess | None = None

    def start(self) -> None:
        """Loads the functions now, so that a failure shows at once."""
        with self._lock:
            self._ready_child()

    def compute(
        self,
        arguments: Mapping[str, Any],
        trainer_state: Mapping[str, Any],
        seconds: float = math.inf,
        on_logged: Callable[[dict[str, float]], None] = lambda _: None,
    ) -> dict[str, list[float]]:
        """Returns each function's rewards under its short name, with NaN for None. `seconds` lowers the time limit.

        `on_logged` gets the means of what they passed to `log_metric`.
        """
        with self._lock:
            child, seconds = self._ready_child(), min(seconds, self.settings.reward_timeout_seconds)
            began = time.monotonic()
            found = self._ask(child, "compute", seconds, arguments=arguments, trainer_state=trainer_state)
            self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - began)
        on_logged(found["logged"])
        rewards = ([math.nan if reward is None else reward for reward in part] for part in found["rewards"].values())
        return dict(zip(self.settings.reward_labels, rewards, strict=True))

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _ready_child(self) -> ChildProcess:
        if self._child is None or not self._child.is_running():
            with (self._log or Path(os.devnull)).open("ab") as output:
                self._child = ChildProcess(
                    "-PBu",
                    "-m",
                    "pulse_swarm.envs.reward_workers.child",
                    cwd=self._code or Path(__file__).parent,
                    env=self._variables,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            names, pattern = self.settings.reward_funcs, self.settings.format_pattern
            try:
                self._ask(self._child, "load", LOAD_SECONDS, names=names, format_pattern=pattern)
            except RewardError:
                self._child.kill()
                raise
        return self._child

    def _ask(self, child: ChildProcess, method: str, seconds: float, **fields: object) -> Any:
        began, request = time.monotonic(), json.dumps({"method": method, "seconds": seconds, **fields}).encode()
        if (received := child.ask(request, seconds + LATE_SECONDS, self._raise_if_cancelled)) is None:
            raise RewardProcessError(_exit_message(method, seconds, time.monotonic() - began, child.popen.returncode))
        reply = json.loads(received)
        if error := reply.get("error"):
            hint = next((hint for sign, hint in _HINTS.items() if sign in error), "")
            raise RewardError(f"The reward function {error.rstrip('.')}. {hint}".strip())
        return reply["result"]


def _exit_message(method: str, seconds: float, elapsed: float, status: int) -> str:
    if elapsed < seconds:
        cause = (signal.strsignal(-status) or "") if status < 0 else f"exit status {status}"
        return f"The reward functions' process crashed ({cause})."
    if method == "load":
        return f"Loading the reward functions took over {seconds:g} s. Their file must not train when it is imported."
    return f"The reward functions took over {seconds:.3g} s. See task.reward_timeout_seconds."
