"""The environment in which the model calls tools, turn after turn, as in TRL's `GRPOTrainer`."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.datasets.rows import Row, text_of
from pulse_swarm.envs.environment import SingleTurnEnvironment
from pulse_swarm.envs.episodes import EpisodeGroup, Transcript
from pulse_swarm.envs.groups import Episode
from pulse_swarm.envs.open_groups import OpenGroup
from pulse_swarm.envs.prompts import TEMPLATE_ERRORS
from pulse_swarm.envs.reward_workers.process import RewardError, RewardProcess
from pulse_swarm.envs.reward_workers.retries import BatchRewards
from pulse_swarm.envs.tool_calls import ToolFormat
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.sampling import Completion, SamplingJob

Json = dict[str, Any]


def environment_for(
    model_folder: Path,
    rows: Sequence[Row],
    settings: Settings,
    stops: frozenset[int],
    reward_process: RewardProcess,
    has_own_held_out: bool = False,
) -> SingleTurnEnvironment:
    kind = MultiTurnEnvironment if settings.task.has_episodes else SingleTurnEnvironment
    return kind(model_folder, rows, settings, stops, reward_process, has_own_held_out)


class MultiTurnEnvironment(SingleTurnEnvironment):
    """An `Environment` whose completions are episodes. Its tools run in the process of its reward functions."""

    def __init__(
        self,
        model_folder: Path,
        rows: Sequence[Row],
        settings: Settings,
        stops: frozenset[int],
        reward_process: RewardProcess,
        has_own_held_out: bool = False,
    ) -> None:
        """Raises `UserError` if the model's chat template cannot show the tools."""
        super().__init__(model_folder, rows, settings, stops, reward_process, has_own_held_out)
        config = AutoConfig.from_pretrained(model_folder).get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or math.inf
        reward_process.start()
        self._schemas = reward_process.tool_schemas
        prompter = self.prompter
        self._format = ToolFormat(prompter.tokenizer, prompter.template, stops) if any(self._schemas.values()) else None
        self._numbers, self._released, self._lock = count(), deque[int](), threading.Lock()

    def begin(self, row: Row, job: SamplingJob) -> OpenGroup:
        transcripts = [Transcript(next(self._numbers), row) for _ in range(job.samples)]
        for each in transcripts:  # wherever a group is dropped, its instances become free
            weakref.finalize(each, self._released.append, each.number)
        return EpisodeGroup(job, transcripts)

    def advance(self, groups: Sequence[OpenGroup]) -> None:
        with self._lock:
            due = [group for group in groups if isinstance(group, EpisodeGroup) and group.needs_environment]
            transcripts = [each for group in due for each in group.transcripts if not each.is_over]
            self._call_tools([each for each in transcripts if each.turns and self._read_turn(each)])
            self._reset([each for each in transcripts if not each.turns])
            for group in due:
                group.is_advanced = True

    def reply(self, row: Row, completion: Completion) -> str:
        return self.turns(row, completion)[-1][1]

    def turns(self, row: Row, completion: Completion) -> list[tuple[str, str]]:
        transcript = _transcript_of(completion)
        written = (self._text(transcript, number) for number in range(len(transcript.turns)))
        observation = transcript.row.question.removeprefix(row.question)
        return [("user", observation)] * bool(observation) + [
            ("assistant", next(written)) if each["role"] == "assistant" else (f"tool {each['name']}", each["content"])
            for each in transcript.messages
        ]

    def _conversations(self, rows: Sequence[Row], completions: Sequence[Completion]) -> dict[str, list[Any]]:
        transcripts = list(map(_transcript_of, completions))
        found: dict[str, list[Any]] = {
            "prompts": [self.prompter.prompt(each.row) for each in transcripts],
            "completions": [each.messages for each in transcripts],
        }
        has_instances = self._settings.task.environment_factory
        return found | ({"environments": [each.number for each in transcripts]} if has_instances else {})

    def _compute_rewards(
        self, rows: Sequence[Row], size: int, completions: Sequence[Completion], step: int
    ) -> BatchRewards:
        """Leaves out the episodes that have failed, and frees the instances."""
        transcripts = list(map(_transcript_of, completions))
        whole = [number for number, each in enumerate(transcripts) if not each.failure]
        result = BatchRewards({name: [math.nan] * len(rows) for name in self.reward_process.labels}, {})
        if whole:
            picked = [rows[number] for number in whole], [completions[number] for number in whole]
            part = super()._compute_rewards(picked[0], size, picked[1], step)
            for name, rewards in part.rewards.items():
                for number, reward in zip(whole, rewards, strict=True):
                    result.rewards[name][number] = reward
            result.failures.update({whole[number]: failure for number, failure in part.failures.items()})
            result.logged.extend(part.logged)
        result.failures.update({number: each.failure for number, each in enumerate(transcripts) if each.failure})
        calls = [each.calls for each in transcripts]
        failed = sum(each.failed_calls for each in transcripts) / max(1, sum(calls))
        result.logged.append({"tools/call_frequency": fmean(calls), "tools/failure_frequency": failed})
        self._released.extend(each.number for each in transcripts)
        return result

    def _reset(self, transcripts: Sequence[Transcript]) -> None:
        replies: list[Json] = [{"environment": "", "observation": ""}] * len(transcripts)
        if transcripts and self._settings.task.environment_factory:
            rows = [
                (each.number, {"prompt": self.prompter.prompt(each.row), **each.row.columns}) for each in transcripts
            ]
            released = [self._released.popleft() for _ in range(len(self._released))]
            replies = self._ask("reset", len(rows), rows=rows, released=released)
        elif transcripts:
            self._released.clear()
        prompts: dict[tuple[str, str], tuple[int, ...]] = {}
        for each, reply in zip(transcripts, replies, strict=True):
            row, each.failure = each.row, _sentence(reply.get("failure"))
            if not each.failure:
                each.row, each.schemas = _observed(row, reply["observation"]), self._schemas[reply["environment"]]
                try:
                    key = each.row.key, reply["environment"]
                    each.prompt = prompts[key] = prompts.get(key) or self._prompt_of(each)
                except UserError as error:
                    each.failure = str(error)
            if each.failure:  # one token stands in for the episode, so that its group keeps its size
                each.row, each.prompt = row, self.prompter.tokens(row) or (0,)
            room = min(self._settings.grpo.max_completion_length, self._context - len(each.prompt))
            each.budget, each.is_models_turn = 1 if each.failure else int(room), True

    def _prompt_of(self, transcript: Transcript) -> tuple[int, ...]:
        tokens = self.prompter.tokens(transcript.row, transcript.schemas)
        if not 0 < len(tokens) < self._context:
            raise UserError(f"With its tools and observation, the prompt has {len(tokens):,} tokens: too many or none.")
        return tokens

    def _read_turn(self, transcript: Transcript) -> bool:
        """Adds the latest turn to the messages. Returns whether its calls are to be made, and else ends the episode."""
        text, start = self._text(transcript, -1), transcript.turns[-1].start
        message: Json = {"role": "assistant", "content": text}
        if self._format:
            prefix = *transcript.prompt, *transcript.tokens[:start]
            message = self._format.message(text, transcript.tokens[start:], prefix, transcript.schemas)
        transcript.messages.append(message)
        most = self._settings.task.max_tool_calling_iterations
        has_calls_left = most is None or len(transcript.turns) <= most
        transcript.is_over = not (has_calls_left and "tool_calls" in message) or bool(transcript.failure)
        return not transcript.is_over

    def _call_tools(self, transcripts: Sequence[Transcript]) -> None:
        turns = [(each.number, [call["function"] for call in each.messages[-1]["tool_calls"]]) for each in transcripts]
        replies = self._ask("call", len(turns), sum(len(calls) for _, calls in turns), turns=turns) if turns else []
        for each, reply in zip(transcripts, replies, strict=True):
            assert self._format
            if "failure" in reply:
                each.failure, each.is_over = _sentence(reply["failure"]), True
                continue
            each.calls += len(reply["results"])
            each.failed_calls += sum("failed" in result for result in reply["results"])
            messages = [{"role": "tool", "name": r["name"], "content": r["content"]} for r in reply["results"]]
            try:
                each.add_results(messages, self._format.tokens_between(messages))
            except TEMPLATE_ERRORS as error:
                each.failure, each.is_over = f"The model's chat template refuses a tool's result: {error}", True

    def _ask(self, method: str, episodes: int, calls: int = 0, **fields: object) -> list[Json]:
        try:
            return self.reward_process.use_tools(method, max(episodes, calls), **fields)
        except RewardError as error:
            return [{"failure": str(error)}] * episodes

    def _text(self, transcript: Transcript, number: int) -> str:
        """Returns what the model wrote in a turn, after any `<think>` that the template opened for it."""
        turn = transcript.turns[number]
        return self.prompter.reply(transcript.row, transcript.tokens[turn.start : turn.stop])


def _transcript_of(completion: Completion) -> Transcript:
    assert isinstance(completion, Episode)
    transcript: Transcript = completion.transcript
    return transcript


def _observed(row: Row, observation: str) -> Row:
    """Returns the row with the observation at the end of its prompt."""
    if isinstance(row.prompt, str):
        return replace(row, prompt=row.prompt + observation)
    if not observation:
        return row
    *earlier, last = row.prompt
    return replace(row, prompt=[*earlier, last | {"content": text_of(last) + observation}])


def _sentence(failure: str | None) -> str:
    return f"{failure[0].upper()}{failure[1:].rstrip('.')}." if failure else ""
