"""Reading JSON and JSON Lines, in the layouts that data sets come in."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pulse_swarm.envs.datasets.table import Record, folded
from pulse_swarm.envs.datasets.text import read_lines
from pulse_swarm.errors import UserError

_START = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
_AFTER_ITEM = re.compile(r"\s*(?:,\s*|(\]))")


def first_character(path: Path) -> str:
    """Returns the file's first character that is not white space, or "" if it has none."""
    return next((found[0] for line in read_lines(path) if (found := _START.search(line))), "")


def read_objects(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    """Yields a record for each row. JSON Lines are streamed, and any other layout is held as text."""
    is_list, label = first_character(path) == "[", f"{path}, row"
    values = _items_of_list(path) if is_list else _values(path)
    if not is_list:
        head = list(islice(values, 2))
        if len(head) == 1 and (rows := _rows_within(head[0][1], known_columns)) is not None:
            values = enumerate(rows, start=1)
        else:
            values, label = chain(head, values), f"{path}, line"
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f'{label} {number} is not a JSON object. Write each row like {{"prompt": "2+3?", "answer": "5"}}.'
            )
        yield Record(label, number, value)


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields the file's JSON values, each with the line on which it begins."""
    lines = read_lines(path)
    for number, line in enumerate(lines, start=1):
        try:
            value = _DECODER.decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            if _START.search(line):  # a value of several lines, several values, or a mistake
                yield from _values_in("".join(chain([line], lines)), number, path)
        else:
            yield number, value


def _values_in(text: str, first_line: int, path: Path) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while found := _START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        with _naming_the_line(path, text, start, first_line):
            value, end = _DECODER.raw_decode(text, start)
        yield line, value


def _items_of_list(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields the items of a file that is one list, numbered. Only one of them is parsed at a time."""
    text = "".join(read_lines(path))
    number, mark = 0, re.match(r"[\s\ufeff]*\[\s*(\])?", text)
    while mark and not mark[1]:
        with _naming_the_line(path, text, mark.end(), 1):
            value, end = _DECODER.raw_decode(text, mark.end())
            if not (mark := _AFTER_ITEM.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        yield (number := number + 1), value
    if mark and (more := _START.search(text, mark.end())):
        line = text.count("\n", 0, more.start()) + 1
        raise UserError(f"{path}, line {line} follows the end of a list. Write one list, or one object on each line.")


@contextmanager
def _naming_the_line(path: Path, text: str, start: int, first_line: int) -> Iterator[None]:
    """Turns a failure to parse the value at `start` into an error that names its line."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        line = first_line + text.count("\n", 0, start)
        if not isinstance(error, json.JSONDecodeError):
            raise UserError(f"{path}, from line {line}: {error}. Correct it.") from None
        found = first_line + error.lineno - 1
        is_cut_short = text.startswith("{", start) and error.colno == 1 and found == line + 1
        raise UserError(
            f"{path}, line {line if is_cut_short else found} is not JSON ({error.msg}). Correct it."
        ) from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise ValueError(f"an object has {name!r} twice")
            seen.add(name)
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
