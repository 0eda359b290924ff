"""The event log. Everything that a process shows or reports goes through here first. See docs/events.md."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachetools import FIFOCache

from pulse_swarm.protocol.rate_limits import Rates

Event = dict[str, Any]

MIN_PROGRESS_SECONDS = 0.25
MAX_LOG_BYTES = 16 << 20
MAX_REASON_CHARACTERS = 300
# The most `rejected` events a second, for one peer and for all. Rejections beyond these are only counted.
PEER_REJECTIONS, ALL_REJECTIONS = 2, 20
REMEMBERED_OFFENDERS = 4096


class EventLog:
    """Appends events to a file, if it has one, and passes them to listeners. Use it from the event loop's thread."""

    def __init__(
        self, path: Path | None, clock: Callable[[], float] = time.monotonic, max_bytes: int | None = None
    ) -> None:
        self._path, self._clock, self._max_bytes = path, clock, max_bytes
        self._listeners: list[Callable[[Event], None]] = []
        self._last_progress = 0.0
        self._rates = Rates()
        self.rejections = 0
        self.refusals = FIFOCache[str, tuple[int, str]](REMEMBERED_OFFENDERS)
        """Each peer's count of rejections, and the last reason."""
        self.activity = "starting"
        """What the process is doing or waiting for, in a few words."""
        if path and path.exists() and path.stat().st_size:
            with path.open("rb+") as file:  # a crash may have cut the last line short
                file.seek(-1, 2)
                file.write(b"" if file.read(1) == b"\n" else b"\n")

    def subscribe(self, listener: Callable[[Event], None]) -> None:
        self._listeners.append(listener)

    def emit(self, event: str, secrets: Event | None = None, /, **fields: object) -> None:
        """Logs an event. `secrets` are fields that listeners get, and the file does not."""
        record = {"event": event, "time": time.time(), **fields}
        if self._path:
            with self._path.open("a") as file:
                file.write(_as_json(record) + "\n")
                if file.tell() > (self._max_bytes or MAX_LOG_BYTES):
                    self._path.replace(_older(self._path))
        for listener in self._listeners:
            listener(record | (secrets or {}))

    def warn(self, text: str) -> None:
        self.emit("warning", text=text)

    def rejected(self, peer: str, reason: str, now: float) -> None:
        self.rejections += 1
        reason = reason[:MAX_REASON_CHARACTERS]
        self.refusals[peer] = self.refusals.get(peer, (0, ""))[0] + 1, reason
        if self._rates.try_acquire(peer, PEER_REJECTIONS, now) and self._rates.try_acquire(None, ALL_REJECTIONS, now):
            self.emit("rejected", peer_id=peer, reason=reason, total=self.rejections)

    def waiting(self, reason: str) -> None:
        """Sets the activity to "waiting for `reason`", and logs it if it is new."""
        if self.activity != f"waiting for {reason}":
            self.activity = f"waiting for {reason}"
            self.emit("waiting", reason=reason)

    def working(self, task: str, done: int | None = None, total: int | None = None) -> None:
        now = self._clock()
        if task != self.activity or (done is not None and now - self._last_progress >= MIN_PROGRESS_SECONDS):
            self.activity, self._last_progress = task, now
            self.emit("working", task=task, done=done, total=total)

    def counter(self, task: str, total: int) -> Callable[[int], None]:
        """Returns a function that adds an amount to the reported progress of `task`."""
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done = min(done + amount, total)
            self.working(task, done, total)

        return advance


class EventReader:
    """Follows another process's log, which may not exist yet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode: int | None = None
        self._offset = 0

    def new_events(self) -> Iterator[Event]:
        lines: list[bytes] = []
        for path in (_older(self._path), self._path):
            with suppress(FileNotFoundError), path.open("rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                if inode != self._inode and path == self._path:
                    self._inode, self._offset = inode, 0
                if inode == self._inode:
                    file.seek(self._offset)
                    more = [line for line in file if line.endswith(b"\n")]
                    self._offset += sum(map(len, more))
                    lines += more
        for line in lines:
            with suppress(json.JSONDecodeError):  # a line that a crash cut short
                yield json.loads(line)


def _as_json(record: Event) -> str:
    """Returns strict JSON, which has null for NaN and the infinities."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def _older(log: Path) -> Path:
    """Returns the path that a full log is moved to, in place of the one before."""
    return log.with_suffix(f".1{log.suffix}")
