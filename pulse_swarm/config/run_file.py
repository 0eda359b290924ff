"""run.toml: the settings of a run, and where its model, data and reward code are."""

import re
import tomllib
from difflib import get_close_matches
from pathlib import Path, PurePath
from typing import Any, Self

import tomlkit
from pydantic import Field, ValidationError, model_validator

from pulse_swarm.config.settings import Section, Settings
from pulse_swarm.config.trl_keys import RENAMED, verdict_on
from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.envs.datasets.table import read_lines
from pulse_swarm.errors import UserError
from pulse_swarm.schema import MAX_LABEL

FORMAT = 1
COMMENT_COLUMN = 33
MIN_LIKENESS = 0.8  # of a misspelt name to a setting's. Below it, a suggestion is apt to mean something else

_CHANGED_DEFAULTS = {
    "task": {"reward_funcs"},
    "grpo": {"anneal_below"},
    "swarm": {
        "max_steps_factor",
        "overlap_above",
        "local_momentum",
        "outer_momentum",
        "outer_learning_rate",
        "critical_trainers",
    },
}


class RunFile(Settings):
    """The content of run.toml: a run's settings, and the paths or ids of its model and data."""

    format: int = Field(default=FORMAT, description="the version of this file's layout")
    model: str = Field(min_length=1, description="a Hugging Face id, or a folder (relative to this file)")
    revision: str | None = Field(default=None, description="of a Hugging Face model")
    data: str | None = Field(min_length=1, description="JSON Lines, JSON, CSV, TSV, Parquet, or a Hugging Face id")
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str | None = Field(default=None, min_length=1)
    eval_data: str | None = Field(default=None, min_length=1)
    prompt_column: str | None = Field(default=None, description="holds text, or a list of messages")
    prompt_template: str | None = Field(default=None, description="each {column} is filled in")
    answer_column: str | None = Field(default=None, description="reward functions get it as `answer`")
    answers_as_text: bool = True

    @model_validator(mode="before")
    @classmethod
    def _needs_no_data(cls, table: Any) -> Any:
        """An environment may make its own tasks."""
        task = table.get("task") if isinstance(table, dict) else None
        return {"data": None} | table if isinstance(task, dict) and task.get("environment_factory") else table

    @classmethod
    def load(cls, path: Path) -> Self:
        text = "".join(read_lines(path, "Make one with `pulse-swarm init DIR`."))
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}. {_syntax_advice(text, str(error))}") from None
        if isinstance(found := table.get("format"), int) and found != FORMAT:
            raise UserError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade.")
        return cls.checked(_without_neutral_keys(table), str(path))

    @classmethod
    def checked(cls, table: object, source: str) -> Self:
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            problems = _explain(error)
            listed = [f"{source} has {len(problems)} problems:", *(f"  {each}" for each in problems)]
            raise UserError("\n".join(listed) if problems[1:] else f"{source}: {problems[0]}") from None

    @property
    def has_own_held_out(self) -> bool:
        return bool(self.eval_data or self.dataset_test_split)

    @property
    def columns(self) -> Columns:
        names = self.prompt_column, self.answer_column, self.prompt_template
        return Columns(*names, self.answers_as_text, bool(self.task.environment_factory))

    def settings(self) -> Settings:
        """Returns the settings that the swarm gets to see. They have none of the organiser's paths."""
        shared = {name: getattr(self, name) for name in Settings.model_fields}
        return Settings.model_validate(shared | {"task": self.task.with_paths(lambda path: PurePath(path).name)})

    def keeping_defaults_of(self, begun: Settings) -> Self:
        """Returns the file as it was meant when its run began: a default that has changed since keeps its old value."""
        kept = {}
        for section, names in _CHANGED_DEFAULTS.items():
            own, old = getattr(self, section), getattr(begun, section)
            kept[section] = own.model_copy(update={name: getattr(old, name) for name in names - own.model_fields_set})
        return self.model_copy(update=kept)

    def to_toml(self) -> str:
        """Returns the file's text: the settings that have a description, and any other that is not at its default."""
        document = tomlkit.document()
        document.add(tomlkit.comment("A pulse-swarm run. Try it with: pulse-swarm check run.toml"))
        for name in sorted(type(self).model_fields, key=lambda name: name in Settings.model_fields):  # sources first
            _write_setting(document, self, name)
        return document.as_string()


