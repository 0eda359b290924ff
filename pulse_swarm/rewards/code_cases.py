"""Reads a row's tests, in the layouts of MBPP, HumanEval, APPS, CodeContests and open-r1."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

TEST_COLUMNS = "tests", "test_list", "test", "test_cases", "input_output", "verification_info", "public_tests"
_MORE_PAIRS = "private_tests", "generated_tests"
_SETUP_COLUMNS = "test_imports", "test_setup_code"
READ_COLUMNS = frozenset([*TEST_COLUMNS, *_MORE_PAIRS, *_SETUP_COLUMNS, "entry_point"])
_PAIR_KEYS = ("input", "output"), ("inputs", "outputs"), ("stdin", "stdout"), ("input", "expected_output")


class Cases(NamedTuple):
    """A row's tests: Python that calls the program, or else what to feed it and what it must print."""

    script: str = ""
    pairs: tuple[tuple[str, str], ...] = ()
    entry_point: str = ""
    """The function that `check` is called with."""


def cases_of(columns: Mapping[str, Any]) -> Cases | None:
    """Returns None for a row without tests. Raises `ValueError` for tests that could not tell right from wrong."""
    folded = {key: _unpacked(value) for name, value in columns.items() if (key := name.strip().lower()) in READ_COLUMNS}
    tests = next((folded[name] for name in TEST_COLUMNS if _is_given(folded.get(name))), None)
    if tests is None:
        return None
    if isinstance(tests, str) or (isinstance(tests, list) and all(isinstance(each, str) for each in tests)):
        setup = [line for name in _SETUP_COLUMNS for line in _lines(folded.get(name))]
        return _script(setup, _lines(tests), str(folded.get("entry_point") or "").strip())
    pairs = tuple(pair for part in (tests, *filter(None, map(folded.get, _MORE_PAIRS))) for pair in _pairs(part))
    return Cases(pairs=pairs) if pairs else None


def parsed(source: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _script(setup: Sequence[str], tests: Sequence[str], entry_point: str) -> Cases:
    script = "\n".join([*setup, *(each.strip() for each in tests)])
    if (tree := parsed(script)) is None:
        raise ValueError("its tests are not valid Python")
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    statements = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    inside = [node for statement in statements for node in ast.walk(statement)]
    read = {node.id for node in inside if isinstance(node, ast.Name)}
    if any(each.name == "check" for each in functions) and "check" not in read:
        if not re.fullmatch(r"\w+(\(\))?(\.\w+)*", entry_point):
            raise ValueError("its tests have a `check` function, and no entry_point column names what to call it with")
        return Cases(f"{script}\ncheck({entry_point})", entry_point=entry_point)
    calls = [f"{each.name}()" for each in functions if each.name.startswith("test") and each.name not in read]
    asserts = any(isinstance(node, ast.Assert | ast.Raise) for node in inside)
    if not (calls or asserts or read & {each.name for each in functions}):
        raise ValueError("its tests run no `assert`, so any program would pass")
    return Cases("\n".join([script, *calls]))


def _pairs(tests: Any) -> list[tuple[str, str]]:
    match tests:
        case {"fn_name": str()}:
            raise ValueError("its pairs are for a function (fn_name), not for standard input. Write them as asserts")
        case {"test_cases": cases}:
            return _pairs(cases)
        case dict():
            given, wanted = _given_and_wanted(tests)
            if not (isinstance(given, list) and isinstance(wanted, list)):
                given, wanted = [given], [wanted]
            if len(given) != len(wanted):
                raise ValueError(f"its tests have {len(given)} inputs and {len(wanted)} outputs")
            return [(_stream(one), _stream(other)) for one, other in zip(given, wanted, strict=True)]
        case list() if all(isinstance(each, dict) for each in tests):
            return [pair for each in tests for pair in _pairs(each)]
        case list() if all(isinstance(each, list | tuple) and len(each) == 2 for each in tests):
            return [(_stream(given), _stream(wanted)) for given, wanted in tests]
    raise ValueError("its tests are neither asserts, nor a `check` function, nor pairs of input and output")


def _given_and_wanted(tests: Mapping[str, Any]) -> tuple[Any, Any]:
    for given, wanted in _PAIR_KEYS:
        if tests.get(given) is not None and tests.get(wanted) is not None:
            return tests[given], tests[wanted]
    raise ValueError(f"its tests have {', '.join(map(repr, tests))}, where 'input' and 'output' are needed")


def _stream(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value).replace("\r\n", "\n")


def _lines(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value) if isinstance(value, list) else []


def _is_given(value: Any) -> bool:
    return value is not None and value == value and value != [] and bool(str(value).strip())


def _unpacked(value: Any) -> Any:
    """Returns the list or object that a CSV cell holds as text, or that pandas holds as an array."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, TypeError, IndexError, AttributeError):
            return ast.literal_eval(parsed(value.strip()).body[0].value)  # type: ignore[union-attr]
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
