"""Built-in reward functions. They follow TRL's convention: batched, and called by keyword with the data's columns."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal

__all__ = ["exact_match", "last_number"]

RewardFunction = Callable[..., list[float]]

# A minus sign counts only where it cannot be a subtraction, and a comma only between groups of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?", re.ASCII)


def exact_match(completions: Sequence[str], answer: Sequence[object], **_: object) -> list[float]:
    """1 where the completion is the answer, white space around either aside."""
    return [float(text.strip() == str(right).strip()) for text, right in zip(completions, answer, strict=True)]


def last_number(completions: Sequence[str], answer: Sequence[object], **_: object) -> list[float]:
    """1 where the last number in the completion equals the last number in the answer."""
    pairs = ((_last_number(text), _last_number(str(right))) for text, right in zip(completions, answer, strict=True))
    return [float(given is not None and given == right) for given, right in pairs]


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


BUILT_IN: dict[str, RewardFunction] = {"exact_match": exact_match, "last_number": last_number}