def _write_setting(table: tomlkit.TOMLDocument | tomlkit.items.Table, section: Section, name: str) -> None:
    value, field = getattr(section, name), type(section).model_fields[name]
    default = field.get_default(call_default_factory=True, validated_data=dict(section))
    if isinstance(value, Section):
        table.add(name, inner := tomlkit.table())
        for inner_name in type(value).model_fields:
            _write_setting(inner, value, inner_name)
    elif value is not None and (field.description or value != default):
        item = tomlkit.inline_table() if isinstance(value, dict) else tomlkit.item(value)
        if isinstance(item, dict):
            item.update(value)
        if field.description:
            item.comment(field.description)
            item.trivia.comment_ws = " " * max(1, COMMENT_COLUMN - len(f"{name} = {item.as_string()}"))
        table.add(name, item)


def _syntax_advice(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return 'Replace its curly quotes with straight ones: ".'
    if re.search("[\xa0\u202f\u3000]", line):
        return "Replace its no-break spaces with ordinary ones."
    if "\\" in line:
        return "Put text with backslashes between single quotes."
    return f"Correct that line: {line.strip()[:100]}" if line else "Correct it."


def _without_neutral_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the keys of TRL's that ask for what a run does anyway, such as `top_p = 1`."""

    def kept(part: dict[str, Any]) -> dict[str, Any]:
        return {
            k: value for k, value in part.items() if not ((found := verdict_on(k, value)) and found.kind == "neutral")
        }

    return {name: kept(value) if isinstance(value, dict) else value for name, value in kept(table).items()}


def _explain(error: ValidationError) -> list[str]:
    """Describes every problem. A misspelt name comes first, since it is often why another is missing."""
    problems = [each for each in error.errors(include_url=False) if each["type"] != "default_factory_not_called"]
    unknown = [each for each in problems if each["type"] == "extra_forbidden"]
    found = [_explain_unknown(each["loc"], each["input"]) for each in unknown]
    for each in (each for each in problems if each not in unknown and not (unknown and each["type"] == "missing")):
        place = ".".join(map(str, each["loc"]))[:MAX_LABEL]
        found.append(f"{place and f'{place}: '}{each['msg'].removeprefix('Value error, ')}.")
    if sum(str(each["loc"][-1]) in RENAMED for each in unknown) > 1:
        found[-1] += "\nTo convert a whole recipe: pulse-swarm init --from-trl config.yaml"
    return found


def _explain_unknown(location: tuple[str | int, ...], value: object) -> str:
    name, places = str(location[-1]), _setting_places()
    missing = f"there is no setting {name!r}{f' under [{location[0]}]' if location[1:] else ''}."
    if name in RENAMED:
        return f"{missing} {RENAMED[name]}"
    if name not in places and (verdict := verdict_on(name, value)):
        standing = "is not supported" if verdict.kind == "unsupported" else "does not matter here"
        return f"{missing} It {standing}: {verdict.reason}. Remove it."
    for match in get_close_matches(name.lower(), places, 1, MIN_LIKENESS):
        return f"{missing} Did you mean {match!r} {places[match]}?"
    return f"{missing} Remove it. docs/settings.md lists the settings."


def _setting_places() -> dict[str, str]:
    places: dict[str, str] = {}
    for name, field in RunFile.model_fields.items():
        places[name] = "at the top of the file"
        if isinstance(field.default, Section):
            places |= dict.fromkeys(type(field.default).model_fields, f"under [{name}]")
    return places
