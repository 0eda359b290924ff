"""What nodes report for people to read: a trainer's steps, in the chain, and vitals. No rule depends on either."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from sys import intern
from typing import Annotated, Literal

from pydantic import Field

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.schema import MAX_FIGURE, MAX_LABEL, Count, Figure, Frozen, Hash, Label, Many, Seconds

MAX_METRICS = 64
MAX_CREDITS = 256
MAX_PEERS_NAMED = 8
WITHOUT_SIGNAL = "frac_reward_zero_std"
# In the order in which the dashboard offers them. TRL has no name for the last three.
BUILT_IN_METRICS = (
    *("grad_norm", "entropy", "clip_ratio/region_mean", "cispo_clip_ratio", "learning_rate", "kl", "loss"),
    *("completions/mean_length", "reward_std", WITHOUT_SIGNAL, "clip_ratio/low_mean", "clip_ratio/high_mean"),
    *("sampling/kl", "staleness", "annealing"),
)

Rate = Annotated[float, Field(ge=0, le=MAX_FIGURE)]
Fate = Literal["accepted", "stale", "rejected"]
Metrics = Annotated[dict[Label, Figure], Field(max_length=MAX_METRICS)]
"""Training metrics, under TRL's names."""


class Credit(Frozen):
    """What became of some of a peer's samples."""

    peer: PeerId
    fate: Fate
    samples: Count
    reason: Label = ""


class Report(Frozen):
    """The mean metrics, the times and the credits of a trainer's steps."""

    metrics: Metrics = Field(default_factory=dict)
    sampling_seconds: Seconds = 0.0
    """The time spent waiting for samples, or making them."""
    training_seconds: Seconds = 0.0
    scoring_seconds: Seconds = 0.0
    """The time spent on held-out prompts."""
    overlapped_seconds: Seconds = 0.0
    """The part of sampling and training that came before the last round's commit."""
    late_samples: Count = 0
    """The samples that were trained on for an earlier round, and missed it."""
    credits: Annotated[Many[Credit], Field(max_length=MAX_CREDITS)] = ()

    def plus(self, other: "Report", own_weight: int = 1, its_weight: int = 0) -> "Report":
        """Returns the sum of two reports, with the weighted mean of their metrics."""
        return Report(
            metrics=mean_metrics([(self.metrics, own_weight), (other.metrics, its_weight)]),
            sampling_seconds=self.sampling_seconds + other.sampling_seconds,
            training_seconds=self.training_seconds + other.training_seconds,
            scoring_seconds=self.scoring_seconds + other.scoring_seconds,
            overlapped_seconds=self.overlapped_seconds + other.overlapped_seconds,
            late_samples=self.late_samples + other.late_samples,
            credits=merged_credits([*self.credits, *other.credits]),
        )


def crediting(peer: str, fate: Fate, samples: int, reason: str = "") -> Report:
    return Report(credits=(Credit(peer=peer, fate=fate, samples=samples, reason=reason[:MAX_LABEL]),))


def reward_metric(function: str) -> str:
    return f"rewards/{function[-100:]}/mean"


def is_free_name(name: str) -> bool:
    """Returns whether reward code may log a metric under this name: one that is plain, and none of the product's."""
    is_taken = name in (*BUILT_IN_METRICS, "reward", "global_step") or re.fullmatch("rewards/.*/mean", name)
    return not is_taken and re.fullmatch(r"\w[\w ./@%-]{0,63}", name) is not None


def mean_metrics(weighted: Iterable[tuple[Mapping[str, float], int]]) -> dict[str, float]:
    """Returns the weighted mean of each metric over the entries that have it, less what a report cannot carry."""
    totals: dict[str, float] = {}
    weights = Counter[str]()
    for metrics, weight in weighted:
        for name, value in metrics.items() if weight else ():
            totals[name] = totals.get(name, 0.0) + value * weight
            weights[name] += weight
    means = ((intern(name), total / weights[name]) for name, total in totals.items())
    finite = ((name, mean) for name, mean in means if abs(mean) < MAX_FIGURE)  # which NaN is not
    return dict(islice(finite, MAX_METRICS))


def merged_credits(credits: Iterable[Credit]) -> tuple[Credit, ...]:
    """Returns one credit for each peer and fate, with the latest reason. Accepted work is the last to be cut."""
    found: dict[tuple[str, Fate], Credit] = {}
    for credit in credits:
        earlier = found.get(key := (credit.peer, credit.fate))
        found[key] = credit.model_copy(update={"samples": earlier.samples + credit.samples}) if earlier else credit
    return tuple(sorted(found.values(), key=lambda credit: credit.fate != "accepted")[:MAX_CREDITS])


class Connection(Frozen):
    """A connection to one peer, and its rates in bytes a second."""

    peer: PeerId
    relayed: bool
    received_per_second: Count
    sent_per_second: Count


class Traffic(Frozen):
    """The bytes of messages since the process started, without libp2p's own and what a bootstrap relays."""

    sent: Count = 0
    received: Count = 0
    connections: Annotated[Many[Connection], Field(max_length=MAX_PEERS_NAMED)] = ()
    """The busiest connections."""


class Vitals(Frozen):
    """A node's samples, delivered or trained on since it started, its traffic, and the peers that its round awaits."""

    samples: Count = 0
    samples_per_second: Rate = 0.0
    traffic: Traffic = Traffic()
    announced: Hash | None = None
    """The commit on which a trainer last announced a contribution."""
    awaiting: Annotated[Many[PeerId], Field(max_length=MAX_PEERS_NAMED)] = ()
