"""The settings of a run. Names follow TRL's where it has one, and most defaults the PULSE paper."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, Strict, field_validator, model_validator

from pulse_swarm.rewards.names import CodeName
from pulse_swarm.schema import Frozen, Many

Exchange = Literal["packed", "exact", "dense"]
Scheduler = Literal["constant", "constant_with_warmup", "linear", "cosine"]
PromptForm = Literal["auto", "standard", "conversational"]
Names = Annotated[Many[str], Strict(False), Field(max_length=32)]

CISPO_CAP = 5.0  # there `epsilon_high` is the ratio's cap itself, and not its distance from 1

SNAPSHOT_ROUNDS = 20
SAVED_ROUNDS = 10  # at most, unless `save_every` says otherwise

_HOST = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]{0,252}|\[[0-9a-fA-F:]{2,39}\]):(?P<port>[0-9]{1,5})")
_RENAMED = {"reward": "reward_funcs", "eval_samples": "num_generations_eval"}


class Section(Frozen):
    """A group of settings. Unknown ones are errors, since a node that ignored one would diverge from its peers."""

    model_config = ConfigDict(extra="forbid", strict=True)


class TaskSettings(Section):
    """The `[task]` settings: prompts, reward functions and held-out evaluation."""

    reward_funcs: Names = Field(default=("math_answer",), description='built in, or your own as "rewards.py:my_reward"')
    reward_weights: Annotated[Many[Annotated[float, Field(ge=-1e6, le=1e6)]], Strict(False)] = ()
    reward_files: Names = ()
    reward_timeout_seconds: float = Field(default=120.0, gt=0, le=86400)
    format_pattern: str = ""
    test_timeout_seconds: float = Field(default=3.0, gt=0, le=3600)
    tools: Names = ()
    environment_factory: str | None = None
    max_tool_calling_iterations: int | None = Field(default=None, ge=0)
    tool_timeout_seconds: float = Field(default=30.0, gt=0, le=86400)
    allowed_hosts: Names = ()
    system_prompt: str = Field(default="", description="put before every prompt")
    prompt_form: PromptForm = Field(default="auto", description='"conversational" gives reward functions messages')
    chat_template: str = Field(default="", max_length=100_000)
    chat_template_kwargs: dict[str, str | bool | int | float] = Field(default={})
    require_stop: bool = Field(default=True, description="whether a truncated completion's reward is at most 0")
    held_out: int = Field(default=32, ge=0, description="prompts kept out of training, to score the model on")
    num_generations_eval: int = Field(default=4, ge=1, le=1024)
    eval_every: int = Field(default=10, ge=1, description="rounds between held-out scores")
    target_score: float | None = None
    early_stopping_patience: int | None = Field(default=None, ge=1)

    @property
    def custom_code(self) -> list[CodeName]:
        """The reward functions, tools and environment that are not built in."""
        names = *self.reward_funcs, *self.tools, *filter(None, [self.environment_factory])
        return [name for name in map(CodeName.parse, names) if name.source]

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment_factory)

    @property
    def needs_sandbox(self) -> bool:
        return bool(self.custom_code) or "code_tests" in self.reward_funcs

    def with_paths(self, moved: Callable[[str], str]) -> Self:
        """Returns the settings with another path for each file of code."""

        def renamed(text: str) -> str:
            name = CodeName.parse(text)
            return str(name._replace(source=moved(name.source)) if name.is_file else name)

        names = {setting: tuple(map(renamed, getattr(self, setting))) for setting in ("reward_funcs", "tools")}
        factory, files = self.environment_factory and renamed(self.environment_factory), map(moved, self.reward_files)
        return self.model_copy(update=names | {"environment_factory": factory, "reward_files": tuple(files)})

    @property
    def reward_labels(self) -> list[str]:
        """The reward functions' short names, or their full names if two short ones are the same."""
        short = [CodeName.parse(name).function for name in self.reward_funcs]
        return short if len(set(short)) == len(short) else list(self.reward_funcs)

    @property
    def code_files(self) -> list[str]:
        return list(dict.fromkeys([*(name.source for name in self.custom_code if name.is_file), *self.reward_files]))

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        if renamed := [f"{old} is now called {new}" for old, new in _RENAMED.items() if old in table]:
            raise ValueError(f"{', and '.join(renamed)}. Change only the name, and a run that has begun will resume")
        lists = "reward_funcs", "reward_files", "tools", "allowed_hosts"
        table = {"reward_funcs": ()} | table if table.get("environment_factory") else table  # it may have `get_reward`
        return table | {name: [table[name]] for name in lists if type(table.get(name)) is str}

    @field_validator("reward_funcs")
    @classmethod
    def _distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len({CodeName.parse(name) for name in names}) < len(names):
            raise ValueError("a function is listed twice; use reward_weights")
        return names

    @field_validator("tools", "environment_factory")
    @classmethod
    def _name_code(cls, given: tuple[str, ...] | str | None) -> tuple[str, ...] | str | None:
        for name in (given,) if isinstance(given, str) else given or ():
            if not (source := name.rpartition(":"))[0] or not all(map(str.isidentifier, source[2].split("."))):
                raise ValueError(f"{name!r} is not of the form FILE.py:NAME or MODULE:NAME")
            CodeName.parse(name)
        return given

    @field_validator("allowed_hosts")
    @classmethod
    def _name_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not (found := _HOST.fullmatch(host)) or not 0 < int(found["port"]) < 2**16:
                raise ValueError(f'{host!r} is not one host with its port, as in "api.example.com:443"')
        return hosts

    @field_validator("format_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.reward_funcs or self.environment_factory):
            raise ValueError("reward_funcs needs at least one function")
        if self.has_episodes and self.prompt_form == "standard":
            raise ValueError('tools and environments need the chat template; remove prompt_form = "standard"')
        if len(self.reward_weights) not in (0, len(self.reward_funcs)):
            raise ValueError(f"reward_weights needs one weight for each of the {len(self.reward_funcs)} reward_funcs")
        if not self.held_out and (self.target_score is not None or self.early_stopping_patience):
            raise ValueError("target_score and early_stopping_patience need held-out prompts")
        return self


class GrpoSettings(Section):
    """The `[grpo]` settings: sampling, the loss and the inner optimizer."""

    learning_rate: float = Field(default=1e-6, ge=1e-12, le=1, description="of the inner AdamW")
    warmup_steps: int = Field(default=0, ge=0, description="inner steps over which it rises to that")
    warmup_ratio: float = Field(default=0.0, ge=0, le=1)
    lr_scheduler_type: Scheduler = "constant"
    min_lr_rate: float = Field(default=0.0, ge=0, le=1)
    anneal_below: float = Field(default=0.05, ge=0, le=1)
    prompts_per_step: int = Field(default=8, ge=1, le=1024, description="for each trainer")
    num_generations: int = Field(default=8, ge=2, le=1024, description="samples for each prompt")
    max_completion_length: int = Field(default=256, ge=1, le=32768, description="in tokens")
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="of sampling")
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    beta: float = Field(default=0.0, ge=0, le=1e6)
    scale_rewards: Literal["group", "batch", "none"] = "group"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    mask_truncated_completions: bool = False
    epsilon: float = Field(default=0.2, gt=0, lt=1)
    epsilon_high: float = Field(default_factory=lambda s: CISPO_CAP if s.get("loss_type") == "cispo" else 0.28, gt=0)
    delta: float = Field(default=3.0, gt=1, allow_inf_nan=True)
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    adam_beta2: float = Field(default=0.95, ge=0, lt=1)
    adam_epsilon: float = Field(default=1e-8, ge=1e-30, le=1)
    max_grad_norm: float = Field(default=1.0, gt=0)

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_trl_reads_it(cls, scale: Any) -> Any:
        return ("group" if scale else "none") if isinstance(scale, bool) else scale

    @model_validator(mode="after")
    def _caps_above_one(self) -> Self:
        if self.loss_type == "cispo" and self.epsilon_high <= 1:
            raise ValueError(
                f"under cispo, epsilon_high is the largest importance ratio. Remove it, to get {CISPO_CAP}"
            )
        return self


