"""The interface of an environment, and the single-turn one: which prompts to ask, and what completions earn."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.datasets.rows import Row, split_rows
from pulse_swarm.envs.groups import Group, failures_in, rewards_in, without_nan
from pulse_swarm.envs.open_groups import OpenGroup, Source
from pulse_swarm.envs.prompts import Prompter
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.envs.reward_workers.retries import BatchRewards, compute_with_retries
from pulse_swarm.protocol.reports import mean_metrics
from pulse_swarm.protocol.sampling import Completion, SamplingJob, joined

QUOTED_CHARACTERS = 60
SAMPLES_IN_FLIGHT = 1024


@dataclass(frozen=True)
class Share:
    """One trainer's part of the prompts: the trainer is number `slot` of `trainers`."""

    slot: int
    trainers: int


class Environment(Protocol):
    """Turns data rows into sampling jobs, and their completions into rewarded groups. It does not know who samples."""

    @property
    def held_out(self) -> Sequence[Row]: ...

    def draw(self, share: Share, batch: int) -> list[Row]:
        """Returns batch number `batch` of an endless, reshuffled walk through a share. Shares have no common row."""

    def training_job(self, rows: Sequence[Row], seed: int) -> SamplingJob:
        """Returns the job that samples a group for each row."""

    def held_out_job(self) -> SamplingJob:
        """Returns the job for the held-out rows. It samples as training does, and always with the same noise."""

    def begin(self, row: Row, job: SamplingJob) -> OpenGroup:
        """Returns a row's group before its first turn. The job has that row's prompt alone."""

    def advance(self, groups: Sequence[OpenGroup]) -> None:
        """Does what the groups need before their next jobs, such as calling tools. It blocks, on any thread."""

    def reward(
        self, rows: Sequence[Row], job: SamplingJob, completions: Sequence[Completion], step: int = 0
    ) -> list[Group]:
        """Returns a group for each row, on any thread. `step` counts the run's inner steps so far."""

    def reply(self, row: Row, completion: Completion) -> str:
        """Returns a completion's text, or an episode's last turn."""

    def turns(self, row: Row, completion: Completion) -> list[tuple[str, str]]:
        """Returns who wrote each part of an episode, and what. A completion of one turn has none."""

    def close(self) -> None:
        """Stops the processes that it has started."""


