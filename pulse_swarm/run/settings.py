"""The settings of a run. Names follow TRL's where it has one, and defaults follow the PULSE paper."""

from typing import Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from pulse_swarm.rewards import BUILT_IN
from pulse_swarm.schema import Frozen

Exchange = Literal["packed", "exact", "dense"]


class Section(Frozen):
    """A node that ignored a setting would compute something else than its peers, so unknown ones are errors."""

    model_config = ConfigDict(extra="forbid", strict=True)


class TaskSettings(Section):
    system_prompt: str = Field(default="", description="put before every prompt, if the model has a chat template")
    reward: str = Field(default="last_number", description=" or ".join(BUILT_IN))
    require_stop: bool = Field(default=True, description="a completion that runs into max_completion_length scores 0")
    held_out: int = Field(default=32, ge=0, description="prompts kept out of training, to score the model on")
    eval_samples: int = Field(default=4, ge=1, le=1024, description="samples for each held-out prompt")
    eval_every: int = Field(default=10, ge=1, description="rounds between held-out scores")

    @field_validator("reward")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in BUILT_IN:
            raise ValueError(f"there is no reward {name!r}; use {' or '.join(BUILT_IN)}")
        return name


class GrpoSettings(Section):
    learning_rate: float = Field(default=1e-6, ge=1e-12, le=1, description="of the inner AdamW")
    prompts_per_step: int = Field(default=8, ge=1, le=1024, description="for each trainer")
    num_generations: int = Field(default=8, ge=2, le=1024, description="samples for each prompt")
    max_completion_length: int = Field(default=256, ge=1, le=32768, description="in tokens")
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="of sampling")
    epsilon: float = Field(default=0.2, gt=0, lt=1)
    epsilon_high: float = Field(default=0.28, gt=0)
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    adam_beta2: float = Field(default=0.95, ge=0, lt=1)
    max_grad_norm: float = Field(default=1.0, gt=0)


class SwarmSettings(Section):
    exchange: Exchange = Field(default="packed", description="packed, exact (FP32 values) or dense (DiLoCo)")
    inner_steps: int = Field(default=8, ge=1, description="steps that each trainer takes in a round")
    outer_learning_rate: float = Field(default=0.7, gt=0, le=10)
    outer_momentum: float = Field(default=0.9, ge=0, lt=1)
    max_staleness: int = Field(default=1, ge=0, description="how many rounds old a sample's weights may be")
    min_trainers: int = Field(default=1, ge=1, le=255, description="the first round waits for this many")
    shards: int = Field(default=8, ge=1, le=256)
    grace_seconds: float = Field(default=30.0, gt=0)
    exchange_timeout_seconds: float = Field(default=600.0, gt=0)
    audit_tolerance: float = Field(default=1.0, gt=0)


class Settings(Section):
    """Everything that the nodes of a run must agree on. The manifest pins it."""

    name: str = Field(default="pulse", min_length=1, max_length=80, description="shown to volunteers")
    rounds: int = Field(default=100, ge=1, description="the run ends after this many")
    open: bool = Field(default=False, description="anyone who has the address may train, and so spoil the model")
    private: bool = Field(default=False, description="nobody may even sample or download without your approval")
    seed: int = Field(default=0, ge=0, lt=2**63)
    task: TaskSettings = TaskSettings()
    grpo: GrpoSettings = GrpoSettings()
    swarm: SwarmSettings = SwarmSettings()

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.open and self.private:
            raise ValueError("a run cannot be both open and private; set one of the two to false")
        return self
