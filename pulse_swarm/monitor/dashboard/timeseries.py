"""A run's statistics by round, and the curves that the charts draw from them."""

from collections.abc import Iterable, Mapping
from math import ceil, log2
from statistics import median
from typing import Any

from pulse_swarm.config.settings import Settings
from pulse_swarm.protocol.amendments import changes_between
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.credit import Credits
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.protocol.reports import BUILT_IN_METRICS, MAX_METRICS, is_free_name, reward_metric

TYPICAL_ROUNDS = 5
MAX_POINTS = 200
MAX_AMENDMENTS = 32

Json = dict[str, Any]
Sizes = dict[str, dict[str, int]]
"""For each channel, the bytes that were sent and those that dense sync would take."""


class Timeseries:
    """One history's commit headers, scores and totals. It is updated as the head moves, so no request walks it all."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.headers = [chain.root]
        self.scores: dict[int, Evaluation] = {}  # by round
        self.amended: list[CommitHeader] = []
        """The first round under each amendment."""
        self.credits = Credits(chain)
        self.totals: Sizes = {channel: {"sent": 0, "dense": 0} for channel in ("updates", "patches")}
        self._reported: dict[str, None] = {}  # the names of metrics
        self.version = 0  # grows with every change

    @property
    def manifest(self) -> Manifest:
        return self.chain.orders.manifest

    @property
    def settings(self) -> Settings:
        return self.manifest.settings

    @property
    def functions(self) -> list[str]:
        return self.settings.task.reward_labels

    @property
    def comparable_scores(self) -> list[Evaluation]:
        """The latest score and the earlier ones that compare with it, oldest first."""
        numbers = sorted(self.scores)
        return [self.scores[n] for n in numbers if self.headers[n].scoring == self.headers[numbers[-1]].scoring]

    @property
    def head(self) -> CommitHeader:
        return self.headers[-1]

    @property
    def round_seconds(self) -> float | None:
        """The median duration of the latest rounds, or None before the first."""
        return median(sum(header.stats.phases) for header in self.latest(TYPICAL_ROUNDS)) if self.head.round else None

    @property
    def metric_names(self) -> list[str]:
        """The metrics that trainers have reported, besides rewards. Only a run with reward code has its own."""
        own = [name for name in self._reported if name not in BUILT_IN_METRICS]
        return [*(name for name in BUILT_IN_METRICS if name in self._reported), *own]

    def latest(self, rounds: int | None) -> list[CommitHeader]:
        """Returns the latest commit headers, oldest first. Round 0 is never among them."""
        return self.headers[max(1, len(self.headers) - rounds) if rounds is not None else 1 :]

    def follow(self, head: CommitHeader, reported: Iterable[Evaluation] = ()) -> None:
        """Moves to `head`, and adds the `reported` scores of rounds for which no commit carries one yet."""
        self.credits.follow(head)
        fork = self.chain.fork_point(self.head, head)
        while self.head is not fork:
            undone = self.headers.pop()
            self.scores.pop(undone.round, None)
            self.amended = [header for header in self.amended if header is not undone]
            self._count(undone, -1)
        for header in self.chain.between(fork, head):
            self.amended += [header] * (header.config != self.head.config)
            self.headers.append(header)
            self._count(header, 1)
            self._note_names(header.stats.metrics)
            self.scores |= {score.round: score for score in header.stats.evaluations if self._is_of_history(score)}
        for score in reported:
            if score.round not in self.scores and self._is_of_history(score):
                self.scores[score.round] = score
                self.version += 1

    def amendments(self) -> list[Json]:
        """Returns the latest amendments: from which round each holds, what it changed, and whether scores restart."""
        rows, manifests = [], self.chain.orders.manifests
        for header in self.amended[-MAX_AMENDMENTS:]:
            before = self.headers[header.round - 1]
            old, new = manifests.get(before.config), manifests.get(header.config)
            changes = [change.name for change in changes_between(old, new)] if old and new else []
            rows.append({"round": header.round, "changes": changes, "new_scores": before.scoring != header.scoring})
        return rows

    def is_outdated(self, number: int, head_seconds: float, limit_seconds: float) -> bool:
        """Returns whether the round after `number` is older than the limit, if the head is `head_seconds` old."""
        seconds, later = head_seconds, self.head.round
        while seconds <= limit_seconds and later > number + 1:
            seconds, later = seconds + sum(self.headers[later].stats.phases), later - 1
        return seconds > limit_seconds

    def sizes_of(self, header: CommitHeader) -> Sizes:
        """Returns the bytes of the blobs that a commit names. Each counts once, however many peers fetched it."""
        stats, parameters = header.stats, self.manifest.parameters
        return {
            "updates": {"sent": stats.update_bytes, "dense": 4 * parameters * (len(header.contributors) + 1)},
            "patches": {"sent": stats.patch_bytes, "dense": 2 * parameters},
        }

    def changed_share(self, header: CommitHeader) -> float:
        """Returns the share of the BF16 weights that a round changed. Round 0 changed none."""
        return header.stats.changed / max(1, self.manifest.parameters)

    def _count(self, header: CommitHeader, sign: int) -> None:
        self.version += 1
        for channel, sizes in self.sizes_of(header).items():
            for kind, size in sizes.items():
                self.totals[channel][kind] += sign * size

    def _note_names(self, metrics: Iterable[str]) -> None:
        for name in (name for name in metrics if name not in self._reported):
            has_code = any(each.settings.task.custom_code for each in self.chain.orders.manifests.values())
            if name in BUILT_IN_METRICS or (has_code and len(self._reported) < MAX_METRICS and is_free_name(name)):
                self._reported[name] = None

    def _is_of_history(self, score: Evaluation) -> bool:
        return score.round < len(self.headers) and self.headers[score.round].id == score.commit


def curves(series: Timeseries, last: int | None, chosen: str = "") -> Json:
    """Returns the charts' points for the `last` rounds, or for all: of the rewards, and of one `chosen` metric.

    Each point is the mean of `width` rounds and ends at a multiple of that, so old points do not move.
    """
    head, base = series.head.round, None if series.head.scoring else series.scores.get(0)
    first = max(0, head - last) if last else 0
    width = 2 ** ceil(log2(max(1, (head - first) / MAX_POINTS)))
    ends = [*range(ceil(first / width) * width, head, width), head]
    spans = [range(max(0, ceil(end / width) * width - width + 1), end + 1) for end in ends]
    rounds = [[series.headers[number] for number in span if number] for span in spans]
    scored = [[number for number in span if number in series.scores] for span in spans]
    # A point that spans an amendment has only the scores that compare with its last.
    scores = [
        [series.scores[n] for n in some if series.headers[n].scoring == series.headers[some[-1]].scoring]
        for some in scored
    ]

    def reward_curve(metric: str | None) -> Json:
        def pick(total: float, metrics: Mapping[str, float]) -> float | None:
            return metrics.get(metric) if metric else total

        return {
            "training": _means([pick(h.stats.reward, h.stats.metrics) for h in headers] for headers in rounds),
            "held_out": _means([pick(score.score, score.metrics) for score in some] for some in scores),
            "base": base and pick(base.score, base.metrics),
        }

    metrics = [None, *map(reward_metric, series.functions)] if len(series.functions) > 1 else [None]
    changed = _means(map(series.changed_share, headers) for headers in rounds)
    names = series.metric_names
    chosen = chosen if chosen in names or not names else names[0]
    values = _means([header.stats.metrics.get(chosen) for header in headers] for headers in rounds)
    return {
        "width": width,
        "rounds": ends,
        "rewards": list(map(reward_curve, metrics)),
        "changed": changed,
        "amendments": series.amendments(),
        "metric": {"names": names, "name": chosen, "values": values},
    }


def _means(points: Iterable[Iterable[float | None]]) -> list[float | None]:
    known = ([value for value in values if value is not None] for values in points)
    return [float(f"{sum(values) / len(values):.4g}") if values else None for values in known]
