"""An experiment's plot and table, from its record. Usage: figures.py premise|learning|volunteers|links"""

import sys
from itertools import accumulate
from statistics import fmean, median
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter, ScalarFormatter

import records
from timing import print_table

COLOURS = "#0a7a70", "#16202a", "#5558e3", "#e59a1a", "#c5303a", "#8a94a0"
PHASES = {
    "training": "#5558e3",
    "overlapped": "#a3a5f2",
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


def learning(results: Any, *panels: Axes) -> None:
    rows: dict[str, list[str]] = {}
    for (case, arms), axes in zip(results.items(), panels, strict=True):
        for (name, arm), colour in zip(arms.items(), (COLOURS[1], COLOURS[0], *COLOURS[2:]), strict=True):
            rounds = [point[0] for point in arm["curves"][0]]
            scores = [[score for _, score, _ in points] for points in zip(*arm["curves"], strict=True)]
            _with_range(axes, rounds, scores, {"color": colour, "label": name})
            finals = [fmean(score for _, score, _ in curve[-3:]) for curve in arm["curves"]]
            sent = fmean(share for curve in arm["curves"] for _, _, share in curve[1:])
            cell = f"{fmean(finals):.2f} ({min(finals):.2f}-{max(finals):.2f}), {arm['rate'] * 1e5:g}"
            rows.setdefault(name, []).append(cell + f", {sent:.0%}" * (0 < sent < 0.99))
        axes.set(xlabel="round", title=f"Held-out score: {case}", ylim=0)
    panels[0].legend(fontsize="small")
    print_table(["Score (range), rate in 1e-5, entries sent", *results], ([n, *row] for n, row in rows.items()))


def volunteers(results: Any, left: Axes, right: Axes) -> None:
    simulated, rows = results.pop("simulated"), []
    names = list(next(iter(simulated.values())))
    counts = list(map(int, names))
    for (task, found), colour in zip(results.items(), (COLOURS[0], COLOURS[2]), strict=True):
        rounds = found["rounds"]
        _with_range(
            left, counts, [rounds[n] for n in names], {"color": colour, "label": f"{task}, to {found['target']}"}
        )
        left.plot(counts[-1], fmean(rounds[f"{counts[-1]}, averaged"]), "x", color=colour)
        rows += [[f"{task}, {name}", f"{fmean(r):.1f} ({min(r):g} to {max(r):g})"] for name, r in rounds.items()]
        for (case, timings), style in zip(simulated.items(), (":", "--", "-"), strict=True):
            seconds = [
                fmean(rounds[count + f", {timed['overlapped']} overlapped" * bool(timed["overlapped"])])
                * timed["seconds"]
                for count, timed in timings.items()
            ]
            gains = [seconds[0] / each for each in seconds]
            right.plot(counts, gains, style, marker=".", color=colour, label=case if colour == COLOURS[0] else None)
            rows.append([f"{task}, {case}", ", ".join(f"{gain:.1f}x" for gain in gains)])
    left.set(title="Measured: rounds to a score (x: plain averaging)")
    right.set(title="Simulated: times sooner than one trainer")
    for axes in (left, right):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="trainers, with the same work each", ylim=0)
        axes.set_xticks(counts, map(str, counts))
        axes.legend()
    print_table(["Trainers", "Rounds, or times sooner"], rows)


def _with_range(axes: Axes, places: list[float], scores: list[list[float]], line: dict[str, str]) -> None:
    """The line is the mean of the seeds, and its band their range."""
    axes.plot(places, list(map(fmean, scores)), marker=".", **line)
    axes.fill_between(places, [*map(min, scores)], [*map(max, scores)], color=line["color"], alpha=0.12, linewidth=0)


def links(results: Any, left: Axes, right: Axes) -> None:
    rows = []
    for (case, runs), colour in zip(records.steady_links().items(), (COLOURS[1], COLOURS[0], COLOURS[4]), strict=True):
        for number, marks in enumerate(results[case]):
            times, label = [mark["time"] / 60 for mark in marks], case if number == 0 else None
            left.plot(times, [mark["round"] for mark in marks], ".-", color=colour, label=label)
        rounds = [mark for marks in runs for mark in marks[1:]]
        spent = {phase: fmean(mark["seconds"][phase] for mark in rounds) for phase in PHASES}
        right.barh(case, list(spent.values()), 0.6, [0, *accumulate(spent.values())][:-1], color=PHASES.values())
        shares = [_training_share(marks[1:]) for marks in runs]
        steps = [3600 * sum(m["steps"] for m in marks[1:]) / (marks[-1]["time"] - marks[0]["time"]) for marks in runs]
        up, down = (fmean(way) / 1e6 for way in zip(*(records.bytes_a_round(m)["trainer"] for m in runs), strict=True))
        training = f"{fmean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        pace = f"{fmean(steps):.0f} ({min(steps):.0f} to {max(steps):.0f})"
        rows.append([case, training, pace, f"{spent['exchanging']:.1f}", f"{up:.1f} / {down:.1f}"])
    left.set(xlabel="minutes", title="Rounds done")
    left.legend()
    right.set(xlabel="seconds", title="The mean round", ylim=(2.6, -1.1))
    right.grid(False, axis="y")
    right.legend(right.containers[0], PHASES, ncols=3, loc="upper left", fontsize="small")
    print_table(["", "Time in training", "A trainer's steps an hour", "Idle in the exchange, s", "MB up / down"], rows)


def _training_share(rounds: Any) -> float:
    training = sum(mark["seconds"]["training"] + mark["seconds"]["overlapped"] for mark in rounds)
    return training / sum(sum(mark["seconds"].values()) for mark in rounds)


def main(experiment: str) -> None:
    with pyplot.rc_context(STYLE):
        lines = 2 if experiment == "learning" else 1
        figure, axes = pyplot.subplots(lines, 2, figsize=(10, 3.6 * lines), layout="constrained")
        plot = {"premise": premise, "learning": learning, "volunteers": volunteers, "links": links}[experiment]
        plot(records.load(experiment), *axes.flat)
        figure.savefig(records.file_of(experiment).with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
