"""The trainer's side of a task: which prompts to ask, and what the answers are worth."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from pulse_swarm.rewards import BUILT_IN
from pulse_swarm.rl.samples import Completion, Group, SamplingJob
from pulse_swarm.run.data import Row, split_rows
from pulse_swarm.run.settings import Settings


@dataclass(frozen=True)
class Share:
    """One trainer's part of the prompts: the trainer is number `slot` of `trainers`."""

    slot: int
    trainers: int


class Task:
    def __init__(self, model_folder: Path, rows: Sequence[Row], settings: Settings, stops: frozenset[int]) -> None:
        self._settings = settings
        self._stops = stops
        self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        self.training, self.held_out = split_rows(rows, settings.task.held_out, settings.seed)
        self._order: tuple[tuple[int, Share], list[Row]] | None = None

    def draw(self, share: Share, batch: int) -> list[Row]:
        """Batch number `batch` of an endless, reshuffled walk through a share. Different shares have no common row."""
        size = self._settings.grpo.prompts_per_step
        rows = self.training[share.slot % len(self.training) :: share.trainers]
        places = (divmod(place, len(rows)) for place in range(batch * size, (batch + 1) * size))
        return [self._shuffled(rows, share, epoch)[index] for epoch, index in places]

    def training_job(self, rows: Sequence[Row], seed: int) -> SamplingJob:
        return self._job(rows, self._settings.grpo.num_generations, seed)

    def held_out_job(self) -> SamplingJob:
        """Sampled as in training, so the score estimates the reward being optimised. The noise never changes."""
        return self._job(self.held_out, self._settings.task.eval_samples, self._settings.seed)

    def score(self, rows: Sequence[Row], job: SamplingJob, completions: Sequence[Completion]) -> list[Group]:
        size = job.samples_per_prompt
        rewards = BUILT_IN[self._settings.task.reward](
            prompts=[row.prompt for row in rows for _ in range(size)],
            completions=[self.text(completion) for completion in completions],
            completion_ids=[list(completion.tokens) for completion in completions],
            answer=[row.answer for row in rows for _ in range(size)],
        )
        if self._settings.task.require_stop:
            rewards = [reward * (c.tokens[-1] in self._stops) for reward, c in zip(rewards, completions, strict=True)]
        return [
            Group(prompt, tuple(completions[start : start + size]), tuple(rewards[start : start + size]))
            for prompt, start in zip(job.prompts, range(0, len(completions), size), strict=True)
        ]

    def text(self, completion: Completion) -> str:
        return str(self._tokenizer.decode(list(completion.tokens), skip_special_tokens=True))

    def tokens(self, row: Row) -> tuple[int, ...]:
        if self._tokenizer.chat_template is None:
            return tuple(self._tokenizer.encode(row.prompt))
        system = self._settings.task.system_prompt
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": row.prompt})
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tuple(self._tokenizer.encode(str(text), add_special_tokens=False))

    def _job(self, rows: Sequence[Row], samples: int, seed: int) -> SamplingJob:
        return SamplingJob(
            prompts=tuple(self.tokens(row) for row in rows),
            samples_per_prompt=samples,
            max_tokens=self._settings.grpo.max_completion_length,
            temperature=self._settings.grpo.temperature,
            seed=seed,
        )

    def _shuffled(self, rows: list[Row], share: Share, epoch: int) -> list[Row]:
        if self._order is None or self._order[0] != (epoch, share):
            self._order = (epoch, share), random.Random(f"{self._settings.seed}:{epoch}").sample(rows, len(rows))
        return self._order[1]
