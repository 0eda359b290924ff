"""Calls a run's reward functions and tools in a child process, which is confined if any of them is the run's own."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pulse_swarm.child_process import ChildProcess
from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.reward_workers.tools import FROZEN_SECONDS
from pulse_swarm.envs.reward_workers.variables import reward_variables
from pulse_swarm.errors import SandboxError, UserError
from pulse_swarm.sandbox.client import require_sandbox

LOAD_SECONDS = 300.0
MAX_LOG_BYTES = 16 << 20
LATE_SECONDS = 2.0  # the child ends itself on time, unless it is frozen

_HINTS = {
    "ModuleNotFoundError": "Install that package here or, if it is a file of the run's, list it in task.reward_files.",
    "string indices must be integers": 'If it expects messages, set task.prompt_form = "conversational".',
    "required positional argument": "Reward functions get the data's columns by name.",
    "unexpected keyword argument": "A reward function must take **kwargs.",
    "PermissionError": "The sandbox lets it read the run's files and installed packages, and write in its own folder. "
    "It has no multiprocessing pools, and no network but task.allowed_hosts.",
    "Connect": "The sandbox lets it reach only the hosts in task.allowed_hosts.",
    "KeyError": "If that is an environment variable, pass it on with --reward-env.",
}


class RewardError(UserError):
    """A call of the reward functions failed."""


class RewardProcessError(RewardError):
    """The reward functions hung or crashed, and their process has to be started again."""


class RewardProcess:
    """Runs reward functions in a child process, one call at a time. Any thread may use it.

    `code` has the run's reward files, `log` gets what they print, and `variables` are passed on to them. The log's
    folder is checked to be out of their reach.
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
        self.tool_schemas: dict[str, list[dict[str, Any]]] = {}
        """Once it has started: the tools, by the name of their environment, which is empty if there is only one."""
        self.labels = settings.reward_labels
        """The rewards' short names. Once it has started, those that environments give follow."""
        self._code, self._log, self._raise_if_cancelled = code, log, raise_if_cancelled
        self._variables = reward_variables(variables)
        self._lock = threading.Lock()
        self._child: ChildProcess | None = None

    def start(self) -> None:
        """Loads the functions now, so that a failure shows at once."""
        if self.settings.needs_sandbox and not self.settings.custom_code:  # else the process tests it as it starts
            require_sandbox()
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
        return dict(zip(self.labels, rewards, strict=True))

    def use_tools(self, method: str, calls: int, **fields: object) -> list[dict[str, Any]]:
        """Has the `Toolbox` reset environments or call tools, so many times in all."""
        with self._lock:
            seconds = (calls + 1) * (self.settings.tool_timeout_seconds + FROZEN_SECONDS)
            replies: list[dict[str, Any]] = self._ask(self._ready_child(), method, seconds, **fields)
        return replies

    def close(self) -> None:
        if self._child:
            self._child.kill()

    def _ready_child(self) -> ChildProcess:
        if self._child is None or not self._child.is_running():
            with (self._log or Path(os.devnull)).open("ab") as output:
                self._child = ChildProcess(
                    *self._command(),
                    cwd=Path(__file__).parent,
                    env=self._variables,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            try:
                loaded = self._ask(self._child, "load", LOAD_SECONDS, task=self.settings.model_dump())
            except UserError:
                self._child.kill()
                raise
            own = [f"{name}.get_reward" if name in self.settings.reward_labels else name for name in loaded["rewards"]]
            self.tool_schemas, self.labels = loaded["schemas"], [*self.settings.reward_labels, *own]
        return self._child

    def _command(self) -> list[str]:
        command = ["-PBu", "-m", "pulse_swarm.envs.reward_workers.child"]
        if not self.settings.custom_code:
            return command
        code, private = (path and str(path.resolve()) for path in (self._code, self._log and self._log.parent))
        policy = json.dumps([code, self.settings.allowed_hosts, private])
        return ["-PB", "-m", "pulse_swarm.sandbox.launch", policy, *command]

    def _ask(self, child: ChildProcess, method: str, seconds: float, **fields: object) -> Any:
        began, request = time.monotonic(), json.dumps({"method": method, "seconds": seconds, **fields}).encode()
        received = child.ask(request, seconds + LATE_SECONDS, self._raise_if_cancelled)
        with suppress(FileNotFoundError):
            if self._log and self._log.stat().st_size > MAX_LOG_BYTES:
                os.truncate(self._log, 0)
        if received is None:
            raise RewardProcessError(_exit_message(method, seconds, time.monotonic() - began, child.popen.returncode))
        reply = json.loads(received)
        if method == "load" and "sandbox" in reply:
            raise SandboxError(reply["sandbox"])
        if error := reply.get("error"):
            hint = next((hint for sign, hint in _HINTS.items() if sign in error), "")
            raise RewardError(f"{error.rstrip('.')}. {hint}".strip())
        return reply["result"]


def _exit_message(method: str, seconds: float, elapsed: float, status: int) -> str:
    if elapsed < seconds:
        cause = (signal.strsignal(-status) or "") if status < 0 else f"exit status {status}"
        limits = " If it went over a limit of the sandbox, rewards.log says which." * (status == -signal.SIGKILL)
        return f"The reward functions' process crashed ({cause}).{limits}"
    if method == "load":
        return f"Loading the reward functions took over {seconds:g} s. Their file must not train when it is imported."
    return f"The reward functions took over {seconds:.3g} s. See task.reward_timeout_seconds."
