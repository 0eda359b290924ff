"""The input and output of an inference engine."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pulse_swarm.schema import Count, Frozen, Many

Tokens = Annotated[Many[Count], Field(min_length=1)]


class SamplingJob(Frozen):
    """Prompts to complete, and the settings and seed to sample with."""

    prompts: Annotated[Many[Tokens], Field(min_length=1)]
    samples_per_prompt: Annotated[int, Field(ge=1)]
    max_tokens: Annotated[int, Field(ge=1)]
    temperature: Annotated[float, Field(ge=0.01)]
    seed: Count

    @property
    def samples(self) -> int:
        return len(self.prompts) * self.samples_per_prompt


class Completion(Frozen):
    """One sample's tokens, up to a stop token or the limit, and their log-probs at the job's temperature."""

    tokens: Tokens
    logprobs: Many[Annotated[float, Field(le=0)]]

    @model_validator(mode="after")
    def _one_log_prob_a_token(self) -> Self:
        if len(self.tokens) != len(self.logprobs):
            raise ValueError("there must be one log-prob for each token")
        return self
