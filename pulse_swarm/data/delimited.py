"""CSV and TSV, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from pulse_swarm.data.table import Record, Table, folded
from pulse_swarm.errors import UserError

MAX_TITLE_LINES = 50
MAX_CELL_CHARACTERS = 1 << 30

_DELIMITERS = ",\t;|"
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d{0,14}[1-9])?", re.ASCII)  # only what is written back the same
_LOCAL_NUMBER = re.compile(r"-?(\d+|[1-9]\d{0,2}([.\xa0\u202f]\d{3})+)(,\d+)?", re.ASCII)
_EITHER_WAY = re.compile(r"-?[1-9]\d{0,2},\d{3}", re.ASCII)


def read_delimited(text: str, source: str, known_columns: Collection[str]) -> Table:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = list(io.StringIO(text))
    if not text.strip():
        return Table(source, [])
    first, delimiter = _find_header(lines, source, known_columns)
    (_, header), *body = _rows(lines, first, delimiter, source)
    names = [name or f"column {number}" for number, name in enumerate(header, start=1)]
    if len(set(names)) < len(names):
        raise UserError(f"{source}, line {first + 1} names the column {max(names, key=names.count)!r} twice.")

    table = Table(source, [])
    if any(line.strip(_DELIMITERS + ' "\n') for line in lines[:first]):
        table.notes.append(f"{source}: the header is on line {first + 1}, and what is above it is taken for a title.")
    for place, cells in body:
        if cells == header:
            table.notes.append(f"{place} repeats the header, and is passed over.")
        elif any(cells[len(names) :]) or any(header[len(cells) :]):
            raise UserError(
                f"{place} has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {len(names)}. "
                f"Give it one for each column, and put quotes around any with {delimiter!r} or a line break in it."
            )
        else:
            fields = {name: cell for name, title, cell in zip(names, header, cells, strict=False) if title or cell}
            table.records.append(Record(place, fields))
    if delimiter == ";":
        _read_decimal_commas(table)
    _read_numbers(table)
    return table


def _find_header(lines: list[str], source: str, known_columns: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most columns of known names. Without any, those that give the most."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = _cells_in(lines[candidate[0]], candidate[1])
        known = {folded(cell) for cell in cells}.intersection(map(folded, known_columns))
        return len(known), len(cells) if known else min(len(cells), 2)

    candidates = [(number, mark) for number in range(min(len(lines), MAX_TITLE_LINES)) for mark in _DELIMITERS]
    first, delimiter = max(candidates, key=merit)
    if not _cells_in(lines[first], delimiter):
        raise UserError(f"{source} has no header in its first {MAX_TITLE_LINES} lines. Begin with: prompt,answer")
    return first, delimiter


def _cells_in(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) if cell.strip()]


def _rows(lines: list[str], first: int, delimiter: str, source: str) -> list[tuple[str, list[str]]]:
    def read(*, quoted: bool) -> Iterator[tuple[str, list[str]]]:
        quotes = '"' if quoted else None
        reader = csv.reader(lines[first:], delimiter=delimiter, quotechar=quotes, skipinitialspace=True, strict=True)
        place = f"{source}, line {first + 1}"
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield place, cells
                place = f"{source}, line {first + reader.line_num + 1}"
        except csv.Error as error:
            raise UserError(f'{place} has a stray quote ({error}). Inside a quoted cell, write " as "".') from None

    if delimiter == "\t":  # most TSV files have no quoting
        with suppress(UserError):
            return list(read(quoted=True))
    return list(read(quoted=delimiter != "\t"))


def _read_decimal_commas(table: Table) -> None:
    """Spreadsheets use semicolons where the comma is the decimal mark. Points and spaces then mark thousands."""
    cells = [(record, name, cell) for record in table.records for name, cell in record.fields.items()]
    numbers = [(record, name, cell) for record, name, cell in cells if _LOCAL_NUMBER.fullmatch(cell)]
    is_certain = any("," in cell and not _EITHER_WAY.fullmatch(cell) for _, _, cell in numbers)
    for record, name, cell in numbers:
        if _EITHER_WAY.fullmatch(cell) and not is_certain:
            whole, fraction = cell.replace(",", ""), cell.replace(",", ".")
            raise UserError(f"{record.place} has {cell}, which may be {whole} or {fraction}. Write it as one of those.")
        if is_certain:
            record.fields[name] = re.sub(r"[.\s]", "", cell).replace(",", ".")


def _read_numbers(table: Table) -> None:
    """A column of nothing but numbers is numbers, as it would be in JSON."""
    for name in table.columns:
        filled = [record.fields for record in table.records if record.fields.get(name)]
        if all(_NUMBER.fullmatch(fields[name]) for fields in filled):
            for fields in filled:
                fields[name] = float(fields[name]) if "." in fields[name] else int(fields[name])
