"""500 tiny rounds in which nodes keep dying, freezing and joining. What the steady ones use must level off."""

import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from pulse_swarm.envs.datasets.rows import Row, format_rows
from pulse_swarm.model.tiny import write_tiny_model
from support.processes import ENDLESS, Swarm, hashes_in, overlapped_share

ROUNDS, ROUNDS_PER_LINE, ROUNDS_PER_SAMPLE = 500, 100, 5
# The last hundred rounds may use this many times what the second hundred did, and this much more.
TOLERANCE = {"memory, MB": (1.03, 10), "blobs, MB": (1.25, 0), "descriptors": (1, 3)}
# Requests in flight hold descriptors, and their number swings. A leak raises the least.
STATISTIC = {"descriptors": min}


def usage(process):
    """Of the process and its daemon."""
    family = [psutil.Process(process.popen.pid), process.daemon]

    def megabytes(pattern):
        return sum(size_of(path) for path in process.folder.glob(pattern)) / 1e6

    return {
        "memory, MB": sum(member.memory_info().rss for member in family) / 1e6,
        "blobs, MB": megabytes("blobs/*"),
        "descriptors": sum(member.num_fds() for member in family),
        "commits, MB": megabytes("commits/*"),
        "log, MB": megabytes("events*"),
    }


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


class Churn:
    """A trainer and a rollout node take turns to be harmed, as soon as they are back at work."""

    def __init__(self, swarm, address, observer):
        self._swarm, self._address, self._observer = swarm, address, observer
        self._names = itertools.count(2)
        self._harms = itertools.cycle(itertools.product(["restart", "freeze", "replace"], ["trainer", "rollout"]))
        self._nodes = {role: self._start(f"{role}-{next(self._names)}") for role in ("trainer", "rollout")}
        self._frozen, self._since = None, 0
        self.stalls = []  # from each harm to a trainer until the second commit after it

    def step(self):
        if self._frozen:
            self._frozen.signal(signal.SIGCONT)
            self._frozen = None
        if all(map(self._is_back, self._nodes.values())):
            harm, role = next(self._harms)
            node, began = self._nodes[role], time.monotonic()
            if harm == "freeze":
                self._frozen = node
                node.signal(signal.SIGSTOP)
            else:
                node.kill()
            self._since = self._observer.reach(self._observer.events("synced")[-1]["round"] + 2)["round"]
            self.stalls.append(time.monotonic() - began)
            if harm != "freeze":
                name = node.folder.name if harm == "restart" else f"{role}-{next(self._names)}"
                self._nodes[role] = self._start(name)

    def _is_back(self, node):
        return any(event["round"] > self._since for event in node.events("synced")[-1:])

    def _start(self, name):
        return self._swarm.node(name, self._address)


def main(folder):
    write_tiny_model(folder / "model")
    with Swarm(folder, folder / "model") as swarm:
        # Random answers and a high temperature keep the updates coming, which a solved task would not.
        swarm.write_run(rounds=ENDLESS, temperature=5.0, eval_every=10, save_every=0)
        rows = [Row(" ".join(f"{n:04}"), {"answer": str(random.Random(n).randrange(10))}) for n in range(10_000)]
        (folder / "prompts.jsonl").write_text(format_rows(rows))
        bootstrap = swarm.bootstrap()
        steady = [bootstrap, *(swarm.node(name, bootstrap.address) for name in ("trainer-1", "rollout-1"))]
        churn, samples, began = Churn(swarm, bootstrap.address, steady[1]), [], time.monotonic()
        for number in range(ROUNDS_PER_SAMPLE, ROUNDS + 1, ROUNDS_PER_SAMPLE):
            steady[1].reach(number)
            samples.append([usage(process) for process in steady])
            churn.step()
            if number % ROUNDS_PER_LINE == 0:
                seconds = time.monotonic() - began
                print(f"round {number} after {seconds:.0f} s and {len(churn.stalls)} faults", flush=True)
        steady[2].reach(ROUNDS)
        assert hashes_in(steady[1].folder)[ROUNDS] == hashes_in(steady[2].folder)[ROUNDS]
        assert not any(process.events("rejected") for process in steady)
        share = overlapped_share(steady[1])
        assert share > 0
    print(f"The steady trainer took {share:.0%} of its steps during an exchange")
    print(f"The longest wait for two more commits after a fault: {max(churn.stalls):.1f} s")
    return report([process.folder.name for process in steady], samples)


def report(names, samples):
    """Prints the median or the least of each hundred rounds, and returns what has not levelled off."""
    span, growing = ROUNDS_PER_LINE // ROUNDS_PER_SAMPLE, []
    for (place, name), measure in itertools.product(enumerate(names), samples[0][0]):
        series = [sample[place][measure] for sample in samples]
        statistic = STATISTIC.get(measure, median)
        levels = [statistic(series[start : start + span]) for start in range(0, len(series), span)]
        print(f"{name:10} {measure:12}", *(f"{value:8.1f}" for value in levels))
        if measure in TOLERANCE and levels[-1] > TOLERANCE[measure][0] * levels[1] + TOLERANCE[measure][1]:
            growing.append(f"{measure.split(',')[0]} of {name}")
    return growing


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="pulse-soak-") as scratch:
        growing = main(Path(scratch))
    sys.exit(f"Still growing: {', '.join(growing)}" if growing else None)