class SwarmSettings(Section):
    """The `[swarm]` settings: rounds, the all-reduce and the outer optimizer."""

    exchange: Exchange = Field(default="packed", description="packed, exact (FP32 values) or dense (DiLoCo)")
    inner_steps: int = Field(default=8, ge=1, description="steps that each trainer takes in a round")
    max_steps_factor: int = Field(default=16, ge=1, le=256)
    overlap_above: float = Field(default=0.1, ge=0, le=1)
    # Saying where momentum is kept asks for the paper's Nesterov step, and sharing it for the paper's whole rule.
    local_momentum: bool | None = None
    outer_momentum: float = Field(default_factory=lambda s: 0.0 if s.get("local_momentum") is None else 0.9, ge=0, lt=1)
    outer_learning_rate: float = Field(default_factory=lambda s: 0.7 if s.get("outer_momentum") else 1.0, gt=0, le=10)
    critical_trainers: float = Field(
        default_factory=lambda s: 1.0 if s.get("local_momentum") is False else 16.0, ge=1, le=255
    )
    max_staleness: int = Field(default=1, ge=0)
    min_trainers: int = Field(default=1, ge=1, le=255, description="the first round waits for this many")
    shards: int = Field(default=8, ge=1, le=256)
    grace_seconds: float = Field(default=30.0, gt=0)
    exchange_timeout_seconds: float = Field(default=600.0, gt=0)
    audit_tolerance: float = Field(default=1.0, gt=0)
    save_every: int | None = Field(default=None, ge=0, lt=2**32)

    @property
    def most_steps(self) -> int:
        """The most inner steps in one contribution."""
        return self.max_steps_factor * self.inner_steps

    @property
    def has_shared_momentum(self) -> bool:
        return self.local_momentum is False

    @property
    def has_local_momentum(self) -> bool:
        return not self.has_shared_momentum and self.outer_momentum > 0


class Settings(Section):
    """Everything that the nodes of a run must agree on. The manifest pins it."""

    name: str = Field(default="pulse", min_length=1, max_length=80, description="shown to volunteers")
    rounds: int = Field(default=100, ge=1, lt=2**63, description="the run ends after this many")
    open: bool = Field(default=False, description="anyone who has the address may train, and so spoil the model")
    private: bool = Field(default=False, description="nobody may even sample or download without your approval")
    seed: int = Field(default=0, ge=0, lt=2**63)
    task: TaskSettings = TaskSettings()
    grpo: GrpoSettings = GrpoSettings()
    swarm: SwarmSettings = SwarmSettings()

    @property
    def save_interval(self) -> int:
        """Every round that is a multiple of this is kept for good. By default, each has a snapshot. 0 keeps none."""
        usual = SNAPSHOT_ROUNDS * math.ceil(self.rounds / (SNAPSHOT_ROUNDS * SAVED_ROUNDS))
        return usual if self.swarm.save_every is None else self.swarm.save_every

    @model_validator(mode="after")
    def _not_both(self) -> Self:
        if self.open and self.private:
            raise ValueError("a run cannot be both open and private; set one of the two to false")
        return self
