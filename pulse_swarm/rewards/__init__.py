"""Built-in reward functions. They follow TRL's convention: batched, and called by keyword with the data's columns.

A completion is text or, for conversational prompts, a list of messages. None is ever evaluated as code. Any thread
may call these functions, and each completion takes bounded time and memory.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pulse_swarm.rewards import answers, matching
from pulse_swarm.rewards.worker import LimitedWorker

__all__ = ["exact_match", "format_check", "last_number", "math_answer"]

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


BUILT_IN: dict[str, Callable[..., list[float]]] = {
    function.__name__: function for function in (math_answer, exact_match, last_number, format_check)
}
NEED_ANSWERS = frozenset(BUILT_IN) - {"format_check"}
