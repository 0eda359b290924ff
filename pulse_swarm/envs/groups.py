"""Groups of completions with their rewards, and statistics over them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import dist, fsum, isclose, isnan, sqrt
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import Field

from pulse_swarm.protocol.reports import WITHOUT_SIGNAL, is_free_name, mean_metrics, reward_metric
from pulse_swarm.protocol.sampling import Completion

# Rewards closer than this differ only by rounding: a few ulps of FP32, or what is left when FP64 terms cancel.
# Adam would scale such noise up to a full step.
ROUNDING_RELATIVE, ROUNDING_ABSOLUTE = 5e-7, 1e-12
MAX_PLACES = 1 << 16


class Turn(NamedTuple):
    """Where the model wrote in an episode's tokens, and which of the group's sources sampled that."""

    number: int
    start: int
    stop: int
    source: int = 0


class Episode(Completion):
    """A completion of several turns. The tokens between those are tools' results, which nothing is learned from."""

    prompt: tuple[int, ...]
    """An environment may give each episode of a group its own."""
    turns: tuple[Turn, ...]
    transcript: Any = Field(default=None, exclude=True, repr=False)


def turns_of(completion: Completion) -> tuple[Turn, ...]:
    return completion.turns if isinstance(completion, Episode) else (Turn(0, 0, len(completion.tokens)),)


def generated_tokens(completion: Completion) -> int:
    return sum(turn.stop - turn.start for turn in turns_of(completion))


@dataclass(frozen=True)
class Group:
    """The rewarded completions of one prompt."""

    prompt: tuple[int, ...]
    completions: tuple[Episode | Completion, ...]
    rewards: tuple[float, ...]
    """NaN where no reward function applied, or one failed."""
    parts: Mapping[str, tuple[float, ...]] = field(default_factory=dict, compare=False)
    """What each function gave, before its weight."""
    failures: tuple[str, ...] = field(default=(), compare=False)
    """A message that names the row, for each completion on which a reward function failed."""
    logged: Mapping[str, float] = field(default_factory=dict, compare=False)
    """The means of what the functions passed to `log_metric`, over the groups that were rewarded with this one."""

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ by more than rounding."""
        rewards = without_nan(self.rewards) or [0.0]
        return _is_below(min(rewards), max(rewards))


def part_number(place: int, source: int) -> int:
    """Numbers what one source has sampled of the group at a place in a batch. That is what an audit judges."""
    return place + source * MAX_PLACES


def place_and_source(number: int) -> tuple[int, int]:
    return number % MAX_PLACES, number // MAX_PLACES


def part_of(groups: Sequence[Group], number: int) -> Group:
    """Returns a part as a group of its own, in which other sources' turns are masked as tools' results are."""
    place, source = place_and_source(number)

    def masked(episode: Episode) -> Episode:
        return episode.model_copy(
            update={"turns": tuple(t._replace(source=0) for t in episode.turns if t.source == source)}
        )

    completions = (masked(each) if isinstance(each, Episode) else each for each in groups[place].completions)
    return replace(groups[place], completions=tuple(completions))


def _is_below(reward: float, best: float) -> bool:
    return reward < best and not isclose(reward, best, rel_tol=ROUNDING_RELATIVE, abs_tol=ROUNDING_ABSOLUTE)


def unsolved_share(groups: Iterable[Group]) -> float:
    """Returns the share of a batch's completions that got less than the best of their group.

    Groups that failed throughout are left out, so that a task that is too hard does not look solved.
    """
    scored = [rewards for group in groups if (rewards := without_nan(group.rewards))]
    tops, short, total = list(map(max, scored)), 0, 0
    best = max(tops, default=0.0)
    for rewards, top in zip(scored, tops, strict=True):
        below = sum(_is_below(reward, top) for reward in rewards)
        if below or not _is_below(top, best):
            short, total = short + below, total + len(rewards)
    return short / max(1, total)


def without_nan(rewards: Iterable[float]) -> list[float]:
    return [reward for reward in rewards if not isnan(reward)]


def rewards_in(groups: Iterable[Group]) -> list[float]:
    return without_nan(reward for group in groups for reward in group.rewards)


def failures_in(groups: Iterable[Group]) -> list[str]:
    return [failure for group in groups for failure in group.failures]


def parts_in(groups: Iterable[Group]) -> dict[str, list[float]]:
    """Returns the rewards by function, for those functions that applied to anything."""
    found: dict[str, list[float]] = {}
    for name, rewards in (part for group in groups for part in group.parts.items()):
        found.setdefault(name, []).extend(without_nan(rewards))
    return {name: rewards for name, rewards in found.items() if rewards}


def metrics_of(groups: Sequence[Group], **more: float) -> dict[str, float]:
    """Returns a batch's metrics, under the names that TRL's `GRPOTrainer` logs."""
    rewards, lengths = rewards_in(groups), [generated_tokens(each) for group in groups for each in group.completions]
    found = {
        "reward_std": dist(rewards, [fmean(rewards)] * len(rewards)) / sqrt(max(1, len(rewards) - 1)),
        WITHOUT_SIGNAL: fmean(not group.has_signal for group in groups),
        "completions/mean_length": fmean(lengths),
        # The sampler's mean surprise estimates its entropy, also of the groups that no forward pass reads.
        "entropy": -fsum(p for group in groups for each in group.completions for p in each.logprobs) / sum(lengths),
    }
    found |= {reward_metric(function): fmean(part) for function, part in parts_in(groups).items()}
    logged = mean_metrics((group.logged, 1) for group in groups)
    return mean_metrics([(found | more | {name: logged[name] for name in logged if is_free_name(name)}, 1)])
