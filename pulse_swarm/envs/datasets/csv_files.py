"""Reads CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import islice
from pathlib import Path

from pulse_swarm.envs.datasets.table import OnProgress, Record, Table, folded, read_lines
from pulse_swarm.errors import UserError

MAX_TITLE_LINES = 50
MAX_HEADER_CHARACTERS = 1 << 16
MAX_CELL_CHARACTERS = 1 << 30
MAX_NOTES = 10
MAX_EXACT_DIGITS = 15

_DELIMITERS = ",\t;|"
_NOT_A_NAME = re.compile(r"-?[\d.,/]+|.*[?\uff1f=]|(\S+\s+){5}.*|.{60,}", re.DOTALL)
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|totale|итого|всего|合计|合計|总计):?", re.IGNORECASE)
_NUMERIC = re.compile(r"[-(]?[\d.,\s]*\)?")

# A cell's form is the first of these that it matches.
_FORMS = {
    "whole": r"-?(?:0|[1-9]\d*)",
    "point_or_thousands": r"-?[1-9]\d{0,2}\.\d{3}",
    "comma_or_thousands": r"-?[1-9]\d{0,2},\d{3}",
    "point": r"-?(?:0|[1-9]\d*)\.\d+|-?\d(?:\.\d+)?[eE][-+]\d\d?",
    "comma": r"-?(?:0|[1-9]\d*),\d+",
    "grouped_by_points": r"-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?",
    "grouped_by_spaces": r"-?[1-9]\d{0,2}(?:[\xa0\u202f]\d{3})+(?:,\d+)?",
    "accounting": r"\(\d[\d.,]*\)|\d[\d.,]*-",
}
_FORM = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _FORMS.items()), re.ASCII)
_WITH_DECIMAL_COMMA = {"comma", "grouped_by_points", "grouped_by_spaces"}
_PADDING_ZERO = re.compile(r"\.\d+0$")


class _StrayQuoteError(UserError):
    pass


def read_csv(path: Path, known_columns: Collection[str], progress: OnProgress) -> Table:
    """Reads a table whose header is the line with the most of `known_columns`."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    top = [line[:MAX_HEADER_CHARACTERS] for line in islice(read_lines(path), MAX_TITLE_LINES)]
    first, delimiter = _find_header(top, path, {folded(name) for name in known_columns})
    file = _CsvFile(path, first, delimiter, is_padded=re.search(rf"{re.escape(delimiter)} ", top[first]) is not None)
    has_title = any(line.strip(_DELIMITERS + ' "\n') for line in top[:first])
    if delimiter == "\t":
        with suppress(_StrayQuoteError):
            return _scan(file, has_title, progress)
        file = replace(file, quote=None)  # most TSV files have no quoting
    return _scan(file, has_title, progress)


def _scan(file: "_CsvFile", has_title: bool, progress: OnProgress) -> Table:
    """Builds the table, and finds in the same pass which columns are numbers."""
    title = f"{file.path}: the header is on line {file.first + 1}, and what is above it is taken for a title."
    notes = [title] if has_title else []
    numbers = defaultdict[str, _NumberFormats](lambda: _NumberFormats(has_semicolons=file.delimiter == ";"))

    def observed() -> Iterator[Record]:
        for record in file.records(lambda note: notes.append(note) if len(notes) < MAX_NOTES else None):
            for name, cell in record.fields.items():
                numbers[name].add(record, cell)
            yield record

    table = Table.scan(str(file.path), observed, progress)
    converters = {name: convert for name, column in numbers.items() if (convert := column.converter())}

    def converted(record: Record) -> Record:
        for name in converters.keys() & record.fields.keys():
            record.fields[name] = converters[name](record.fields[name])
        return record

    return replace(
        table,
        records=lambda: map(converted, file.records(lambda _: None)),
        sample=list(map(converted, table.sample)),
        notes=notes,
        ambiguities={name: message for name, column in numbers.items() if (message := column.ambiguity())},
    )


def _find_header(lines: list[str], path: Path, known_columns: set[str]) -> tuple[int, str]:
    """Returns the line and the delimiter that give the most columns of known names, or else the most columns."""

    def cells(candidate: tuple[int, str]) -> list[str]:
        row = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        return [folded(cell) for cell in row if cell.strip()]

    def rank(candidate: tuple[int, str]) -> tuple[int, int]:
        known = known_columns.intersection(found := cells(candidate))
        return len(known), len(found) if known else min(len(found), 2)

    best = max(((number, mark) for number in range(len(lines)) for mark in _DELIMITERS), key=rank)
    if not cells(best) or (not rank(best)[0] and any(map(_NOT_A_NAME.fullmatch, cells(best)))):
        between = "a tab" if "\t" in lines[best[0]] else repr(best[1])
        raise UserError(
            f"{path} has no header: line {best[0] + 1} does not look like the names of columns. "
            f"Add a header above the rows, such as prompt and answer with {between} between them."
        )
    return best


