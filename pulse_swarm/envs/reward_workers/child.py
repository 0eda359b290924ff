"""The process in which reward functions run, on its main thread, where they may use signals."""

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
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any

from pulse_swarm.rewards import BUILT_IN
from pulse_swarm.rewards.names import RewardName

MAX_REWARD = 1e30
MAX_LOG_BYTES = 16 << 20

Rewards = list[float | None]


class RewardServer:
    """The loaded reward functions. Each public method handles one kind of request from `RewardProcess`."""

    def __init__(self) -> None:
        self.current_function = ""
        self._functions: dict[str, Callable[..., Any]] = {}
        self._files: dict[str, ModuleType] = {}
        self._loop = asyncio.new_event_loop()  # one for all batches, since clients tie themselves to the first

    def load(self, names: list[str], format_pattern: str) -> None:
        sys.path.insert(0, str(Path.cwd()))
        for name in map(RewardName.parse, names):
            self.current_function = str(name)
            function = attrgetter(name.function)(self._module(name)) if name.source else BUILT_IN[name.function]
            if not callable(function):
                raise TypeError(f"it is a {type(function).__name__}, not a function")
            self._functions[str(name)] = function if name.source else partial(function, format_pattern=format_pattern)

    def compute(self, arguments: dict[str, Any], trainer_state: dict[str, Any]) -> dict[str, Any]:
        logged: dict[str, list[float]] = {}

        def log_metric(name: object, value: Any) -> None:
            _log(name, value)
            with suppress(TypeError, ValueError, RuntimeError):  # what is no number is only printed
                if math.isfinite(number := float(value)):
                    logged.setdefault(str(name), []).append(number)

        arguments |= {"trainer_state": SimpleNamespace(**trainer_state), "log_extra": _log, "log_metric": log_metric}
        count, results = len(arguments["prompts"]), {}
        for name, function in self._functions.items():
            self.current_function = name
            results[name] = function(**arguments)
        waiting = {
            name: asyncio.ensure_future(result, loop=self._loop)
            for name, result in results.items()
            if inspect.isawaitable(result)
        }
        if waiting:
            self._loop.run_until_complete(asyncio.wait(waiting.values()))
        for name, result in results.items():
            self.current_function = name
            results[name] = _checked(waiting[name].result() if name in waiting else result, count)
        return {"rewards": results, "logged": {name: fmean(values) for name, values in logged.items()}}

    def _module(self, name: RewardName) -> ModuleType:
        if not name.is_file:
            return import_module(name.source)
        if name.source not in self._files:
            stem = name.source.removesuffix(".py")
            spec = spec_from_file_location(f"{stem}_" if stem in sys.modules else stem, Path(name.source).resolve())
            assert spec and spec.loader
            sys.modules[spec.name] = self._files[name.source] = module_from_spec(spec)
            spec.loader.exec_module(self._files[name.source])
        return self._files[name.source]


def serve(connection: Connection) -> None:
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
                reply = {"error": f"{server.current_function} failed: {_summary(error)}"}
            faulthandler.cancel_dump_traceback_later()
            connection.send_bytes(json.dumps(reply).encode())
            if os.fstat(1).st_size > MAX_LOG_BYTES:
                os.ftruncate(1, 0)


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


def _summary(error: BaseException) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent == Path.cwd()]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"


if __name__ == "__main__":
    serve(Connection(int(sys.argv.pop())))
