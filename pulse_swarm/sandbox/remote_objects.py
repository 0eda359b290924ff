"""Lets tests in one process call a program in another, so that the program cannot touch the tests or their verdict.

Plain data crosses as a copy of its built-in type, which compares honestly. Any other object stays where it is, behind
a `Remote`. Both processes are confined, and talk over descriptor 3.
"""

import builtins
import dis
import json
import operator
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from types import CodeType, ModuleType
from typing import Any, NoReturn

CHANNEL = 3
LOST_STATUS = 3

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_AS_TEXT: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction, datetime, date)}
_MUTABLE = list, set, dict, deque
_FORWARDED = "getitem setitem delitem contains len iter next bool str repr".split()  # noqa: SIM905
_BETWEEN_REMOTES = "eq lt le gt ge add sub mul truediv".split()  # noqa: SIM905
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name, None) or getattr(builtins, name) for name in (*_FORWARDED, *_BETWEEN_REMOTES)},
    "call": operator.call,
    "getattr": getattr,
    "setattr": setattr,
    "isinstance": isinstance,
}


class Remote:
    """An object of the other process. It equals no object of this one, whatever its class says."""

    _link: "Link"
    _number: int

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._link.ask("call", self, *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and bool(self._link.ask("isinstance", value, self))

    def __hash__(self) -> int:
        return 0


def _forward(name: str) -> None:
    def method(self: Remote, *arguments: Any) -> Any:
        is_foreign = name in _BETWEEN_REMOTES and not isinstance(arguments[0], Remote)
        return NotImplemented if is_foreign else self._link.ask(name, self, *arguments)

    setattr(Remote, f"__{name}__", method)


for _name in (*_FORWARDED, *_BETWEEN_REMOTES):
    _forward(_name)


class Link:
    """One end of the channel. While it waits for an answer, it answers the other end's calls."""

    def __init__(self, *, is_trusting: bool) -> None:
        self._is_trusting, self._lines = is_trusting, open(CHANNEL, "rb")  # noqa: SIM115
        self._objects: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}

    def ask(self, operation: str, /, *arguments: Any, **named: Any) -> Any:
        self.send("ask", operation, arguments, named)
        kind, value, changed = self.wait()
        for own, copy in zip(arguments, changed, strict=False):  # so that a change in place shows here
            if isinstance(own, _MUTABLE) and isinstance(copy, _MUTABLE) and own != copy:
                own.clear()
                (own.update if isinstance(own, set | dict) else own.extend)(copy)
        if kind == "raised":
            error = getattr(builtins, value[0], None)
            raise (error if isinstance(error, type) and issubclass(error, Exception) else Exception)(*value[1])
        return value

    def send(self, *message: Any) -> None:
        line = memoryview(json.dumps(list(map(self._encoded, message))).encode() + b"\n")
        while line:
            line = line[os.write(CHANNEL, line) :]

    def wait(self) -> list[Any]:
        """Returns the next answer. Ends this process if the other has gone, which no test can catch."""
        while True:
            try:
                kind, *rest = message = list(map(self._decoded, json.loads(self._lines.readline())))
            except (LookupError, OSError, TypeError, ValueError):
                os._exit(LOST_STATUS)
            if kind != "ask":
                return message
            self._answer(*rest)

    def _answer(self, operation: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        try:
            if not self._is_trusting and operation in ("getattr", "setattr") and _is_internal(arguments[1]):
                raise AttributeError(arguments[1])
            answer = "returned", _OPERATIONS[operation](*arguments, **named)
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            answer = "raised", (kind.__name__, error.args)
        self.send(*answer, [each if isinstance(each, _MUTABLE) else None for each in arguments])

    def _encoded(self, value: Any) -> Any:
        if type(value) is Remote:
            return ["yours", value._number]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, range):
            return ["range", [value.start, value.stop, value.step]]
        if isinstance(value, timedelta):
            return ["timedelta", [value.days, value.seconds, value.microseconds]]
        if isinstance(value, dict):
            return ["dict", [[self._encoded(key), self._encoded(each)] for key, each in value.items()]]
        for name, kind in (_COLLECTIONS | _AS_TEXT).items():
            if isinstance(value, kind):
                return [name, str(value) if name in _AS_TEXT else list(map(self._encoded, value))]
        self._objects[id(value)] = value
        return ["mine", id(value)]

    def _decoded(self, value: Any) -> Any:
        match value:
            case ["yours", number]:
                return self._objects[number]
            case ["mine", number]:
                remote = self._remotes.setdefault(number, Remote())
                vars(remote).update(_link=self, _number=number)
                return remote
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["range", bounds]:
                return range(*bounds)
            case ["timedelta", parts]:
                return timedelta(*parts)
            case ["date" | "datetime" as name, text]:
                return _AS_TEXT[name].fromisoformat(text)
            case ["dict", pairs]:
                return {self._decoded(key): self._decoded(each) for key, each in pairs}
            case [name, content]:
                return _AS_TEXT[name](content) if name in _AS_TEXT else _COLLECTIONS[name](map(self._decoded, content))
        return value


def _is_internal(name: Any) -> bool:
    """Returns whether an attribute could lead from an object of the tests to their frames, code or globals."""
    return type(name) is not str or name.startswith(("_", "gi_", "cr_", "ag_", "tb_", "f_"))


def serve_program(source: str) -> NoReturn:
    """Runs a program as a module, and then answers the tests until they hang up."""
    link, module = Link(is_trusting=True), sys.modules.setdefault("solution", ModuleType("solution"))
    exec(compile(source, "<program>", "exec"), vars(module))
    defined = {name: value for name, value in vars(module).items() if not isinstance(value, ModuleType)}
    link.send("defined", [name for name in defined if not name.startswith("__")], defined.get)
    while True:
        link.wait()


def run_tests(source: str) -> NoReturn:
    """Runs tests on the program at the other end, and exits with status 0 if they pass."""
    link, code = Link(is_trusting=False), compile(source, "<tests>", "exec")
    _, defined, lookup = link.wait()
    used, names = _global_names(code), dict[str, Any](__name__="__main__")
    # A program may not replace `abs` or `math` under the tests, unless such a name is all that they can be testing.
    standard = {name for name in used if hasattr(builtins, name) or name in sys.stdlib_module_names}
    tested = (used - standard).intersection(defined) or standard.intersection(defined)
    names |= {name: lookup(name) for name in tested}
    for name in (standard - tested) & sys.stdlib_module_names:
        with suppress(ImportError):
            names[name] = import_module(name)
    exec(code, names)
    os._exit(0)


def _global_names(code: CodeType) -> set[str]:
    """Returns the global names that the code reads."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    return own.union(*(_global_names(each) for each in code.co_consts if isinstance(each, CodeType)))
