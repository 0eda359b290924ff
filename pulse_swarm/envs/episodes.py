"""Episodes while they are played: what the model has written and read so far, and what it is to write next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pulse_swarm.envs.datasets.rows import Messages, Row
from pulse_swarm.envs.groups import Episode, Turn
from pulse_swarm.envs.open_groups import OpenGroup, Source
from pulse_swarm.protocol.sampling import Completion, SamplingJob


@dataclass(eq=False)
class Transcript:
    """One episode. Tokens are only ever appended, so what is trained on is what was sampled."""

    number: int
    """It names the episode's environment instance."""
    row: Row
    """Its prompt ends with the environment's first observation."""
    prompt: tuple[int, ...] = ()
    budget: int = 0
    """The most tokens after the prompt, tools' results included."""
    schemas: Sequence[dict[str, Any]] = ()
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    """What follows the prompt, as reward functions get it."""
    is_models_turn: bool = False
    is_over: bool = False
    failure: str = ""
    """Why it gets no reward, if it does not."""
    calls: int = 0
    failed_calls: int = 0

    def add_turn(self, completion: Completion, source: int) -> None:
        start = len(self.tokens)
        self.turns.append(Turn(len(self.turns), start, start + len(completion.tokens), source))
        self.tokens += completion.tokens
        self.logprobs += completion.logprobs
        self.is_models_turn = False

    def add_results(self, messages: Messages, tokens: Sequence[int]) -> None:
        """Appends tools' results. If those leave no room for a turn, the episode ends without them."""
        if len(self.tokens) + len(tokens) >= self.budget:
            self.is_over = True
            return
        self.messages += messages
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.is_models_turn = True

    def episode(self) -> Episode:
        sampled = {"tokens": tuple(self.tokens), "logprobs": tuple(self.logprobs)}
        return Episode.model_construct(None, **sampled, prompt=self.prompt, turns=tuple(self.turns), transcript=self)


class EpisodeGroup(OpenGroup):
    """An `OpenGroup` whose episodes take their turns together. Each turn of each is a job of its own."""

    def __init__(self, job: SamplingJob, transcripts: Sequence[Transcript]) -> None:
        super().__init__(job)
        self.transcripts = transcripts
        self.is_advanced = False
        """Set by the environment when it is done with every episode, since another thread reads it."""

    @property
    def jobs(self) -> list[SamplingJob]:
        return [
            self._job_of(*pair) for pair in enumerate(self.transcripts) if self.is_advanced and pair[1].is_models_turn
        ]

    @property
    def needs_environment(self) -> bool:
        return not self.is_advanced

    @property
    def completions(self) -> Sequence[Completion]:
        return [each.episode() for each in self.transcripts if each.turns]

    def add(self, completions: Sequence[Completion], source: Source) -> None:
        if source not in self.sources:
            self.sources.append(source)
        due = [each for each in self.transcripts if each.is_models_turn]
        for transcript, completion in zip(due, completions, strict=False):
            transcript.add_turn(completion, self.sources.index(source))
        self.is_advanced = len(completions) < len(due)

    def _job_of(self, offset: int, transcript: Transcript) -> SamplingJob:
        own = {
            "prompts": ((*transcript.prompt, *transcript.tokens),),
            "samples_per_prompt": 1,
            "first_sample": self.job.first_sample + offset,
            "max_tokens": transcript.budget - len(transcript.tokens),
            "is_continued": True,
        }
        return self.job.for_turn(len(transcript.turns)).model_copy(update=own)