@dataclass(frozen=True)
class _CsvFile:
    """A CSV file and its dialect."""

    path: Path
    first: int
    """The number of lines above the header."""
    delimiter: str
    is_padded: bool
    """Whether the header has spaces after its delimiters, so that spaces before a cell are layout."""
    quote: str | None = '"'

    def records(self, note: Callable[[str], None]) -> Iterator[Record]:
        """Yields the rows below the header, with every cell as text. `note` is told of each row that is skipped."""
        rows, label = self._rows(), f"{self.path}, line"
        header = [name.strip() for name in next(rows)[1]]
        names = [name or f"column {number}" for number, name in enumerate(header, start=1)]
        if len(set(names)) < len(names):
            raise UserError(f"{label} {self.first + 1} names the column {max(names, key=names.count)!r} twice.")
        last: Record | None = None
        for line, cells in rows:
            if [cell.strip().lstrip("\ufeff") for cell in cells] == header:
                note(f"{label} {line} repeats the header, and is skipped.")
                continue
            if any(cells[len(names) :]) or any(header[len(cells) :]):
                raise UserError(
                    f"{label} {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {len(names)}. "
                    f"Give it one for each column, and put quotes around any with {self.delimiter!r} or a line break."
                )
            if last:
                yield last
            fields = {name: cell for name, title, cell in zip(names, header, cells, strict=False) if title or cell}
            last = Record(label, line, fields)
        if last and _is_total(last):
            note(f"{last.place} is a total of the rows above, and is skipped.")
        elif last:
            yield last

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row that is not blank, with the line on which it begins."""
        raw: list[str] = []

        def lines() -> Iterator[str]:
            for text in islice(read_lines(self.path), self.first, None):
                raw.append(text)
                yield text

        reader = csv.reader(lines(), delimiter=self.delimiter, quotechar=self.quote, skipinitialspace=True, strict=True)
        line = self.first + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, self._without_padding(cells, "".join(raw))
                line += len(raw)
                raw.clear()
        except csv.Error as error:
            raise _StrayQuoteError(
                f'{self.path}, line {line} has a stray quote ({error}). Inside a quoted cell, write " as "".'
            ) from None

    def _without_padding(self, cells: list[str], raw: str) -> list[str]:
        """Drops the spaces around cells. A quoted cell stays whole, and an indented one keeps its indentation."""
        cells = [
            cell if cell == cell.strip() or '"{}"'.format(cell.replace('"', '""')) in raw else cell.rstrip()
            for cell in cells
        ]
        if self.is_padded or "  " not in raw:
            return cells
        with suppress(csv.Error, ValueError):  # a space before an opening quote is padding too
            (spaced,) = csv.reader([raw], delimiter=self.delimiter, quotechar=self.quote)
            return [
                text.rstrip() if text.startswith("  ") and text.strip() == cell else cell
                for cell, text in zip(cells, spaced, strict=True)
            ]
        return cells


def _is_total(record: Record) -> bool:
    """Returns whether a row is a label such as "Total", followed by nothing but numbers."""
    label, *figures = (cell.strip() for cell in record.fields.values() if cell.strip())
    return bool(_TOTAL.fullmatch(label) and figures and all(map(_NUMERIC.fullmatch, figures)))


@dataclass
class _NumberFormats:
    """The number formats of the cells seen so far in one column. No cell is converted on a guess."""

    has_semicolons: bool
    """Spreadsheets put semicolons between cells where the comma is the decimal mark."""
    first: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By form, the place and the text of its first cell. Whatever is no number has the form `text`."""
    is_exact: bool = True
    """Whether a float can hold each cell's digits."""
    is_padded: bool = False
    """Whether a cell is like 1.10, which may be a version, a time or a price. pandas' 1.0 is just a number."""

    def add(self, record: Record, cell: str) -> None:
        if not (cell := cell.strip()):
            return
        found = _FORM.fullmatch(cell)
        if (form := (found and found.lastgroup) or "text") not in self.first:
            self.first[form] = record.place, cell[:40]
        if found and len(cell) > MAX_EXACT_DIGITS:
            self.is_exact &= sum(map(str.isdigit, cell.lstrip("-0.,"))) <= MAX_EXACT_DIGITS
        if form.startswith("point") and _PADDING_ZERO.search(cell):
            self.is_padded = True

    def ambiguity(self) -> str | None:
        """Returns a message that names a cell which can be read in two ways, if there is one."""
        forms = set(self.first)
        has_comma, has_point = bool(forms & _WITH_DECIMAL_COMMA), "point" in forms
        if "accounting" in forms and "text" not in forms and len(forms) > 1:
            place, cell = self.first["accounting"]
            return f"{place} has {cell}, which may be -{cell.strip('()-')}. Write a minus sign before the number."
        if not self.has_semicolons:
            return None
        is_unclear = {
            "point_or_thousands": has_point == ("grouped_by_points" in forms) or (has_point and has_comma),
            "comma_or_thousands": has_point or not has_comma or "text" in forms,
            **dict.fromkeys(sorted(_WITH_DECIMAL_COMMA), has_point or "text" in forms),
        }
        form = next((form for form in is_unclear if form in forms and is_unclear[form]), None)
        return form and _ambiguity_message(form, *self.first[form])

    def converter(self) -> Callable[[str], object] | None:
        """Returns what to apply to each cell, or None if the column stays as it was written."""
        forms = set(self.first)
        if self.ambiguity() or forms & {"text", "accounting"}:
            return None
        if self.has_semicolons and forms & _WITH_DECIMAL_COMMA:
            return (lambda cell: _number(_with_decimal_point(cell))) if self.is_exact else _with_decimal_point
        is_plain = self.is_exact and not self.is_padded and forms <= {"whole", "point", "point_or_thousands"}
        return _number if is_plain else str.strip


def _ambiguity_message(form: str, place: str, cell: str) -> str:
    if form == "point_or_thousands":
        readings = f"{cell.replace('.', '')} or the decimal {cell}0"
    elif form == "comma_or_thousands":
        readings = f"{cell.replace(',', '')} or {cell.replace(',', '.')}0"
    else:
        readings = f"{_with_decimal_point(cell)} or the list {cell.replace(',', ', ')}"
    return f"{place} has {cell}, which may be {readings}. Write it as one of those, or use commas between cells."


def _with_decimal_point(cell: str) -> str:
    return re.sub(r"[.\s]", "", cell).replace(",", ".")


def _number(cell: str) -> int | float | str:
    if not (cell := cell.strip()):
        return cell
    value = Decimal(cell)
    return int(value) if value == value.to_integral_value() else float(value)
