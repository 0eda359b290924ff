"""What a data file holds, before any column has a meaning. Records are streamed, so no file has to fit in memory."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

SAMPLE_RECORDS = 100
PROGRESS_ROWS = 20_000
SCAN_PROGRESS_ROWS = 200_000

Item = TypeVar("Item")


class Progress(Protocol):
    def __call__(self, task: str, done: int | None = None, total: int | None = None) -> None:
        """Reports what is being done, and how far it has got."""


def no_progress(task: str, done: int | None = None, total: int | None = None) -> None:
    """Shows nothing."""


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
    """A file's columns, and a way to go through its records."""

    source: str
    records: Callable[[], Iterator[Record]]
    """Reads the file again at each call."""
    size: int
    columns: list[str]
    sample: list[Record]
    """The first records."""
    notes: Sequence[str] = ()
    """What was passed over, blank lines aside."""
    ambiguities: Mapping[str, str] = field(default_factory=dict)
    """By column, a message about a cell that can be read as two different numbers. Such a column stays text."""

    @classmethod
    def scan(cls, source: str, records: Callable[[], Iterator[Record]], progress: Progress) -> Self:
        """Goes through the records once, to count them and to find their columns."""
        size, columns, sample = 0, dict[str, Any](), []
        for size, record in enumerate(records(), start=1):
            columns.update(record.fields)
            if size <= SAMPLE_RECORDS:
                sample.append(record)
            if size % SCAN_PROGRESS_ROWS == 0:
                progress(f"found {size:,} rows so far")
        return cls(source, records, size, list(columns), sample)


def tracked(items: Iterable[Item], task: str, total: int, progress: Progress) -> Iterator[Item]:
    """Yields the items, and reports progress if there are many."""
    for done, item in enumerate(items, start=1):
        if done % PROGRESS_ROWS == 0:
            progress(task, done, total)
        yield item


def is_blank(value: object) -> bool:
    """Whether a value is missing. pandas writes one as NaN, which alone differs from itself."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def folded(name: str) -> str:
    """The form in which column names are compared."""
    return unicodedata.normalize("NFC", name.strip()).casefold()
