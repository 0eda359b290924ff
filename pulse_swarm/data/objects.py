"""JSON and JSON Lines, in the layouts that data sets come in."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pulse_swarm.data.table import Record, Table
from pulse_swarm.errors import UserError

_START = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks


def read_objects(text: str, source: str) -> Table:
    values: list[tuple[str, Any]] = [(f"{source}, line {line}", value) for line, value in _values_in(text, source)]
    if len(values) == 1 and (items := _rows_within(values[0][1])) is not None:
        values = [(f"{source}, row {number}", item) for number, item in enumerate(items, start=1)]
    for place, value in values:
        if not isinstance(value, dict):
            raise UserError(f'{place} is not a JSON object. Write each row like {{"prompt": "2+3?", "answer": "5"}}.')
    return Table(source, [Record(*pair) for pair in values])


def _values_in(text: str, source: str) -> Iterator[tuple[int, object]]:
    """Each with the line on which it begins."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_without_repeats), 1, 0, 0
    while found := _START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_cut_short = text[start] == "{" and error.colno == 1 and error.lineno == line + 1
            raise UserError(
                f"{source}, line {line if is_cut_short else error.lineno} is not JSON ({error.msg}). Correct it."
            ) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{source}, from line {line}: {error}. Correct it.") from None
        yield line, value


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    names = [name for name, _ in pairs]
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {max(names, key=names.count)!r} twice")
    return fields


def _rows_within(value: Any) -> list[Any] | None:
    """Of a list, of an object around one list of rows, or of an object with a list or a map for each column."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    lists = [items for items in value.values() if isinstance(items, list) and items and isinstance(items[0], dict)]
    if any("role" in items[0] for items in lists):
        return None  # it is one conversational row
    if len(lists) == 1:
        return lists[0]
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in value.items()}
    if lists or not columns or not all(isinstance(cells, dict) for cells in columns.values()):
        return None
    numbers = dict.fromkeys(number for cells in columns.values() for number in cells)
    return [{name: cells.get(number) for name, cells in columns.items()} for number in numbers]
