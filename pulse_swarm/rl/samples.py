"""What is asked of a sampler, and what it returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isnan
from typing import Annotated, Self

from pydantic import Field, model_validator

from pulse_swarm.schema import Count, Frozen, Many

Tokens = Annotated[Many[Count], Field(min_length=1)]


class SamplingJob(Frozen):
    prompts: Annotated[Many[Tokens], Field(min_length=1)]
    samples_per_prompt: Annotated[int, Field(ge=1)]
    max_tokens: Annotated[int, Field(ge=1)]
    temperature: Annotated[float, Field(ge=0.01)]
    seed: Count

    @property
    def samples(self) -> int:
        return len(self.prompts) * self.samples_per_prompt


class Completion(Frozen):
    tokens: Tokens
    """Ends with a stop token unless it reached the limit."""
    log_probs: Many[Annotated[float, Field(le=0)]]
    """Of each token, at the job's temperature."""

    @model_validator(mode="after")
    def _one_log_prob_a_token(self) -> Self:
        if len(self.tokens) != len(self.log_probs):
            raise ValueError("there must be one log-prob for each token")
        return self


@dataclass(frozen=True)
class Group:
    """The scored completions of one prompt."""

    prompt: tuple[int, ...]
    completions: tuple[Completion, ...]
    rewards: tuple[float, ...]
    """NaN where no reward function applied."""
    parts: Mapping[str, tuple[float, ...]] = field(default_factory=dict, compare=False)
    """What each function gave, before its weight."""

    @property
    def has_signal(self) -> bool:
        return len(set(scored(self.rewards))) > 1


def scored(rewards: Iterable[float]) -> list[float]:
    return [reward for reward in rewards if not isnan(reward)]


def rewards_in(groups: Iterable[Group]) -> list[float]:
    return scored(reward for group in groups for reward in group.rewards)


def parts_in(groups: Iterable[Group]) -> dict[str, list[float]]:
    """By function, for those that applied to anything."""
    found: dict[str, list[float]] = {}
    for name, rewards in (part for group in groups for part in group.parts.items()):
        found.setdefault(name, []).extend(scored(rewards))
    return {name: rewards for name, rewards in found.items() if rewards}
