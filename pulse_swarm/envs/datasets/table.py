"""A data file's text, records and columns, before any column has a meaning. Records are streamed."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from pulse_swarm.errors import UserError

SAMPLE_RECORDS = 100
PROGRESS_ROWS = 20_000
SCAN_PROGRESS_ROWS = 200_000

Item = TypeVar("Item")

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and bytes that could not be decoded


class OnProgress(Protocol):
    """A callback that is told what is being done, and how far it has got."""

    def __call__(self, task: str, done: int | None = None, total: int | None = None) -> None: ...


def no_progress(task: str, done: int | None = None, total: int | None = None) -> None:
    pass


class Record(NamedTuple):
    """One line or row of a file."""

    label: str
    """What `number` counts, as in `data.csv, line`."""
    number: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.label} {self.number}"


@dataclass(frozen=True)
class Table:
    """A data file's column names and first records, and a way to stream all its records."""

    source: str
    records: Callable[[], Iterator[Record]]
    """Reads the file again at each call."""
    size: int
    columns: list[str]
    sample: list[Record]
    notes: Sequence[str] = ()
    """A message for each line that was skipped, except blank ones."""
    ambiguities: Mapping[str, str] = field(default_factory=dict)
    """By column, a message about a cell that can be read as two different numbers. Such a column stays text."""

    @classmethod
    def scan(cls, source: str, records: Callable[[], Iterator[Record]], progress: OnProgress) -> Self:
        """Builds a table by reading the records once, to count them and to find their columns."""
        size, columns, sample = 0, dict[str, Any](), []
        for size, record in enumerate(records(), start=1):
            columns.update(record.fields)
            if size <= SAMPLE_RECORDS:
                sample.append(record)
            if size % SCAN_PROGRESS_ROWS == 0:
                progress(f"found {size:,} rows so far")
        return cls(source, records, size, list(columns), sample)


def read_bytes(path: Path, fix: str, size: int = -1) -> bytes:
    """Returns the file's first `size` bytes, or all of them. `fix` ends the error for a file that cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {fix}") from None


def read_lines(path: Path, fix: str = "") -> Iterator[str]:
    """Yields the lines of a Unicode text file. Every line end becomes a line feed."""
    number = 0
    try:
        with path.open(encoding=json.detect_encoding(read_bytes(path, fix, 4)), errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if found := _NOT_TEXT.search(line):
                    problem = "has a NUL character. Remove it, or save" if found[0] == "\0" else "is not UTF-8. Save"
                    raise UserError(f"{path}, line {number} {problem} the file as UTF-8.")
                yield line
    except UnicodeError:  # damaged UTF-16
        raise UserError(f"{path}, line {number + 1} is not UTF-8. Save the file as UTF-8.") from None


def tracked(items: Iterable[Item], task: str, total: int, progress: OnProgress) -> Iterator[Item]:
    """Yields the items, and reports progress if there are many."""
    for done, item in enumerate(items, start=1):
        if done % PROGRESS_ROWS == 0:
            progress(task, done, total)
        yield item


def is_blank(value: object) -> bool:
    """Returns whether a value is missing. pandas writes one as NaN, which alone differs from itself."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def folded(name: str) -> str:
    """Returns a column's name in the form in which names are compared."""
    return unicodedata.normalize("NFC", name.strip()).casefold()
