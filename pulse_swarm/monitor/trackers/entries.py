"""A history as a tracker takes it: metrics by step. A step is an inner step, as in TRL."""

from collections.abc import Mapping

from pulse_swarm.monitor.dashboard.chronicle import Chronicle
from pulse_swarm.monitor.dashboard.state import changed_share
from pulse_swarm.monitor.trackers.child import STEP
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.protocol.reports import WITHOUT_SIGNAL, reward_metric

Entry = dict[str, float]


def round_entry(chronicle: Chronicle, header: CommitHeader) -> Entry:
    figures, changed = header.figures, changed_share(chronicle, header)
    swarm: Entry = {"round": header.round, "trainers": len(header.contributors), "samples": figures.samples}
    swarm |= {f"bytes/{channel}": sizes["sent"] for channel, sizes in chronicle.sizes_of(header).items()}
    swarm |= {} if changed is None else {"weights_changed": changed}
    swarm |= {f"seconds/{phase}": spent for phase, spent in figures.phases._asdict().items()} if figures.phases else {}
    entry = _entry(chronicle, "train", header.round, figures.reward, figures.metrics)
    return entry | {f"swarm/{name}": value for name, value in swarm.items()}


def score_entry(chronicle: Chronicle, score: Evaluation) -> Entry:
    return _entry(chronicle, "eval", score.round, score.score, score.metrics)


def _entry(chronicle: Chronicle, mode: str, number: int, reward: float, metrics: Mapping[str, float]) -> Entry:
    """A trainer cannot add names of its own."""
    known = "loss", "reward_std", WITHOUT_SIGNAL, "completions/mean_length", *map(reward_metric, chronicle.functions)
    named = {"reward": reward} | {name: metrics[name] for name in known if name in metrics}
    step = number * chronicle.manifest.settings.swarm.inner_steps
    return {STEP: step} | {f"{mode}/{name}": value for name, value in named.items()}
