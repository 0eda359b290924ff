"""An experiment's plot and table, from its record. Usage: figures.py premise|learning|links"""

import sys
from itertools import accumulate
from statistics import fmean, median
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter, ScalarFormatter

import records
from timing import print_table

COLOURS = "#0a7a70", "#16202a", "#5558e3", "#e59a1a", "#c5303a", "#8a94a0"
PHASES = {
    "training": "#5558e3",
    "scoring": "#b860c9",
    "sampling": "#2596d1",
    "waiting": "#bcc6d0",
    "exchanging": "#0a7a70",
}
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e2e7ec",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "pulse-swarm",  # so that the same record gives the same file
}


def premise(results: Any, left: Axes, right: Axes) -> None:
    rows = []
    for (rate, steps), colour in zip(results.items(), (COLOURS[0], *COLOURS[2:]), strict=False):
        numbers, later = range(1, len(steps) + 1), steps[len(steps) // 2 :]
        left.plot(numbers, [step["changed"] for step in steps], color=colour, label=f"learning rate {rate}")
        right.plot(numbers, [step["compact"] for step in steps], color=colour)
        right.plot(numbers, [step["fast"] for step in steps], color=colour, linestyle=":")
        changed, compact, fast = (median(step[key] for step in later) for key in ("changed", "compact", "fast"))
        rows.append([rate, f"{changed:.2%}", f"{compact:,.0f}x", f"{16 / compact / changed:.1f}", f"{fast:,.0f}x"])
    left.set(xlabel="step", title="BF16 weights changed", ylim=0)
    left.yaxis.set_major_formatter(PercentFormatter(1))
    left.legend()
    right.set(xlabel="step", title="Times smaller than the checkpoint (dotted: fast)", yscale="log")
    right.yaxis.set_major_formatter(ScalarFormatter())
    print_table(["Learning rate", "Weights changed", "`compact`", "Bits a change", "`fast`"], rows)


def learning(results: Any, left: Axes, right: Axes) -> None:
    rows, dense_bytes = [], sum(entry["bytes"] for entry in results["dense"][0])
    for (name, seeds), colour in zip(results.items(), COLOURS, strict=True):
        sent = list(accumulate(fmean(entry["bytes"] for entry in entries) for entries in zip(*seeds, strict=True)))
        scored = [entry["round"] for entry in seeds[0] if entry["score"] is not None]
        scores = [[seed[number]["score"] for seed in seeds] for number in scored]
        line = {"color": colour, "label": name, "linestyle": ":" if name == "exact" else "-"}
        _with_range(left, scored, scores, line)
        if sent[-1]:  # a log axis has no place for 0 bytes
            _with_range(right, [sent[number] for number in scored[1:]], scores[1:], line)
        spreads = [f"{fmean(some):.2f} ({min(some):.2f} to {max(some):.2f})" for some in (scores[-3], scores[-1])]
        rows.append([name, *spreads, f"{sent[-1] / 1e6:,.0f}", f"{dense_bytes / sent[-1]:.0f}x" if sent[-1] else ""])
    left.set(xlabel="round", title="Held-out score", ylim=(0, 1))
    left.legend()
    right.set(xlabel="bytes between the trainers so far", title="Held-out score", ylim=(0, 1), xscale="log")
    right.xaxis.set_major_formatter(EngFormatter("B"))
    right.xaxis.set_minor_formatter(NullFormatter())
    print_table(
        ["", f"Score at round {scored[-3]}", f"At round {scored[-1]}", "MB between trainers", "Fewer than dense"], rows
    )


def _with_range(axes: Axes, places: list[float], scores: list[list[float]], line: dict[str, str]) -> None:
    """The line is the mean of the seeds, and its band their range."""
    axes.plot(places, list(map(fmean, scores)), marker=".", **line)
    axes.fill_between(places, [*map(min, scores)], [*map(max, scores)], color=line["color"], alpha=0.12, linewidth=0)


def links(results: Any, left: Axes, right: Axes) -> None:
    rows = []
    for (case, marks), colour in zip(results.items(), (COLOURS[1], COLOURS[0], COLOURS[4]), strict=True):
        left.plot(
            [mark["time"] / 60 for mark in marks], [mark["round"] for mark in marks], ".-", color=colour, label=case
        )
        marks = records.steady_links()[case]
        rounds, elapsed = len(marks) - 1, marks[-1]["time"] - marks[0]["time"]
        spent = {phase: fmean(mark["seconds"][phase] for mark in marks[1:]) for phase in PHASES}
        if case != "dense":
            right.barh(case, list(spent.values()), 0.6, [0, *accumulate(spent.values())][:-1], color=PHASES.values())
        traffic = (f"{up / 1e6:,.1f} / {down / 1e6:,.1f}" for up, down in records.bytes_a_round(marks).values())
        seconds = (f"{value:.1f}" for value in (spent["training"], spent["exchanging"]))
        rows.append([case, rounds, f"{3600 * rounds / elapsed:.1f}", *seconds, *traffic])
    left.set(xlabel="minutes", title="Rounds done")
    left.legend()
    right.set(xlabel="seconds", title="The mean round", ylim=(1.6, -0.9))
    right.grid(False, axis="y")
    right.legend(right.containers[0], PHASES, ncols=3, loc="upper left", fontsize="small")
    sites = ["A trainer, MB up / down", "A rollout node", "The bootstrap"]
    print_table(["", "Rounds", "An hour", "Training, s", "Exchanging, s", *sites], rows)


def main(experiment: str) -> None:
    with pyplot.rc_context(STYLE):
        figure, axes = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
        {"premise": premise, "learning": learning, "links": links}[experiment](records.load(experiment), *axes)
        figure.savefig(records.file_of(experiment).with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
