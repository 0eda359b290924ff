"""The process in which reward functions and tools run, on its main thread, where they may use signals."""

import asyncio
import faulthandler
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from pulse_swarm import rewards as built_in
from pulse_swarm.envs.reward_workers.loading import load_object, summary
from pulse_swarm.envs.reward_workers.tools import Toolbox
from pulse_swarm.rewards.names import CodeName
from pulse_swarm.sandbox.client import SERVER_VARIABLE
from pulse_swarm.sandbox.hosts import route_sockets_through_server

MAX_REWARD = 1e30

Rewards = list[float | None]


class RewardServer:
    """The loaded reward functions. Each public method handles one kind of request from `RewardProcess`."""

    def __init__(self) -> None:
        self.current = ""
        """What is being loaded or called, to name it if it fails."""
        self._functions: dict[str, Callable[..., Any]] = {}
        self._loop = asyncio.new_event_loop()  # one for all batches, since clients tie themselves to the first
        self._toolbox = Toolbox((), None, 0, self._loop)

    def load(self, task: dict[str, Any]) -> dict[str, Any]:
        """Returns the tools' schemas, and the names of the rewards that environments give."""
        options = {name: task[name] for name in ("format_pattern", "test_timeout_seconds")}
        for name in map(CodeName.parse, task["reward_funcs"]):
            function = self._load("The reward function", name) if name.source else None
            self._functions[str(name)] = function or partial(getattr(built_in, name.function), **options)
        if not (task["tools"] or task["environment_factory"]):
            return {"schemas": {}, "rewards": []}
        tools, factory = [self._load("The tool", CodeName.parse(name)) for name in task["tools"]], None
        if named := task["environment_factory"]:
            factory = self._load("The environment", CodeName.parse(named), may_be_dict=True)
        self._toolbox = Toolbox(tools, factory, task["tool_timeout_seconds"], self._loop)
        self._functions |= (own := self._toolbox.reward_functions())
        if not self._functions:
            raise TypeError("it has no `get_reward` method, and task.reward_funcs names no function")
        self.current = "Describing the tools"
        return {"schemas": self._toolbox.schemas(), "rewards": list(own)}

    def reset(self, rows: list[tuple[int, dict[str, Any]]], released: list[int]) -> list[dict[str, Any]]:
        self._toolbox.release(released)
        return [self._toolbox.reset(episode, row) for episode, row in rows]

    def call(self, turns: list[tuple[int, list[dict[str, Any]]]]) -> list[dict[str, Any]]:
        return self._toolbox.call(turns)

    def compute(self, arguments: dict[str, Any], trainer_state: dict[str, Any]) -> dict[str, Any]:
        logged: dict[str, list[float]] = {}

        def log_metric(name: object, value: Any) -> None:
            _log(name, value)
            with suppress(TypeError, ValueError, RuntimeError):  # what is no number is only printed
                if math.isfinite(number := float(value)):
                    logged.setdefault(str(name), []).append(number)

        arguments |= {"trainer_state": SimpleNamespace(**trainer_state), "log_extra": _log, "log_metric": log_metric}
        if self._toolbox.has_environments:
            self.current = "Rewarding an episode"
            arguments["environments"] = self._toolbox.instances(arguments["environments"])
        count, results = len(arguments["prompts"]), {}
        for name, function in self._functions.items():
            self.current = f"The reward function {name}"
            results[name] = function(**arguments)
        waiting = {
            name: asyncio.ensure_future(result, loop=self._loop)
            for name, result in results.items()
            if inspect.isawaitable(result)
        }
        if waiting:
            self._loop.run_until_complete(asyncio.wait(waiting.values()))
        for name, result in results.items():
            self.current = f"The reward function {name}"
            results[name] = _checked(waiting[name].result() if name in waiting else result, count)
        return {"rewards": results, "logged": {name: fmean(values) for name, values in logged.items()}}

    def _load(self, kind: str, name: CodeName, *, may_be_dict: bool = False) -> Any:
        self.current = f"{kind} {name}"
        if not (callable(found := load_object(name)) or (may_be_dict and isinstance(found, dict))):
            raise TypeError(f"it is a {type(found).__name__}, not a function")
        return found


def serve(connection: Connection) -> None:
    if SERVER_VARIABLE in os.environ:
        route_sockets_through_server()
    server = RewardServer()
    faulthandler.enable()
    with suppress(EOFError, ConnectionError):
        while True:
            request = json.loads(connection.recv_bytes())
            # It needs no interpreter, so it ends any hang, even when the trainer has been killed.
            faulthandler.dump_traceback_later(request.pop("seconds"), exit=True, file=2)
            try:
                reply = {"result": getattr(server, request.pop("method"))(**request)}
            except BaseException as error:  # `sys.exit` too
                traceback.print_exc()
                reply = {"error": f"{server.current} failed: {summary(error)}"}
            faulthandler.cancel_dump_traceback_later()
            connection.send_bytes(json.dumps(reply).encode())


def _checked(result: Any, count: int) -> Rewards:
    if isinstance(result, str | dict) or not hasattr(result, "__iter__"):
        raise TypeError(f"it must return a list with a reward for each completion, not a {type(result).__name__}")
    rewards = [None if reward is None or math.isnan(reward) else float(reward) for reward in result]
    if len(rewards) != count:
        raise ValueError(f"it returned {len(rewards)} rewards for {count} completions")
    if any(abs(reward) > MAX_REWARD for reward in rewards if reward):
        raise ValueError(f"it returned a reward beyond {MAX_REWARD:g}")
    return rewards


def _log(*values: object, **named: object) -> None:
    print(*values, *named.values())


if __name__ == "__main__":
    serve(Connection(int(sys.argv.pop())))
