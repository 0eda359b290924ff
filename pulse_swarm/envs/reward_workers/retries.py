"""Scoring a batch so that a reward function's failure costs only the completions that cause it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pulse_swarm.envs.reward_workers.process import RewardError, RewardProcess, RewardProcessError

# A part of a batch gets this long, or so many times the slowest call that has succeeded, up to the batch's own limit.
PART_SECONDS, PART_SLACK = 10.0, 4
# What is left of a batch stays unscored once its failing calls have taken this long, or so many batches' limits.
FAILING_SECONDS, FAILING_LIMITS = 300.0, 5
# Or once so many lone completions have hung or crashed the process, and no part of the batch has been scored.
MAX_FRUITLESS_RESTARTS = 8


@dataclass(frozen=True)
class Grades:
    """What the reward functions made of a batch."""

    rewards: dict[str, list[float]]
    """By function. NaN where one returned None, and in all of them where any failed."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why a completion could not be scored, by its index."""


def grade_with_retries(
    reward_process: RewardProcess,
    arguments: Mapping[str, Sequence[Any]],
    trainer_state: Mapping[str, Any],
    group_size: int,
) -> Grades:
    """Scores the whole batch or, if that fails, halves of it down to groups, and then lone completions.

    Groups stay whole for as long as they can, since a function may compare a prompt's completions.
    """
    size = len(arguments["prompts"])
    attempts = _Attempts(reward_process, arguments, trainer_state)
    pending, failed_groups = [range(size)], []
    while pending:
        if not attempts.grade(span := pending.pop()):
            if half := len(span) // group_size // 2 * group_size:
                pending += [span[half:], span[:half]]
            elif len(span) > 1:
                failed_groups.append(span)
    for indices in zip(*failed_groups, strict=True):  # across groups, so that one bad row cannot use up the restarts
        for index in indices:
            attempts.grade(range(index, index + 1))
    return attempts.grades


class _Attempts:
    """The calls that are made for one batch, within its limits."""

    def __init__(
        self, reward_process: RewardProcess, arguments: Mapping[str, Sequence[Any]], trainer_state: Mapping[str, Any]
    ) -> None:
        self._grader, self._arguments, self._trainer_state = reward_process, arguments, trainer_state
        self._size = len(arguments["prompts"])
        self.grades = Grades({name: [math.nan] * self._size for name in reward_process.settings.reward_labels})
        self._seconds_left = max(FAILING_SECONDS, FAILING_LIMITS * reward_process.settings.reward_timeout_seconds)
        self._restarts = 0

    def grade(self, span: range) -> bool:
        """Scores these completions, unless the batch has been given up. Returns whether they are scored."""
        is_fruitless = self._restarts >= MAX_FRUITLESS_RESTARTS and len(self.grades.failures) == self._size
        if is_fruitless or self._seconds_left <= 0:
            return False
        part, began = (
            {name: values[span.start : span.stop] for name, values in self._arguments.items()},
            time.monotonic(),
        )
        seconds = math.inf if len(span) == self._size else max(PART_SECONDS, PART_SLACK * self._grader.slowest_seconds)
        try:
            rewards = self._grader.grade(part, self._trainer_state, seconds)
        except RewardError as error:
            self._seconds_left -= time.monotonic() - began
            self._restarts += len(span) == 1 and isinstance(error, RewardProcessError)
            self.grades.failures.update(dict.fromkeys(span, str(error)))
            return False
        for name, values in rewards.items():
            self.grades.rewards[name][span.start : span.stop] = values
        for index in span:
            self.grades.failures.pop(index, None)
        return True
