"""Completions with their rewards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isnan

from pulse_swarm.protocol.jobs import Completion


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
