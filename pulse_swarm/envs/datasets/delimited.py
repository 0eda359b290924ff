"""Reading CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from pulse_swarm.envs.datasets.number_columns import NumberColumn
from pulse_swarm.envs.datasets.table import Progress, Record, Table, folded
from pulse_swarm.envs.datasets.text import read_lines
from pulse_swarm.errors import UserError

MAX_TITLE_LINES = 50
MAX_HEADER_CHARACTERS = 1 << 16
MAX_CELL_CHARACTERS = 1 << 30
MAX_NOTES = 10

_DELIMITERS = ",\t;|"
_NOT_A_NAME = re.compile(r"-?[\d.,/]+|.*[?\uff1f=]|(\S+\s+){5}.*|.{60,}", re.DOTALL)
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|totale|итого|всего|合计|合計|总计):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-(]?[\d.,\s]*\)?")


class _StrayQuoteError(UserError):
    pass


def read_delimited(path: Path, known_columns: Collection[str], progress: Progress) -> Table:
    """Reads a table whose header is the line with the most of `known_columns`."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    top = [line[:MAX_HEADER_CHARACTERS] for line in islice(read_lines(path), MAX_TITLE_LINES)]
    first, delimiter = _find_header(top, path, {folded(name) for name in known_columns})
    sheet = _Sheet(path, first, delimiter, is_padded=re.search(rf"{re.escape(delimiter)} ", top[first]) is not None)
    notes = []
    if any(line.strip(_DELIMITERS + ' "\n') for line in top[:first]):
        notes.append(f"{path}: the header is on line {first + 1}, and what is above it is taken for a title.")
    if delimiter == "\t":
        with suppress(_StrayQuoteError):
            return _table(sheet, notes.copy(), progress)
        sheet = replace(sheet, quote=None)  # most TSV files have no quoting
    return _table(sheet, notes, progress)


def _table(sheet: "_Sheet", notes: list[str], progress: Progress) -> Table:
    """Goes through the sheet once, to find the columns that are numbers."""
    numbers = defaultdict[str, NumberColumn](lambda: NumberColumn(has_semicolons=sheet.delimiter == ";"))

    def observed() -> Iterator[Record]:
        for record in sheet.records(lambda note: notes.append(note) if len(notes) < MAX_NOTES else None):
            for name, cell in record.fields.items():
                numbers[name].see(record, cell)
            yield record

    table = Table.scan(str(sheet.path), observed, progress)
    converters = {name: convert for name, column in numbers.items() if (convert := column.converter())}

    def converted(record: Record) -> Record:
        for name in converters.keys() & record.fields.keys():
            record.fields[name] = converters[name](record.fields[name])
        return record

    return replace(
        table,
        records=lambda: map(converted, sheet.records(lambda _: None)),
        sample=list(map(converted, table.sample)),
        notes=notes,
        ambiguities={name: message for name, column in numbers.items() if (message := column.ambiguity())},
    )


def _find_header(lines: list[str], path: Path, known_columns: set[str]) -> tuple[int, str]:
    """Returns the line and the delimiter that give the most columns of known names, or else the most columns."""

    def cells(candidate: tuple[int, str]) -> list[str]:
        row = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        return [folded(cell) for cell in row if cell.strip()]

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        known = known_columns.intersection(found := cells(candidate))
        return len(known), len(found) if known else min(len(found), 2)

    best = max(((number, mark) for number in range(len(lines)) for mark in _DELIMITERS), key=merit)
    if not cells(best) or (not merit(best)[0] and any(map(_NOT_A_NAME.fullmatch, cells(best)))):
        between = "a tab" if "\t" in lines[best[0]] else repr(best[1])
        raise UserError(
            f"{path} has no header: line {best[0] + 1} does not look like the names of columns. "
            f"Add a header above the rows, such as prompt and answer with {between} between them."
        )
    return best


@dataclass(frozen=True)
class _Sheet:
    """A file and its dialect."""

    path: Path
    first: int
    """The number of lines above the header."""
    delimiter: str
    is_padded: bool
    """Whether the header has spaces after its delimiters, so that spaces before a cell are layout."""
    quote: str | None = '"'

    def records(self, note: Callable[[str], None]) -> Iterator[Record]:
        """Yields the rows below the header, with every cell as text. `note` is told of each that is passed over."""
        rows, label = self._rows(), f"{self.path}, line"
        header = [name.strip() for name in next(rows)[1]]
        names = [name or f"column {number}" for number, name in enumerate(header, start=1)]
        if len(set(names)) < len(names):
            raise UserError(f"{label} {self.first + 1} names the column {max(names, key=names.count)!r} twice.")
        last: Record | None = None
        for line, cells in rows:
            if [cell.strip().lstrip("\ufeff") for cell in cells] == header:
                note(f"{label} {line} repeats the header, and is passed over.")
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
            note(f"{last.place} is a total of the rows above, and is passed over.")
        elif last:
            yield last

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields each row that is not blank, with the line on which it begins."""
        written: list[str] = []

        def lines() -> Iterator[str]:
            for text in islice(read_lines(self.path), self.first, None):
                written.append(text)
                yield text

        reader = csv.reader(lines(), delimiter=self.delimiter, quotechar=self.quote, skipinitialspace=True, strict=True)
        line = self.first + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, self._without_padding(cells, "".join(written))
                line += len(written)
                written.clear()
        except csv.Error as error:
            raise _StrayQuoteError(
                f'{self.path}, line {line} has a stray quote ({error}). Inside a quoted cell, write " as "".'
            ) from None

    def _without_padding(self, cells: list[str], written: str) -> list[str]:
        """Drops the spaces around cells. A quoted cell stays whole, and an indented one keeps its indentation."""
        cells = [
            cell if cell == cell.strip() or '"{}"'.format(cell.replace('"', '""')) in written else cell.rstrip()
            for cell in cells
        ]
        if self.is_padded or "  " not in written:
            return cells
        with suppress(csv.Error, ValueError):  # a space before an opening quote is padding too
            (spaced,) = csv.reader([written], delimiter=self.delimiter, quotechar=self.quote)
            return [
                text.rstrip() if text.startswith("  ") and text.strip() == cell else cell
                for cell, text in zip(cells, spaced, strict=True)
            ]
        return cells


def _is_total(record: Record) -> bool:
    """Whether a row is a label such as "Total", followed by nothing but figures."""
    label, *figures = (cell.strip() for cell in record.fields.values() if cell.strip())
    return bool(_TOTAL.fullmatch(label) and figures and all(map(_FIGURE.fullmatch, figures)))
