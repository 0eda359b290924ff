"""Takes the program out of a completion, and runs a row's tests on it in the sandbox."""

import ast
import os
import re
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from textwrap import dedent
from typing import NamedTuple

import psutil

from pulse_swarm.rewards.code_cases import Cases, parsed
from pulse_swarm.sandbox.limits import PROGRAM_LIMITS
from pulse_swarm.sandbox.programs import run_python, started

MEMORY_SHARE = 0.25  # of the machine's, for all the programs that run at once

_FENCED = re.compile(r"^([ \t]*)```[ \t]*([\w+]*)[ \t]*\n(.*?)(```|\Z)", re.DOTALL | re.MULTILINE)
_FENCE_IN_LINE = re.compile(r"(?<=[^\s`])[ \t]*(?=```py\w*[ \t]*\n)", re.IGNORECASE)
_DEFINED = re.compile(r"^[ \t]*(?:def|class)[ \t]+(\w+)|^(\w+) *= *lambda\b", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import .*\n", re.MULTILINE)  # which must come first
_CALL = "from pulse_swarm.sandbox.remote_objects import {0}\n{0}({1!r})"


class Attempt(NamedTuple):
    """A program, and the tests that it must pass."""

    program: str
    cases: Cases


def attempt_in(reply: str, cases: Cases, prompt: str = "") -> Attempt:
    """Picks the last block of Python that defines a name in the tests, or else the last, or else the whole reply.

    A reply may go on with the function that its prompt begins, and use the prompt's imports and helpers.
    """
    blocks, tested = _blocks(reply), set(re.findall(r"(\w+)\(", cases.script)) | {cases.entry_point} - {""}
    defining = [each for each in blocks if any(tested.intersection(names) for names in _DEFINED.findall(each))]
    program = (defining or blocks)[-1]
    if cases.entry_point and (stub := _stub_in(prompt, cases.entry_point)):
        whole = f"{stub}\n{dedent(program) if defining else program}"
        return Attempt("".join(_FUTURE.findall(whole)) + _FUTURE.sub("", whole), cases)
    return Attempt(dedent(program), cases)


def passes_all(attempts: Sequence[Attempt | None], timeout: float) -> list[bool]:
    """Returns whether each attempt passes its tests. It runs them on all cores, and equal ones once."""
    distinct = list(dict.fromkeys(filter(None, attempts)))
    room = int(MEMORY_SHARE * psutil.virtual_memory().total / PROGRAM_LIMITS.memory_bytes)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(max(1, min(cores, room))) as pool:
        passed = dict(zip(distinct, pool.map(partial(_passes, timeout=timeout), distinct), strict=True))
    return [each is not None and passed[each] for each in attempts]


def _passes(attempt: Attempt, timeout: float) -> bool:
    program, cases = attempt
    if not program.strip():
        return False
    if cases.pairs:
        results = ((run_python(program, given, timeout), wanted) for given, wanted in cases.pairs)
        return all(not result.returncode and _lines(result.stdout) == _lines(wanted) for result, wanted in results)
    one, other = socket.socketpair()
    with (
        one,
        other,
        started(_CALL.format("serve_program", program), "", timeout, [one]) as finish_program,
        started(_CALL.format("run_tests", cases.script), "", timeout, [other]) as finish_tests,
    ):
        verdict, run = finish_tests(), finish_program()
    return not verdict.returncode and not run.exceeded


def _blocks(text: str) -> list[str]:
    """Returns the places where a program may be, the likeliest last. A prompt may have opened the first fence."""
    text = _FENCE_IN_LINE.sub("\n", text.replace("\r\n", "\n"))
    found = _FENCED.findall(text)
    is_begun = bool((tree := parsed(_before_fence(text))) and tree.body)
    plain = [code for _, language, code, closed in found if not language and (closed or not is_begun)]
    python = [code for _, language, code, _ in found if language.lower().startswith("py")]
    return [_before_fence(text), *plain, *python]


def _before_fence(text: str) -> str:
    return text.partition("```")[0]


def _stub_in(prompt: str, entry_point: str) -> str:
    """Returns the prompt's code, if it is whole Python that defines the function."""
    for block in reversed(_blocks(prompt)):
        tree = parsed(block)
        if tree and any(isinstance(node, ast.FunctionDef) and node.name == entry_point for node in tree.body):
            return block.rstrip()
    return ""


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
