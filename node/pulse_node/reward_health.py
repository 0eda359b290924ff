"""Reporting a trainer's reward failures, and stopping it when they leave it nothing to train on."""

from collections import deque
from collections.abc import Sequence

from pulse_swarm.envs.environment import why_unrewarded
from pulse_swarm.envs.groups import Group, failures_in, rewards_in
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.swarm.membership import Membership

# Rewards "keep failing" when they have in so many of the latest batches, on this share of all those completions.
RECENT_BATCHES, FAILING_BATCHES, FAILING_SHARE = 8, 3, 0.1
# A trainer stops after so many of its own batches in a row without any reward. Functions that have worked get about
# half an hour, as a service that they call may come back.
MAX_EMPTY_BATCHES, MAX_EMPTY_BATCHES_AFTER_SUCCESS = 5, 35
MAX_PAUSE_SECONDS = 60.0


class RewardHealth:
    """How the reward functions have done on a trainer's latest batches."""

    def __init__(self, events: EventLog, membership: Membership) -> None:
        self._events, self._membership = events, membership
        self._recent: deque[tuple[int, int]] = deque(maxlen=RECENT_BATCHES)  # completions: unscored, and all
        self._has_worked = False
        self._empty_batches = 0
        self._reason = ""
        self.is_failing = False
        """Whether the latest batch got no reward at all."""

    def report(self, groups: Sequence[Group], sampler: str, *, held_out: bool = False) -> tuple[int, int]:
        """Emits an event if the functions failed on a batch. Returns on how many completions, and of how many."""
        samples = sum(len(group.completions) for group in groups)
        unscored = len(failures_in(groups)) if rewards_in(groups) else samples
        if reason := why_unrewarded(groups):
            self._reason = reason
            self._events.emit(
                "unscored", reason=reason, sampler=sampler, unscored=unscored, samples=samples, held_out=held_out
            )
        return unscored, samples

    def note(self, groups: Sequence[Group], sampler: str) -> None:
        """Reports on a training batch, and tells the terminal and the swarm if failures keep coming."""
        self._recent.append(self.report(groups, sampler))
        self.is_failing = not rewards_in(groups)
        if not self.is_failing:
            self._has_worked, self._empty_batches = True, 0
        failures, samples = zip(*self._recent, strict=True)
        share = sum(failures) / sum(samples)
        keeps_failing = sum(map(bool, failures)) >= FAILING_BATCHES and share >= FAILING_SHARE
        if keeps_failing and not self._membership.own.reward_failures:
            self._events.warn(f"the reward functions keep failing, on {share:.0%} of the latest completions")
        self._membership.update(reward_failures=share if keeps_failing else 0.0)

    def pause_after_failure(self) -> float:
        """Returns how long to wait after one of the trainer's own batches got no reward, or raises `UserError`.

        Only its own count, since a stranger's text may have been made to fail.
        """
        self._empty_batches += 1
        if self._empty_batches >= (MAX_EMPTY_BATCHES_AFTER_SUCCESS if self._has_worked else MAX_EMPTY_BATCHES):
            raise UserError(
                f"The reward functions keep failing: {self._empty_batches} batches in a row got no reward, so this "
                f"trainer stops. {self._reason}\nrewards.log in its state folder has what they printed."
            )
        return min(2.0 ** (self._empty_batches - 1), MAX_PAUSE_SECONDS)
