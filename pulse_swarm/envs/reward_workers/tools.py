"""A run's tools and environment instances, in the process that holds its code. They are called as TRL calls them."""

import asyncio
import faulthandler
import inspect
import signal
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pulse_swarm.envs.reward_workers.loading import summary

MAX_RESULT_CHARACTERS = 1_000_000
FROZEN_SECONDS = 5.0  # beyond its timeout, after which a call that ignores signals ends the process
LOST = "its environment was lost when the reward code's process ended"

Json = dict[str, Any]
Tool = Callable[..., Any]


class _Timeout(BaseException):
    """Interrupts a call. The call's own `except Exception` does not catch it."""


class Toolbox:
    """Holds an environment instance for each episode, by number. Instances are reset and used again."""

    def __init__(self, tools: Sequence[Tool], factory: Any, timeout: float, loop: asyncio.AbstractEventLoop) -> None:
        """`factory` is None, a callable, or a dict of those, from which each row's `environment` column picks."""
        self._tools, self._timeout, self._loop = tools, timeout, loop
        self._is_routed = isinstance(factory, dict)
        self._factories: dict[str, Any] = factory if self._is_routed else {"": factory} if factory else {}
        self._probes = {name: make() for name, make in self._factories.items()}
        self._idle = {name: [probe] for name, probe in self._probes.items()}
        self._busy: dict[int, tuple[str, Any]] = {}
        if not all(callable(getattr(probe, "reset", None)) for probe in self._probes.values()):
            raise TypeError("an environment must have a `reset` method")

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    def schemas(self) -> dict[str, list[Json]]:
        """Returns the tools as chat templates take them, by the name of their environment."""
        from transformers.utils.chat_template_utils import get_json_schema

        probes = self._probes or {"": None}
        return {name: list(map(get_json_schema, self._tools_of(probe).values())) for name, probe in probes.items()}

    def reward_functions(self) -> dict[str, Tool]:
        """Returns a reward function for each environment class that has `get_reward`, under the class's name."""

        def function_of(kind: Any) -> Tool:
            def plain(environments: Sequence[Any], **_: object) -> list[Any]:
                return [each.get_reward() if type(each) is kind else None for each in environments]

            async def awaited(environments: Sequence[Any], **_: object) -> list[Any]:
                rewards = await asyncio.gather(*(each.get_reward() for each in environments if type(each) is kind))
                return [rewards.pop(0) if type(each) is kind else None for each in environments]

            return awaited if inspect.iscoroutinefunction(kind.get_reward) else plain

        kinds = map(type, self._probes.values())
        return {kind.__name__: function_of(kind) for kind in kinds if hasattr(kind, "get_reward")}

    def instances(self, episodes: Sequence[int]) -> list[Any]:
        if not all(number in self._busy for number in episodes):
            raise RuntimeError(LOST)
        return [self._busy[number][1] for number in episodes]

    def release(self, episodes: Sequence[int]) -> None:
        for name, instance in (self._busy.pop(number) for number in episodes if number in self._busy):
            self._idle[name].append(instance)

    def reset(self, episode: int, row: Json) -> Json:
        """Gives an episode an instance. Returns its `environment`'s name and its `observation`, or a `failure`."""
        name = row.pop("environment", None) if self._is_routed else ""
        if not isinstance(name, str) or name not in self._factories:
            return {"failure": f"its `environment` is {name!r}, and not one of: {', '.join(self._factories)}"}
        try:
            with self._limited():
                instance = self._idle[name].pop() if self._idle[name] else self._factories[name]()
                observation = instance.reset(**row)
                observation = "" if observation is None else _text_of(observation)
        except BaseException as error:
            traceback.print_exc()
            return {"failure": f"the environment's reset failed: {summary(error)}"}
        self._busy[episode] = name, instance
        return {"environment": name, "observation": observation}

    def call(self, turns: Sequence[tuple[int, Sequence[Json]]]) -> list[Json]:
        """Makes each episode's calls: plain ones in turn, and then all async ones at once.

        Returns each episode's `results`, or a `failure` if it cannot go on. A tool's own error is a result.
        """
        replies, waiting = list[Json](), list[tuple[Json, Awaitable[Any]]]()
        for episode, calls in turns:
            if self._factories and episode not in self._busy:
                replies.append({"failure": LOST})
                continue
            tools = self._tools_of(self._busy[episode][1] if self._factories else None)
            replies.append({"results": (results := [{"name": call["name"]} for call in calls])})
            for call, result in zip(calls, results, strict=True):
                with _errors_into(result), self._limited():
                    if call["name"] not in tools:
                        raise ValueError(f"Tool {call['name']} not found.")
                    if inspect.isawaitable(value := tools[call["name"]](**call["arguments"])):
                        waiting.append((result, value))
                    else:
                        result["content"] = _text_of(value)
        if waiting:
            faulthandler.dump_traceback_later(self._timeout + FROZEN_SECONDS, exit=True, file=2)
            self._loop.run_until_complete(asyncio.wait([self._loop.create_task(self._await(*w)) for w in waiting]))
        return replies

    async def _await(self, result: Json, call: Awaitable[Any]) -> None:
        with _errors_into(result):
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    result["content"] = _text_of(await call)
            except TimeoutError as error:
                raise self._late() if limit.expired() else error from None

    def _tools_of(self, instance: Any) -> dict[str, Tool]:
        members = inspect.getmembers(type(instance), inspect.isfunction)  # on the instance, that would run properties
        names = (name for name, _ in members if name not in ("reset", "get_reward") and not name.startswith("_"))
        return {tool.__name__: tool for tool in (*self._tools, *(getattr(instance, name) for name in names))}

    def _late(self) -> _Timeout:
        return _Timeout(f"It took over {self._timeout:g} s.")

    @contextmanager
    def _limited(self) -> Iterator[None]:
        def interrupt(*_: object) -> None:
            raise self._late()

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, self._timeout)
        faulthandler.dump_traceback_later(self._timeout + FROZEN_SECONDS, exit=True, file=2)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _errors_into(result: Json) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # `sys.exit` too
        result |= {"content": _text_of({"error": str(error)}), "failed": True}


def _text_of(value: Any) -> str:
    """Returns what the model reads of a result. Of content blocks, that is their text."""
    if isinstance(value, list) and value and all(isinstance(part, Mapping) and "text" in part for part in value):
        value = "".join(str(part["text"]) for part in value)
    return str(value)[:MAX_RESULT_CHARACTERS].encode(errors="replace").decode()
