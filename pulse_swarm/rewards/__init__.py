"""Built-in reward functions. They follow TRL's convention: batched, and called by keyword with the data's columns.

A completion is text or, for conversational prompts, a list of messages. None is ever evaluated as code.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pulse_swarm.rewards import answers

__all__ = ["exact_match", "format_check", "last_number", "math_answer"]

_Completions = Sequence[str | Sequence[Mapping[str, Any]]]


def exact_match(completions: _Completions, answer: Sequence[object], **_: object) -> list[float]:
    """1 where the completion is the answer, white space around either aside."""
    return [float(text.strip() == right.strip()) for text, right in _pairs(completions, answer)]


def last_number(completions: _Completions, answer: Sequence[object], **_: object) -> list[float]:
    """1 where the last number in the completion equals the last number in the answer."""
    numbers = (map(answers.last_decimal, pair) for pair in _pairs(completions, answer))
    return [float(given is not None and given == right) for given, right in numbers]


def math_answer(completions: _Completions, answer: Sequence[object], **_: object) -> list[float]:
    """1 where the final answers agree: what `\\boxed{}`, `####` or `<answer>` marks, or else the last number."""
    return [float(answers.agree(text, right)) for text, right in _pairs(completions, answer)]


def format_check(completions: _Completions, format_pattern: str = "", **_: object) -> list[float]:
    """1 where the whole completion matches the regular expression or, without one, where it marks a final answer."""
    texts = (_text(completion).strip() for completion in completions)
    if format_pattern:
        return [float(re.fullmatch(format_pattern, text, re.DOTALL) is not None) for text in texts]
    return [float(bool(answers.marked(text))) for text in texts]


def _pairs(completions: _Completions, answer: Sequence[object]) -> Iterator[tuple[str, str]]:
    return zip(map(_text, completions), map(str, answer), strict=True)


def _text(completion: str | Sequence[Mapping[str, Any]]) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


BUILT_IN: dict[str, Callable[..., list[float]]] = {
    function.__name__: function for function in (math_answer, exact_match, last_number, format_check)
}
NEED_ANSWERS = frozenset(BUILT_IN) - {"format_check"}
