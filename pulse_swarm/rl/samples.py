"""Completions with their rewards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isclose, isnan

from pulse_swarm.protocol.jobs import Completion

# Rewards closer than this differ only by rounding: a few ulps of FP32, or what is left when FP64 terms cancel.
# Adam would scale such noise up to a full step.
ROUNDING_RELATIVE, ROUNDING_ABSOLUTE = 5e-7, 1e-12


@dataclass(frozen=True)
class Group:
    """The scored completions of one prompt."""

    prompt: tuple[int, ...]
    completions: tuple[Completion, ...]
    rewards: tuple[float, ...]
    """NaN where no reward function applied, or one failed."""
    parts: Mapping[str, tuple[float, ...]] = field(default_factory=dict, compare=False)
    """What each function gave, before its weight."""
    failures: tuple[str, ...] = field(default=(), compare=False)
    """A message that names the row, for each completion on which a reward function failed."""

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ by more than rounding."""
        rewards = scored(self.rewards) or [0.0]
        return not isclose(min(rewards), max(rewards), rel_tol=ROUNDING_RELATIVE, abs_tol=ROUNDING_ABSOLUTE)


def scored(rewards: Iterable[float]) -> list[float]:
    return [reward for reward in rewards if not isnan(reward)]


def rewards_in(groups: Iterable[Group]) -> list[float]:
    return scored(reward for group in groups for reward in group.rewards)


def failures_in(groups: Iterable[Group]) -> list[str]:
    return [failure for group in groups for failure in group.failures]


def parts_in(groups: Iterable[Group]) -> dict[str, list[float]]:
    """By function, for those that applied to anything."""
    found: dict[str, list[float]] = {}
    for name, rewards in (part for group in groups for part in group.parts.items()):
        found.setdefault(name, []).extend(scored(rewards))
    return {name: rewards for name, rewards in found.items() if rewards}
