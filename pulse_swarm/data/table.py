"""What a data file holds, before any column has a meaning."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Record(NamedTuple):
    place: str
    """Where a person finds it, as in `data.csv, line 7`."""
    fields: dict[str, Any]


@dataclass(frozen=True)
class Table:
    source: str
    records: list[Record]
    notes: list[str] = field(default_factory=list)
    """Of whatever was passed over, blank lines aside."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record.fields))


def is_blank(value: object) -> bool:
    """pandas writes a missing value as NaN, which alone differs from itself."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def folded(name: str) -> str:
    return name.strip().casefold()
