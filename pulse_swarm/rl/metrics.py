"""A batch in figures, under the names that TRL's `GRPOTrainer` logs."""

from collections.abc import Sequence
from math import dist, sqrt
from statistics import fmean

from pulse_swarm.protocol.reports import WITHOUT_SIGNAL, mean_metrics, reward_metric
from pulse_swarm.rl.samples import Group, parts_in, rewards_in


def metrics_of(groups: Sequence[Group], **more: float) -> dict[str, float]:
    rewards = rewards_in(groups)
    found = {
        "reward_std": dist(rewards, [fmean(rewards)] * len(rewards)) / sqrt(max(1, len(rewards) - 1)),
        WITHOUT_SIGNAL: fmean(not group.has_signal for group in groups),
        "completions/mean_length": fmean(len(each.tokens) for group in groups for each in group.completions),
    }
    found |= {reward_metric(function): fmean(part) for function, part in parts_in(groups).items()}
    return mean_metrics([(found | more, 1)])
