"""What a trainer says of its steps, for people to read. It rides in the chain, and no rule of the run rests on it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from math import isfinite
from sys import intern
from typing import Annotated, Literal

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.schema import MAX_FIGURE, MAX_LABEL, Count, Figure, Frozen, Label, Many, Seconds

MAX_METRICS = 64
MAX_CREDITS = 256
WITHOUT_SIGNAL = "frac_reward_zero_std"

Fate = Literal["accepted", "stale", "rejected"]
Metrics = Annotated[dict[Label, Figure], Field(max_length=MAX_METRICS)]
"""Under TRL's names."""


class Credit(Frozen):
    """What became of so many of a peer's samples."""

    peer: PeerId
    fate: Fate
    samples: Count
    reason: Label = ""


class Report(Frozen):
    metrics: Metrics = Field(default_factory=dict)
    """Means over the steps."""
    sampling_seconds: Seconds = 0.0
    """Spent waiting for samples, or making them."""
    training_seconds: Seconds = 0.0
    scoring_seconds: Seconds = 0.0
    """Spent on held-out prompts."""
    late_samples: Count = 0
    """Those that were trained on for an earlier round, and missed it."""
    credits: Annotated[Many[Credit], Field(max_length=MAX_CREDITS)] = ()

    def plus(self, other: "Report", own_weight: int = 1, its_weight: int = 0) -> "Report":
        """The weights are for the metrics."""
        return Report(
            metrics=mean_metrics([(self.metrics, own_weight), (other.metrics, its_weight)]),
            sampling_seconds=self.sampling_seconds + other.sampling_seconds,
            training_seconds=self.training_seconds + other.training_seconds,
            scoring_seconds=self.scoring_seconds + other.scoring_seconds,
            late_samples=self.late_samples + other.late_samples,
            credits=_merged([*self.credits, *other.credits]),
        )


def crediting(peer: str, fate: Fate, samples: int, reason: str = "") -> Report:
    return Report(credits=(Credit(peer=peer, fate=fate, samples=samples, reason=reason[:MAX_LABEL]),))


def reward_metric(function: str) -> str:
    return f"rewards/{function[-100:]}/mean"


def mean_metrics(weighted: Iterable[tuple[Mapping[str, float], int]]) -> dict[str, float]:
    """Each over those that have it. What a report could not carry is left out."""
    totals: dict[str, float] = {}
    weights = Counter[str]()
    for metrics, weight in weighted:
        for name, value in metrics.items() if weight else ():
            totals[name] = totals.get(name, 0.0) + value * weight
            weights[name] += weight
    means = ((intern(name), total / weights[name]) for name, total in totals.items())
    return dict(
        islice(((name, mean) for name, mean in means if isfinite(mean) and abs(mean) < MAX_FIGURE), MAX_METRICS)
    )


def _merged(credits: Iterable[Credit]) -> tuple[Credit, ...]:
    """One for each peer and fate, with the latest reason. Accepted work is the last to lose its place."""
    found: dict[tuple[str, Fate], Credit] = {}
    for credit in credits:
        earlier = found.get(key := (credit.peer, credit.fate))
        found[key] = credit.model_copy(update={"samples": earlier.samples + credit.samples}) if earlier else credit
    return tuple(sorted(found.values(), key=lambda credit: credit.fate != "accepted")[:MAX_CREDITS])
