"""Rows as trainers hold them, and the split into training and held-out rows."""

import heapq
import io
import json
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import IO, Any, overload

from blake3 import blake3

from pulse_swarm.errors import UserError

Messages = list[dict[str, Any]]
Prompt = str | Messages
"""TRL's standard form, or its conversational one."""

_SEEDS_ENVIRONMENT = "$seeds_environment"
_ENCODER = json.JSONEncoder(default=str)


@dataclass(frozen=True)
class Row:
    """A prompt and the other columns that came with it."""

    prompt: Prompt
    columns: Mapping[str, Any]
    """What reward functions get besides the prompt."""
    place: str = field(default="a row of the run's data", compare=False)
    seeds_environment: bool = False
    """Whether an environment is reset with it. Its columns are then part of the task, and rows may share a prompt."""

    @property
    def key(self) -> str:
        """What tells this row's task from another's."""
        if self.seeds_environment:
            return json.dumps([self.prompt, self.columns], sort_keys=True, default=str)
        return self.prompt if isinstance(self.prompt, str) else json.dumps(self.prompt, sort_keys=True)

    @property
    def question(self) -> str:
        """The prompt's text or its last message, for people to read."""
        return self.prompt if isinstance(self.prompt, str) else text_of(self.prompt[-1])


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class LazyRows(Sequence[Row]):
    """A sequence of rows that are fetched by index when asked for. A slice of it copies no row."""

    def __init__(self, fetch: Callable[[int], Row], indices: Sequence[int]) -> None:
        self._fetch, self._indices = fetch, indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        if isinstance(index, slice):
            return LazyRows(self._fetch, self._indices[index])
        return self._fetch(self._indices[index])


class Rows(LazyRows):
    """Rows that are stored as JSON Lines, so each takes 8 bytes besides its text. Any thread may read them."""

    def __init__(self, file: IO[bytes], place_of: Callable[[int], str]) -> None:
        """Takes over `file`, which `format_rows` wrote. `place_of` names the row with an index."""
        file.seek(0)
        starts, lock = array("q", accumulate(map(len, file), initial=0)), threading.Lock()

        def fetch(index: int) -> Row:
            with lock:
                file.seek(starts[index])
                line = file.readline()
            try:
                fields = json.loads(line)
                return Row(fields.pop("prompt"), fields, place_of(index), fields.pop(_SEEDS_ENVIRONMENT, False) is True)
            except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
                raise UserError(
                    "The run's data is not JSON Lines with a prompt on each. Its organiser must fix it."
                ) from None

        super().__init__(fetch, range(len(starts) - 1))
        self._file, self.size_bytes = file, starts[-1]
        weakref.finalize(fetch, file.close)  # slices keep `fetch` alive

    def content(self) -> IO[bytes]:
        """Returns the JSON Lines, to be read from their start before any row is asked for again."""
        self._file.seek(0)
        return self._file


def store_rows(rows: Iterable[Row], place_of: Callable[[int], str]) -> Rows:
    """Writes the rows to a temporary file, and returns them as stored there."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the rows own it)
    file.writelines(format_rows([row]).encode() for row in rows)
    return Rows(file, place_of)


def with_held_out_last(training: Sequence[Row], held_out: Sequence[Row]) -> Rows:
    """Returns the training rows whose prompts are not held out, and then the held-out rows."""
    keys = {row.key for row in held_out}
    kept = LazyRows(training.__getitem__, array("q", (n for n, row in enumerate(training) if row.key not in keys)))
    if not kept:
        raise UserError("Every prompt of the data is in the held-out set too, which leaves none to train on.")

    def place_of(index: int) -> str:
        return (kept[index] if index < len(kept) else held_out[index - len(kept)]).place

    return store_rows(chain(kept, held_out), place_of)


def format_rows(rows: Iterable[Row]) -> str:
    """Returns the rows as JSON Lines. Values that JSON has no form for, such as dates, become text."""
    marks = {False: {}, True: {_SEEDS_ENVIRONMENT: True}}
    stored = ({"prompt": row.prompt, **row.columns, **marks[row.seeds_environment]} for row in rows)
    return "".join(_ENCODER.encode(each) + "\n" for each in stored)


def parse_rows(content: bytes) -> Rows:
    """Reads the rows that `format_rows` wrote."""
    return Rows(io.BytesIO(content), lambda index: f"row {index + 1} of the data")


def check_held_out(rows: Iterable[Row], held_out: int) -> None:
    """Raises `UserError` if holding out so many prompts leaves none to train on."""
    if (prompts := count_prompts(rows, held_out + 1)) <= held_out:
        raise UserError(
            f"task.held_out is {held_out}, but the data has only {prompts} different prompts, "
            "which leaves none to train on. Lower it or add data."
        )


def count_prompts(rows: Iterable[Row], limit: int) -> int:
    """Counts the different prompts, up to `limit`."""
    prompts: set[str] = set()
    for row in rows:
        if len(prompts) >= limit:
            break
        prompts.add(row.key)
    return len(prompts)


def split_rows(
    rows: Sequence[Row], held_out: int, seed: int, are_last: bool = False
) -> tuple[Sequence[Row], list[Row]]:
    """Returns the training rows and the held-out rows. Unless those `are_last`, the seed picks them by prompt."""
    if are_last:
        return rows[: len(rows) - held_out], list(rows[len(rows) - held_out :])
    check_held_out(rows, held_out)
    ranks = array("Q", (int.from_bytes(blake3(f"{seed}:{row.key}".encode()).digest(8)) for row in rows))
    kept_out = set(heapq.nsmallest(held_out, set(ranks)))
    training = array("q", (index for index, rank in enumerate(ranks) if rank not in kept_out))
    return LazyRows(rows.__getitem__, training), [rows[index] for index, rank in enumerate(ranks) if rank in kept_out]
