"""Finds a cell by a column's name, which may be dotted as in `reward_model.ground_truth`, and writes it as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from string import ascii_uppercase
from typing import Any, NamedTuple

from pulse_swarm.envs.datasets.table import Record, Table, folded

MAX_NAMES_SHOWN = 40
MAX_NESTED_CHARACTERS = 4 << 20

_LABELLED = re.compile(r"\s*\(?[A-Za-z]\s?[).:]")


class Column(NamedTuple):
    """A column of a table, or a part of one."""

    path: tuple[str, ...]
    """The column's own name, and then keys and list indices inside it."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def cell(self, record: Record) -> Any:
        """Returns the record's value, or None if it has none."""
        value = record.fields.get(self.path[0])
        for key in self.path[1:]:
            value = _parts(value).get(key)
        return value


def find_column(name: str, table: Table) -> Column | None:
    """Finds a column in any letter case. A name that has dots itself takes precedence over a path."""
    if own := _key(name, table.columns):
        return Column((own,))
    paths = (_path(name, record.fields) for record in table.sample) if "." in name else ()
    return next((Column(path) for path in paths if path), None)


def describe_columns(table: Table) -> str:
    """Returns a sentence that lists the columns."""
    names = column_names(table)
    return (
        f"Its columns are: {', '.join(map(repr, names[:MAX_NAMES_SHOWN]))}{', ...' * (len(names) > MAX_NAMES_SHOWN)}."
    )


def column_names(table: Table) -> list[str]:
    """Returns the columns' names, with dotted ones for what is nested in the first row."""

    def nested(prefix: str, value: object) -> Iterator[str]:
        for key, part in value.items() if isinstance(value, dict) else ():
            yield f"{prefix}.{key}"
            yield from nested(f"{prefix}.{key}", part)

    first = table.sample[0].fields if table.sample else {}
    return [name for column in table.columns for name in (column, *nested(column, unpacked(first.get(column))))]


def unpacked(value: Any) -> Any:
    """Returns the list or object that a cell holds as text, in JSON or as pandas writes it, or else the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and len(value) <= MAX_NESTED_CHARACTERS:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return parsed if isinstance(parsed := parse(value.strip()), list | dict) else value
    return value


def as_text(value: Any) -> str:
    """Writes a value as a person would: 18.0 as 18, numbers with commas between, and other items on a line each."""
    if isinstance(value, float | Decimal) and (number := Decimal(str(value))).is_finite():
        return f"{number:f}".rstrip("0").rstrip(".") if "." in f"{number:f}" else f"{number:f}"
    if isinstance(value, dict):
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts):  # as in ARC
            return _labelled(labels, texts)
        if labels is not None and isinstance(texts, str):
            return _labelled([labels], [texts])
        return "\n".join(f"{key}: {as_text(part)}" for key, part in value.items() if part is not None)
    if isinstance(value, list | tuple):
        return (", " if all(isinstance(item, int | float) for item in value) else "\n").join(map(as_text, value))
    return "" if value is None else str(value)


def as_options(value: Any, answer: object) -> str | None:
    """Writes a list with a letter before each item, if the answer is one of those letters and no item has any."""
    options = unpacked(value) if isinstance(answer, str) and len(answer) == 1 and answer.isalpha() else None
    if not isinstance(options, list) or len(options) > len(ascii_uppercase):
        return None
    letters = ascii_uppercase[: len(options)]
    if str(answer).upper() not in letters or any(isinstance(option, list | dict) for option in options):
        return None
    has_labels = all(_LABELLED.match(as_text(option)) for option in options)
    return as_text(options) if has_labels else _labelled(letters, options)


def _labelled(labels: Sequence[object], texts: Sequence[object]) -> str:
    return "\n".join(f"{label}) {as_text(text)}" for label, text in zip(labels, texts, strict=True))


def _key(name: str, keys: Sequence[str] | Mapping[str, Any]) -> str | None:
    return name if name in keys else next((key for key in keys if folded(key) == folded(name)), None)


def _parts(value: Any) -> Mapping[str, Any]:
    value = unpacked(value)
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return {str(key): part for key, part in value.items()} if isinstance(value, dict) else {}


def _path(name: str, parts: Mapping[str, Any]) -> tuple[str, ...] | None:
    if key := _key(name, parts):
        return (key,)
    for dot in re.finditer(r"\.", name):
        if (key := _key(name[: dot.start()], parts)) and (rest := _path(name[dot.end() :], _parts(parts[key]))):
            return key, *rest
    return None
