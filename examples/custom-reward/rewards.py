"""Reward functions as TRL's GRPOTrainer takes them. Each column of words.csv arrives as a list, by its name."""

import re

Completions = list[list[dict[str, str]]]


def words_in(completion: list[dict[str, str]]) -> list[str]:
    return re.findall(r"[a-z']+", completion[0]["content"].lower())


def uses_the_word(completions: Completions, word: list[str], **kwargs: object) -> list[float]:
    return [float(wanted in words_in(completion)) for completion, wanted in zip(completions, word, strict=True)]


def has_the_length(completions: Completions, length: list[int], **kwargs: object) -> list[float]:
    """Partial credit gives a signal even when no completion is exactly right."""
    pairs = zip(completions, length, strict=True)
    return [1 / (1 + abs(len(words_in(completion)) - wanted)) for completion, wanted in pairs]
