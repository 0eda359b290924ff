"""run.toml: the settings of a run, and where its model, data and reward code are."""

import json
import math
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path, PurePath
from typing import Self

from pydantic import Field, ValidationError

from pulse_swarm.config.settings import Section, Settings
from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.envs.datasets.text import read_lines
from pulse_swarm.errors import UserError
from pulse_swarm.rewards.names import RewardName
from pulse_swarm.schema import first_problem

FORMAT = 1

_CHANGED_DEFAULTS = ("task", "reward_funcs"), ("swarm", "local_momentum")

# For those who come from TRL: its settings that are something else here, or nothing.
_FROM_TRL = {
    "model_name_or_path": "Use `model`, at the top of the file.",
    "dataset_name": "Use `data`, at the top of the file.",
    "max_steps": "A run lasts `rounds` times swarm.inner_steps steps.",
    "num_train_epochs": "A run lasts `rounds` times swarm.inner_steps steps.",
    "eval_steps": "Use task.eval_every, which counts rounds.",
    "warmup_ratio": "Use grpo.warmup_steps.",
    "per_device_train_batch_size": "A step has grpo.prompts_per_step times grpo.num_generations completions.",
    "gradient_accumulation_steps": "Each trainer splits a step of grpo.prompts_per_step prompts to fit its memory.",
    "gradient_checkpointing": "Each trainer chooses for itself, with pulse-node --gradient-checkpointing.",
    "max_prompt_length": "Prompts are never cut short. Remove it.",
    "beta": "There is no KL term, as with TRL's default of 0. Remove it.",
    "loss_type": "The loss is always TRL's default, dapo. Remove it.",
    "lr_scheduler_type": "The learning rate is constant after grpo.warmup_steps. Remove it.",
    "top_p": "Sampling is from the whole distribution. Remove it.",
    "top_k": "Sampling is from the whole distribution. Remove it.",
}


class RunFile(Settings):
    format: int = Field(default=FORMAT, description="the version of this file's layout")
    model: str = Field(min_length=1, description="a Hugging Face id, or a folder (relative to this file)")
    revision: str | None = Field(default=None, description="of a Hugging Face model")
    data: str = Field(min_length=1, description="JSON Lines, JSON, CSV, TSV, Parquet, or a Hugging Face id")
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    prompt_column: str | None = Field(default=None, description="holds text, or a list of messages")
    prompt_template: str | None = Field(default=None, description="each {column} is filled in")
    answer_column: str | None = Field(default=None, description="reward functions get it as `answer`")
    answers_as_text: bool = True

    @classmethod
    def load(cls, path: Path) -> Self:
        text = "".join(read_lines(path, "Make one with `pulse-swarm init DIR`."))
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}. {_advice(text, str(error))}") from None
        if isinstance(found := table.get("format"), int) and found != FORMAT:
            raise UserError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade.")
        return cls.checked(table, str(path))

    @classmethod
    def checked(cls, table: object, source: str) -> Self:
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise UserError(f"{source}: {_explain(error)}") from None

    @property
    def columns(self) -> Columns:
        return Columns(self.prompt_column, self.answer_column, self.prompt_template, self.answers_as_text)

    def settings(self) -> Settings:
        """What the swarm gets to see. It has none of the organiser's paths."""
        bare = {
            "reward_funcs": tuple(str(RewardName.parse(name).without_folder()) for name in self.task.reward_funcs),
            "reward_files": tuple(PurePath(path).name for path in self.task.reward_files),
        }
        shared = {name: getattr(self, name) for name in Settings.model_fields}
        return Settings.model_validate(shared | {"task": self.task.model_copy(update=bare)})

    def keeping_defaults_of(self, begun: Settings) -> Self:
        """Returns the file as it was meant when its run began: a default that has changed since keeps its old value."""
        kept = {}
        for section, name in _CHANGED_DEFAULTS:
            if name not in (own := getattr(self, section)).model_fields_set:
                kept[section] = own.model_copy(update={name: getattr(getattr(begun, section), name)})
        return self.model_copy(update=kept)

    def to_toml(self) -> str:
        """Lists the settings that have a description, and any other that is not at its default."""
        sections = {name: value for name, value in self if isinstance(value, Section)}
        own = [name for name in type(self).model_fields if name not in Settings.model_fields]
        top = [*own, *(name for name in Settings.model_fields if name not in sections)]
        lines = ["# A pulse-swarm run. Try it with: pulse-swarm check run.toml", *_lines(self, top)]
        for name, section in sections.items():
            lines += ["", f"[{name}]", *_lines(section, list(type(section).model_fields))]
        return "\n".join(lines) + "\n"


def _lines(section: Section, names: list[str]) -> list[str]:
    lines = []
    for name in names:
        value, field = getattr(section, name), type(section).model_fields[name]
        if value is not None and (field.description or value != field.default):
            assignment = f"{name} = {_in_toml(value)}"
            lines.append(f"{assignment:<32} # {field.description}" if field.description else assignment)
    return lines


def _in_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_in_toml(key)} = {_in_toml(item)}" for key, item in value.items()) + "}"
    return "inf" if value == math.inf else json.dumps(value, ensure_ascii=False)


def _advice(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return 'Replace its curly quotes with straight ones: ".'
    if re.search("[\xa0\u202f\u3000]", line):
        return "Replace its no-break spaces with ordinary ones."
    if "\\" in line:
        return "Put text with backslashes between single quotes."
    return f"Correct that line: {line.strip()[:100]}" if line else "Correct it."


def _explain(error: ValidationError) -> str:
    """A misspelt name comes first, since it is often the reason why another is missing."""
    unknown = next((problem["loc"] for problem in error.errors() if problem["type"] == "extra_forbidden"), None)
    if unknown is None:
        return f"{first_problem(error)}."
    homes = _homes()
    name, place = str(unknown[-1]), f" under [{unknown[0]}]" if len(unknown) > 1 else ""
    if name in _FROM_TRL:
        return f"there is no setting {name!r} here. {_FROM_TRL[name]}"
    for match in get_close_matches(name.lower(), homes, n=1):
        return f"there is no setting {name!r}{place}. Did you mean {match!r} {homes[match]}?"
    return f"there is no setting {name!r}{place}. Remove it. The settings are: {', '.join(homes)}."


def _homes() -> dict[str, str]:
    homes: dict[str, str] = {}
    for name, field in RunFile.model_fields.items():
        homes[name] = "at the top of the file"
        if isinstance(field.default, Section):
            homes |= dict.fromkeys(type(field.default).model_fields, f"under [{name}]")
    return homes
