"""The input and output of an inference engine."""

import struct
from collections.abc import Sequence
from itertools import count
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from pulse_swarm.errors import PeerError
from pulse_swarm.schema import Count, Frozen, Many, first_problem

Tokens = Annotated[Many[Count], Field(min_length=1)]


class SamplingJob(Frozen):
    """Prompts to complete, and the settings and seed to sample with."""

    prompts: Annotated[Many[Tokens], Field(min_length=1)]
    samples_per_prompt: Annotated[int, Field(ge=1)]
    max_tokens: Annotated[int, Field(ge=1)]
    temperature: Annotated[float, Field(ge=0.01)]
    seed: Count
    first_sample: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The number of its first sample. The seed and a sample's number are the key of that sample's noise."""
    is_continued: bool = False
    """Whether a later job may go on from its completions, so that their KV cache is worth keeping."""

    @property
    def samples(self) -> int:
        return len(self.prompts) * self.samples_per_prompt

    def for_turn(self, number: int) -> Self:
        """Returns the job with the seed of an episode's turn, so that no two turns have the same noise."""
        return self.model_copy(update={"seed": (self.seed + number) % 2**63})

    def split(self) -> list[Self]:
        """Returns a job for each prompt. Together they give the completions that this one does."""
        numbered = zip(self.prompts, count(self.first_sample, self.samples_per_prompt), strict=False)
        return [self.model_copy(update={"prompts": (prompt,), "first_sample": first}) for prompt, first in numbered]


def joined(jobs: Sequence[SamplingJob]) -> SamplingJob:
    """Returns one job for the prompts of several, with the settings and seed of the first."""
    return jobs[0].model_copy(update={"prompts": tuple(prompt for job in jobs for prompt in job.prompts)})


class Completion(Frozen):
    """One sample's tokens, up to a stop token or the limit, and their log-probs at the job's temperature."""

    tokens: Tokens
    logprobs: Many[Annotated[float, Field(le=0)]]

    @model_validator(mode="after")
    def _one_log_prob_a_token(self) -> Self:
        if len(self.tokens) != len(self.logprobs):
            raise ValueError("there must be one log-prob for each token")
        return self


class PackedCompletion(Frozen):
    """A completion on the wire: 32-bit integers and floats, little-endian. Reading it takes no time for each token."""

    tokens: bytes
    logprobs: bytes

    @classmethod
    def of(cls, completion: Completion) -> Self:
        length = len(completion.tokens)
        tokens = struct.pack(f"<{length}I", *completion.tokens)
        return cls(tokens=tokens, logprobs=struct.pack(f"<{length}f", *completion.logprobs))

    def unpack(self) -> Completion:
        """Returns the completion, or raises `PeerError`."""
        length = len(self.tokens) // 4
        try:
            tokens, logprobs = struct.unpack(f"<{length}I", self.tokens), struct.unpack(f"<{length}f", self.logprobs)
            return Completion(tokens=tokens, logprobs=logprobs)
        except struct.error:
            raise PeerError("a completion without one log-prob for each token") from None
        except ValidationError as error:
            raise PeerError(f"an invalid completion: {first_problem(error)}") from None
