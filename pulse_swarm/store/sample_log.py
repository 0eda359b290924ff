"""A state folder's latest training groups: a trainer's own, and on a bootstrap every trainer's."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from pulse_swarm.monitor.events import EventLog, EventReader
from pulse_swarm.protocol.group_records import GroupRecord

MAX_FILE_BYTES = 2 << 20  # and as many in the file before
GROUPS_IN_MEMORY = 256


class SampleLog:
    """Appends groups to a file, if it has one, and numbers the latest."""

    def __init__(self, path: Path | None) -> None:
        self.latest = deque(enumerate(read_groups(path) if path else ()), GROUPS_IN_MEMORY)
        """The oldest first."""
        self._file = EventLog(path, max_bytes=MAX_FILE_BYTES)

    def add(self, group: GroupRecord) -> None:
        self.latest.append((self.latest[-1][0] + 1 if self.latest else 0, group))
        self._file.emit("group", **group.model_dump())


def read_groups(path: Path) -> Iterator[GroupRecord]:
    """Yields the groups in a log, the oldest first."""
    for record in EventReader(path).new_events():
        with suppress(ValidationError):
            yield GroupRecord.model_validate(record)
