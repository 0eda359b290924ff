"""Prompts as trainers hold them, and splitting off the held-out ones."""

import heapq
import io
import json
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import IO, Any, Self, overload

from blake3 import blake3

from pulse_swarm.errors import UserError

Messages = list[dict[str, Any]]
Prompt = str | Messages
"""TRL's standard form, or its conversational one."""

_ENCODER = json.JSONEncoder(default=str)


@dataclass(frozen=True)
class Row:
    """A prompt and the other columns that came with it."""

    prompt: Prompt
    columns: Mapping[str, Any]
    """What reward functions get besides the prompt."""
    place: str = field(default="a row of the run's data", compare=False)

    @property
    def key(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else json.dumps(self.prompt, sort_keys=True)

    @property
    def question(self) -> str:
        """The prompt's text or its last message, for people to read."""
        return self.prompt if isinstance(self.prompt, str) else text_of(self.prompt[-1])


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class Rows(Sequence[Row]):
    """Rows that are kept as JSON Lines and parsed when asked for, so each takes 8 bytes besides its text.

    Any thread may read them.
    """

    def __init__(self, file: IO[bytes], place_of: Callable[[int], str]) -> None:
        """Takes over `file`, which `format_rows` wrote. `place_of` names the row with an index."""
        self._file, self._place_of = file, place_of
        self._lock = threading.Lock()
        file.seek(0)
        self._starts = array("q", accumulate(map(len, file), initial=0))
        weakref.finalize(self, file.close)

    @classmethod
    def on_disk(cls, rows: Iterable[Row], place_of: Callable[[int], str]) -> Self:
        """Writes the rows to a temporary file."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the rows own it)
        file.writelines(format_rows([row]).encode() for row in rows)
        return cls(file, place_of)

    @property
    def size_bytes(self) -> int:
        return self._starts[-1]

    def content(self) -> IO[bytes]:
        """Returns the JSON Lines, to be read from their start before any row is asked for again."""
        self._file.seek(0)
        return self._file

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        if isinstance(index, slice):
            return Selection(self, range(len(self))[index])
        index = range(len(self))[index]
        with self._lock:
            self._file.seek(self._starts[index])
            line = self._file.readline()
        try:
            fields = json.loads(line)
            return Row(fields.pop("prompt"), fields, self._place_of(index))
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise UserError(
                "The run's data is not JSON Lines with a prompt on each. Its organiser must mend it."
            ) from None


@dataclass(frozen=True)
class Selection(Sequence[Row]):
    """Some of the rows, by their indices."""

    rows: Sequence[Row]
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return Selection(self.rows, self.indices[index]) if isinstance(index, slice) else self.rows[self.indices[index]]


def format_rows(rows: Iterable[Row]) -> str:
    """Returns the rows as JSON Lines. Values that JSON has no form for, such as dates, become text."""
    return "".join(_ENCODER.encode({"prompt": row.prompt, **row.columns}) + "\n" for row in rows)


def parse_rows(content: bytes) -> Rows:
    """Reads what `format_rows` wrote. The rows have the order of the organiser's file."""
    return Rows(io.BytesIO(content), lambda index: f"row {index + 1} of the data")


def check_held_out(rows: Iterable[Row], held_out: int) -> None:
    """Raises `UserError` if holding out so many prompts leaves none to train on."""
    if (prompts := count_prompts(rows, held_out + 1)) <= held_out:
        raise UserError(
            f"task.held_out is {held_out}, but the data has only {prompts} different prompts, "
            "which leaves none to train on. Lower it or add data."
        )


def count_prompts(rows: Iterable[Row], most: int) -> int:
    """Counts the different prompts, up to `most`."""
    prompts: set[str] = set()
    for row in rows:
        if len(prompts) >= most:
            break
        prompts.add(row.key)
    return len(prompts)


def split_rows(rows: Sequence[Row], held_out: int, seed: int) -> tuple[Sequence[Row], list[Row]]:
    """Returns the training rows and the held-out rows. Rows that share a prompt land on the same side."""
    check_held_out(rows, held_out)
    ranks = array("Q", (int.from_bytes(blake3(f"{seed}:{row.key}".encode()).digest(8)) for row in rows))
    kept_out = set(heapq.nsmallest(held_out, set(ranks)))
    training = array("q", (index for index, rank in enumerate(ranks) if rank not in kept_out))
    return Selection(rows, training), [rows[index] for index, rank in enumerate(ranks) if rank in kept_out]
