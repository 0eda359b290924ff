"""Built-in reward functions. They follow TRL's convention: batched, and called by keyword with the data's columns.

A completion is text or, for conversational prompts, a list of messages. Only `code_tests` runs one, in the sandbox.
Any thread may call these functions, and each completion takes bounded time and memory.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pulse_swarm.rewards import answers, matching
from pulse_swarm.rewards.code import attempt_in, passes_all
from pulse_swarm.rewards.code_cases import READ_COLUMNS, TEST_COLUMNS, cases_of
from pulse_swarm.rewards.worker import LimitedWorker
from pulse_swarm.sandbox.programs import TIMEOUT_SECONDS, ProgramResult, run_python

__all__ = ["ProgramResult", "code_tests", "exact_match", "format_check", "last_number", "math_answer", "run_python"]

_Completion = str | Sequence[Mapping[str, Any]]
_matches_pattern = LimitedWorker("pulse_swarm.rewards.patterns")


def exact_match(completions: Sequence[_Completion], answer: Sequence[object], **_: object) -> list[float]:
    """Returns 1 where what follows the thinking is the answer, white space around either aside."""
    return _match_rewards(str.__eq__, completions, answer)


def last_number(completions: Sequence[_Completion], answer: Sequence[object], **_: object) -> list[float]:
    """Returns 1 where the last number after the thinking is the answer's. Part of an expression is no number."""
    return _match_rewards(matching.same_last_number, completions, answer)


def math_answer(completions: Sequence[_Completion], answer: Sequence[object], **_: object) -> list[float]:
    """Returns 1 where the final answer after the thinking equals the answer's, as a number or by Math-Verify."""
    return _match_rewards(matching.same_final_answer, completions, answer)


def format_check(completions: Sequence[_Completion], format_pattern: str = "", **_: object) -> list[float]:
    """Returns 1 where the whole completion matches the pattern or, without one, where it marks a final answer."""
    texts = (_text(completion).strip() for completion in completions)
    if format_pattern:
        re.compile(format_pattern)  # a bad pattern raises here, where the worker would only return False
        return [float(_matches_pattern(format_pattern, text)) for text in texts]
    return [float(answers.has_mark(_after_thinking(text))) for text in texts]


def code_tests(
    completions: Sequence[_Completion],
    tests: Sequence[object] | None = None,
    *,
    test_timeout_seconds: float = TIMEOUT_SECONDS,
    **columns: Any,
) -> list[float]:
    """Returns 1 where the program after the thinking passes all of its row's tests. A row without any gets 0.

    Tests are asserts, a `check` function with an `entry_point` column, or pairs of input and output. Without `tests`,
    they are taken from the columns that public data sets have them in.
    """
    if tests is None and not any(name.strip().lower() in TEST_COLUMNS for name in columns):
        raise TypeError(f"code_tests needs a column of tests, named one of: {', '.join(TEST_COLUMNS)}")
    if tests is not None and len(tests) != len(completions):
        raise ValueError(f"there are {len(completions)} completions, and tests for {len(tests)}")
    given = {
        name: cells for name, cells in (columns | {"tests": tests}).items() if name.strip().lower() in READ_COLUMNS
    }
    attempts = []
    for number, completion in enumerate(completions):
        cases = cases_of({name: cells[number] for name, cells in given.items() if cells is not None})
        reply = _text(completion).rpartition("</think>")[2]
        prompt = _text(columns["prompts"][number]) if "prompts" in columns else ""
        attempts.append(attempt_in(reply, cases, prompt) if cases and "<think>" not in reply else None)
    return list(map(float, passes_all(attempts, test_timeout_seconds)))


def _match_rewards(
    same: Callable[[str, str], bool], completions: Sequence[_Completion], answer: Sequence[object]
) -> list[float]:
    """Compares each reply with its gold answer. An answer that is None, NaN or blank matches nothing."""
    replies = (_after_thinking(_text(completion)) for completion in completions)
    golds = ("" if gold is None or gold != gold else _after_thinking(str(gold)) for gold in answer)
    return [float(bool(reply and gold) and same(reply, gold)) for reply, gold in zip(replies, golds, strict=True)]


def _text(completion: _Completion) -> str:
    if isinstance(completion, str):
        return completion
    content = completion[-1].get("content") if completion else None
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return "" if content is None else str(content)


def _after_thinking(text: str) -> str:
    """Returns what follows the last `</think>`, or nothing if the thinking is unfinished."""
    reply = text.rpartition("</think>")[2]
    return "" if "<think>" in reply else reply.strip()
