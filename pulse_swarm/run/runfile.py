"""run.toml: the settings of a run, and where its model and data are."""

import json
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError

from pulse_swarm.errors import UserError
from pulse_swarm.run.data import decode_text, read_file
from pulse_swarm.run.settings import Section, Settings
from pulse_swarm.schema import first_problem

FORMAT = 1


class RunFile(Settings):
    format: int = Field(default=FORMAT, description="the version of this file's layout")
    model: str = Field(min_length=1, description="a Hugging Face id, or a folder (relative to this file)")
    revision: str | None = Field(default=None, description="of a Hugging Face model")
    data: str = Field(min_length=1, description='JSON Lines with a "prompt" and an "answer" on each')

    @classmethod
    def load(cls, path: Path) -> Self:
        text = decode_text(read_file(path, "Make one with `pulse-swarm init DIR`."), str(path))
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}. Correct that line.") from None
        if isinstance(found := table.get("format"), int) and found != FORMAT:
            raise UserError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade.")
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise UserError(f"{path}: {_explain(error)}") from None

    def settings(self) -> Settings:
        """What the swarm gets to see. It has none of the organiser's paths."""
        return Settings(**{name: getattr(self, name) for name in Settings.model_fields})

    def to_toml(self) -> str:
        """Lists the settings that have a description, and any other that is not at its default."""
        sections = {name: value for name, value in self if isinstance(value, Section)}
        top = ["format", "model", "revision", "data", *(name for name in Settings.model_fields if name not in sections)]
        lines = ["# A pulse-swarm run. Start it with: pulse-bootstrap --run run.toml", *_lines(self, top)]
        for name, section in sections.items():
            lines += ["", f"[{name}]", *_lines(section, list(type(section).model_fields))]
        return "\n".join(lines) + "\n"


def _lines(section: Section, names: list[str]) -> list[str]:
    lines = []
    for name in names:
        value, field = getattr(section, name), type(section).model_fields[name]
        if value is not None and (field.description or value != field.default):
            assignment = f"{name} = {json.dumps(value, ensure_ascii=False)}"
            lines.append(f"{assignment:<32} # {field.description}" if field.description else assignment)
    return lines


def _explain(error: ValidationError) -> str:
    """A misspelt name comes first, since it is often the reason why another is missing."""
    unknown = next((problem["loc"] for problem in error.errors() if problem["type"] == "extra_forbidden"), None)
    if unknown is None:
        return f"{first_problem(error)}."
    homes = _homes()
    name, place = str(unknown[-1]), f" under [{unknown[0]}]" if len(unknown) > 1 else ""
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