class SingleTurnEnvironment:
    """An `Environment` in which the model answers each prompt once, and the run's reward functions judge that."""

    def __init__(
        self,
        model_folder: Path,
        rows: Sequence[Row],
        settings: Settings,
        stops: frozenset[int],
        reward_process: RewardProcess | None = None,
        has_own_held_out: bool = False,
    ) -> None:
        self.prompter = Prompter(model_folder, settings.task, stops)
        self.reward_process = reward_process or RewardProcess(settings.task)
        self.training, self.held_out = split_rows(rows, settings.task.held_out, settings.seed, has_own_held_out)
        self._settings = settings
        self._stops = stops
        self._shuffle: tuple[tuple[int, Share], list[int]] | None = None

    def draw(self, share: Share, batch: int) -> list[Row]:
        size = self._settings.grpo.prompts_per_step
        rows = self.training[share.slot % len(self.training) :: share.trainers]
        places = (divmod(place, len(rows)) for place in range(batch * size, (batch + 1) * size))
        return [rows[self._shuffled(len(rows), share, data_pass)[index]] for data_pass, index in places]

    def training_job(self, rows: Sequence[Row], seed: int) -> SamplingJob:
        return self._job(rows, self._settings.grpo.num_generations, seed)

    def held_out_job(self) -> SamplingJob:
        return self._job(self.held_out, self._settings.task.num_generations_eval, self._settings.seed)

    def begin(self, row: Row, job: SamplingJob) -> OpenGroup:
        return OpenGroup(job)

    def advance(self, groups: Sequence[OpenGroup]) -> None:
        pass

    def reward(
        self, rows: Sequence[Row], job: SamplingJob, completions: Sequence[Completion], step: int = 0
    ) -> list[Group]:
        size = job.samples_per_prompt
        computed = self._compute_rewards([row for row in rows for _ in range(size)], size, completions, step)
        groups, logged = [], mean_metrics((each, 1) for each in computed.logged)
        for number, (row, prompt) in enumerate(zip(rows, job.prompts, strict=True)):
            span = range(number * size, (number + 1) * size)
            parts = {name: tuple(part[span.start : span.stop]) for name, part in computed.rewards.items()}
            own = tuple(completions[span.start : span.stop])
            rewards = tuple(
                self._total(completion, each) for completion, *each in zip(own, *parts.values(), strict=True)
            )
            failures = tuple(
                f"{_name(row)}: {computed.failures[index]}" for index in span if index in computed.failures
            )
            groups.append(Group(prompt, own, rewards, parts, failures, logged))
        return groups

    def reply(self, row: Row, completion: Completion) -> str:
        return self.prompter.reply(row, completion.tokens)

    def turns(self, row: Row, completion: Completion) -> list[tuple[str, str]]:
        return []

    def close(self) -> None:
        self.reward_process.close()

    def is_truncated(self, completion: Completion) -> bool:
        return completion.tokens[-1] not in self._stops

    def _conversations(self, rows: Sequence[Row], completions: Sequence[Completion]) -> dict[str, list[Any]]:
        """Returns the reward functions' arguments that are no columns."""
        texts = [self.prompter.completion(row, each.tokens) for row, each in zip(rows, completions, strict=True)]
        return {"prompts": list(map(self.prompter.prompt, rows)), "completions": texts}

    def _compute_rewards(
        self, rows: Sequence[Row], size: int, completions: Sequence[Completion], step: int
    ) -> BatchRewards:
        """There is a row for each completion, and `size` completions to a group."""
        settings, ids = self._settings, [completion.tokens for completion in completions]
        arguments = {name: [row.columns.get(name) for row in rows] for name in rows[0].columns if name != "completion"}
        arguments |= self._conversations(rows, completions)
        arguments["completion_ids"] = list(ids)
        state = {
            "global_step": step,
            "max_steps": settings.rounds * settings.swarm.inner_steps,
            "epoch": step * settings.grpo.prompts_per_step / len(self.training),
        }
        return compute_with_retries(self.reward_process, arguments, state, size)

    def _total(self, completion: Completion, rewards: Sequence[float]) -> float:
        task = self._settings.task
        weights = [*task.reward_weights, *[1.0] * (len(rewards) - len(task.reward_weights))]
        if not (terms := without_nan(weight * reward for weight, reward in zip(weights, rewards, strict=True))):
            return math.nan
        return min(sum(terms), 0.0) if task.require_stop and self.is_truncated(completion) else sum(terms)

    def _job(self, rows: Sequence[Row], samples: int, seed: int) -> SamplingJob:
        return SamplingJob(
            prompts=tuple(map(self.prompter.tokens, rows)),
            samples_per_prompt=samples,
            max_tokens=self._settings.grpo.max_completion_length,
            temperature=self._settings.grpo.temperature,
            seed=seed,
        )

    def _shuffled(self, count: int, share: Share, data_pass: int) -> list[int]:
        if self._shuffle is None or self._shuffle[0] != (data_pass, share):
            self._shuffle = (
                (data_pass, share),
                random.Random(f"{self._settings.seed}:{data_pass}").sample(range(count), count),
            )
        return self._shuffle[1]


Generate = Callable[[Sequence[SamplingJob]], Sequence[Completion]]
"""Returns the completions of some jobs, end to end."""


def play(environment: Environment, groups: Sequence[OpenGroup], generate: Generate, source: Source = Source()) -> None:  # noqa: B008
    """Samples groups to their ends here, with all their turns in flight together."""
    while True:
        environment.advance(groups)
        if not (due := [(group, jobs) for group in groups if (jobs := group.jobs)]):
            return
        completions = iter(generate([job for _, jobs in due for job in jobs]))
        for group, jobs in due:
            group.add(list(islice(completions, sum(job.samples for job in jobs))), source)


def play_and_reward(
    environment: Environment, rows: Sequence[Row], job: SamplingJob, generate: Generate, step: int = 0
) -> list[Group]:
    """Returns the rewarded groups of a job for these rows, so many at a time that few environment instances live."""
    rewarded, jobs, size = list[Group](), job.split(), max(1, SAMPLES_IN_FLIGHT // job.samples_per_prompt)
    for span in (slice(start, start + size) for start in range(0, len(rows), size)):
        play(environment, groups := list(map(environment.begin, rows[span], jobs[span])), generate)
        completions = [each for group in groups for each in group.completions]
        rewarded += environment.reward(rows[span], joined(jobs[span]), completions, step)
    return rewarded


def why_unrewarded(groups: Sequence[Group]) -> str | None:
    """Returns what to tell the user of a batch in which a reward function failed, or none applied to anything."""
    if failures := failures_in(groups):
        others = sum(bool(group.failures) for group in groups) - 1
        return failures[0] + (f" It also failed in {others} more of the batch's rows." if others else "")
    return None if rewards_in(groups) else "Every reward function returned None for every completion of a batch."


def _name(row: Row) -> str:
    start = " ".join(row.question[: 4 * QUOTED_CHARACTERS].split())
    return f"{row.place} ({start[:QUOTED_CHARACTERS]!r}{'...' * (len(start) > QUOTED_CHARACTERS)})"
