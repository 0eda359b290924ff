"""Retries parts of a batch, so that a reward function's failure costs only the completions that cause it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from pulse_swarm.envs.reward_workers.process import RewardError, RewardProcess, RewardProcessError

# A part of a batch gets this long, or so many times the slowest call that has succeeded, up to the batch's own limit.
PART_SECONDS, PART_SLACK = 10.0, 4
# What is left of a batch gets no reward once its failing calls have taken this long, or so many batches' limits.
FAILING_SECONDS, FAILING_LIMITS = 300.0, 5
# Or once so many lone completions have hung or crashed the process, and no part of the batch has a reward.
MAX_FRUITLESS_RESTARTS = 8


@dataclass(frozen=True)
class BatchRewards:
    """A batch's rewards, and the causes of those that are missing."""

    rewards: dict[str, list[float]]
    """By function. NaN where one returned None, and in all of them where any failed."""
    failures: dict[int, str]
    """Why a completion has no reward, by its index."""
    logged: list[dict[str, float]] = field(default_factory=list)
    """What each call passed to `log_metric`."""


def compute_with_retries(
    reward_process: RewardProcess,
    arguments: Mapping[str, Sequence[Any]],
    trainer_state: Mapping[str, Any],
    group_size: int,
) -> BatchRewards:
    """Computes a batch's rewards. If that fails, it retries halves of it down to groups, and then lone completions.

    Groups stay whole for as long as they can, since a function may compare a prompt's completions.
    """
    size, settings = len(arguments["prompts"]), reward_process.settings
    result = BatchRewards({name: [math.nan] * size for name in reward_process.labels}, {})
    seconds_left, restarts = max(FAILING_SECONDS, FAILING_LIMITS * settings.reward_timeout_seconds), 0

    def attempt(span: range) -> bool:
        """Computes these completions' rewards, unless the batch has been given up. Returns whether it did."""
        nonlocal seconds_left, restarts
        if seconds_left <= 0 or (restarts >= MAX_FRUITLESS_RESTARTS and len(result.failures) == size):
            return False
        part = {name: values[span.start : span.stop] for name, values in arguments.items()}
        seconds = math.inf if len(span) == size else max(PART_SECONDS, PART_SLACK * reward_process.slowest_seconds)
        began = time.monotonic()
        try:
            rewards = reward_process.compute(part, trainer_state, seconds, result.logged.append)
        except RewardError as error:
            seconds_left -= time.monotonic() - began
            restarts += len(span) == 1 and isinstance(error, RewardProcessError)
            result.failures.update(dict.fromkeys(span, str(error)))
            return False
        for name, values in rewards.items():
            result.rewards.setdefault(name, [math.nan] * size)[span.start : span.stop] = values
        for index in span:
            result.failures.pop(index, None)
        return True

    pending, failed_groups = [range(size)], []
    while pending:
        if not attempt(span := pending.pop()):
            if half := len(span) // group_size // 2 * group_size:
                pending += [span[half:], span[:half]]
            elif len(span) > 1:
                failed_groups.append(span)
    for indices in zip_longest(*failed_groups):  # across groups, so that one bad row cannot use up the restarts
        for index in (each for each in indices if each is not None):
            attempt(range(index, index + 1))
    return result
