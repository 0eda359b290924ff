"""Reads JSON and JSON Lines, in the layouts that data sets come in."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pulse_swarm.envs.datasets.table import Record, folded, read_lines
from pulse_swarm.errors import UserError

_START = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
_AFTER_ITEM = re.compile(r"\s*(?:,\s*|(\]))")


def first_character(path: Path) -> str:
    """Returns the file's first character that is not white space, or "" if it has none."""
    return next((found[0] for line in read_lines(path) if (found := _START.search(line))), "")


def read_json(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    """Yields a record for each row. JSON Lines are streamed, and any other layout is held as text."""
    values: Iterator[tuple[int, Any]]
    if first_character(path) == "[":
        values, label = enumerate(_list_items(path), start=1), f"{path}, row"
    else:
        head = list(islice(values := _values(path), 2))
        values, label = chain(head, values), f"{path}, line"
        if len(head) == 1 and (rows := _rows_within(head[0][1], known_columns)) is not None:
            values, label = enumerate(rows, start=1), f"{path}, row"
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f'{label} {number} is not a JSON object. Write each row like {{"prompt": "2+3?", "answer": "5"}}.'
            )
        yield Record(label, number, value)


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields the file's JSON values, each with the line on which it begins."""
    lines = read_lines(path)
    for number, text in enumerate(lines, start=1):
        try:
            yield number, _DECODER.decode(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            if _START.search(text):  # a value of several lines, several values, or a mistake
                text, line, start, end = "".join(chain([text], lines)), number, 0, 0
                while found := _START.search(text, end):
                    line, start = line + text.count("\n", start, found.start()), found.start()
                    value, end = _decode_at(text, start, path, number)
                    yield line, value


def _list_items(path: Path) -> Iterator[Any]:
    """Yields the items of a file that is one list. `json.load` would hold all of them at once."""
    text = "".join(read_lines(path))
    mark = re.match(r"[\s\ufeff]*\[\s*(\])?", text)
    while mark and not mark[1]:
        value, end = _decode_at(text, mark.end(), path)
        if not (mark := _AFTER_ITEM.match(text, end)):
            raise UserError(f"{path}, line {_line_of(text, end)} is not JSON (Expecting ',' or ']'). Correct it.")
        yield value
    if mark and (more := _START.search(text, mark.end())):
        line = _line_of(text, more.start())
        raise UserError(f"{path}, line {line} follows the end of a list. Write one list, or one object on each line.")


def _decode_at(text: str, start: int, path: Path, first_line: int = 1) -> tuple[Any, int]:
    """Returns the JSON value at `start` and where it ends, or raises `UserError` with the line."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        line, found = _line_of(text, start, first_line), _line_of(text, error.pos, first_line)
        is_cut_short = text.startswith("{", start) and error.colno == 1 and found == line + 1
        problem = f"line {line if is_cut_short else found} is not JSON ({error.msg})"
    except (ValueError, RecursionError) as error:
        problem = f"from line {_line_of(text, start, first_line)}: {error}"
    raise UserError(f"{path}, {problem}. Correct it.")


def _line_of(text: str, position: int, first_line: int = 1) -> int:
    return first_line + text.count("\n", 0, position)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {Counter(name for name, _ in pairs).most_common()[0][0]!r} twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _rows_within(value: Any, known_columns: Collection[str]) -> list[Any] | None:
    """Returns the rows of an object around one list of rows, or of an object with a list or a map for each column."""
    if not isinstance(value, dict):
        return None
    single = {folded(name) for name, cell in value.items() if not isinstance(cell, list | dict)}
    if not single.isdisjoint(map(folded, known_columns)):
        return None  # it is one row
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
