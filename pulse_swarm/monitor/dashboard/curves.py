"""A run's figures by round, thinned out to what a chart can show."""

from collections.abc import Iterable, Sequence
from math import ceil, log2

from pulse_swarm.monitor.dashboard.chronicle import Chronicle
from pulse_swarm.monitor.dashboard.scene import Json
from pulse_swarm.monitor.dashboard.state import changed_share
from pulse_swarm.protocol.reports import reward_metric

MAX_POINTS = 200


def curves(chronicle: Chronicle, last: int | None) -> Json:
    """Each point is the mean of `width` rounds, and ends at a multiple of that, so that old points keep still."""
    head = chronicle.head.round
    first = max(0, head - last) if last else 0
    width = 2 ** ceil(log2(max(1, (head - first) / MAX_POINTS)))
    ends = [*range(ceil(first / width) * width, head, width), head]
    spans = [range(max(0, ceil(end / width) * width - width + 1), end + 1) for end in ends]
    rounds = [[chronicle.headers[number] for number in span if number] for span in spans]
    scores = [[chronicle.scores[number] for number in span if number in chronicle.scores] for span in spans]

    def of_function(metric: str) -> Json:
        return {
            "training": _means([header.figures.metrics.get(metric) for header in headers] for headers in rounds),
            "held_out": _means([score.metrics.get(metric) for score in some] for some in scores),
            "base": chronicle.scores[0].metrics.get(metric) if 0 in chronicle.scores else None,
        }

    total = {
        "training": _means([header.figures.reward for header in headers] for headers in rounds),
        "held_out": _means([score.score for score in some] for some in scores),
        "base": chronicle.scores[0].score if 0 in chronicle.scores else None,
    }
    several = chronicle.functions if len(chronicle.functions) > 1 else ()
    return {
        "width": width,
        "rounds": ends,
        "rewards": [total, *(of_function(reward_metric(function)) for function in several)],
        "changed": _means([changed_share(chronicle, header) for header in headers] for headers in rounds),
    }


def _means(points: Iterable[Sequence[float | None]]) -> list[float | None]:
    known = ([value for value in values if value is not None] for values in points)
    return [float(f"{sum(values) / len(values):.4g}") if values else None for values in known]
