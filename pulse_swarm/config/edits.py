"""How a run's files differ from the config that it runs under, and the config that they would give it."""

import difflib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import PurePath

from pulse_swarm.config.draft import Draft
from pulse_swarm.envs.datasets.rows import Row, format_rows, parse_rows, split_rows
from pulse_swarm.errors import DamageError
from pulse_swarm.monitor.format import counted
from pulse_swarm.protocol.amendments import DATA, Change, changes_between
from pulse_swarm.protocol.manifest import BlobRef, Manifest
from pulse_swarm.store.blobs import Blobs, index_of, reference, reference_to

SHOWN_LINES, SHOWN_CHARACTERS = 40, 300


class Edits:
    """Compares a draft with a run's present config. `blobs` has that config's data and code, for the details."""

    def __init__(self, draft: Draft, present: Manifest, blobs: Blobs) -> None:
        self.draft, self._present, self._blobs = draft, present, blobs
        is_same_folder = (
            PurePath(draft.model_name).name == present.model_name
        )  # which may be gone: the run has its copy
        drafted = {
            "settings": draft.file.settings(),
            "model_name": present.model_name if is_same_folder else draft.model_name,
            "data": reference(index_of(draft.rows.content()), draft.rows.size_bytes),
            "has_own_held_out": draft.file.has_own_held_out,
            "code_files": {name: reference_to(content) for name, content in draft.code.items()},
        }
        self._drafted = present.model_copy(update=drafted)
        self.changes = changes_between(present, self._drafted)

    @cached_property
    def changes_scores(self) -> bool:
        """Whether held-out scores from before and after cannot be compared."""
        if any(change.affects_rewards for change in self.changes):
            return True
        return any(change.name == DATA for change in self.changes) and self._old_split[1] != self._new_split[1]

    @property
    def manifest(self) -> Manifest:
        return self._drafted.model_copy(update={"scoring": self._present.scoring + self.changes_scores})

    def store_files(self, only: Collection[BlobRef] | None = None) -> None:
        """Stores the draft's data and code as blobs, or `only` some of them."""
        wanted = self._drafted.trainer_files if only is None else only
        for name, content in self.draft.code.items():
            if self._drafted.code_files[name] in wanted:
                self._blobs.put(content)
        if self._drafted.data in wanted and self._drafted.data not in self._blobs:
            self._blobs.put_stream(self.draft.rows.content())

    @property
    def formerly_trained_on(self) -> int:
        """Counts the new held-out prompts that have been training prompts so far."""
        held_out = {row.key for row in self._new_split[1]}
        return len({row.key for row in self._old_split[0] if row.key in held_out})

    def lines(self) -> Iterator[str]:
        """Yields the differences, for the organiser to read."""
        for change in self.changes:
            if not change.is_file:
                yield describe(change)
            elif change.name == DATA:
                yield self._describe_data()
            else:
                yield from self._describe_code(change)

    @cached_property
    def _old_rows(self) -> Sequence[Row]:
        return parse_rows(self._stored(self._present.data))

    @cached_property
    def _old_split(self) -> tuple[Sequence[Row], list[Row]]:
        return _split(self._old_rows, self._present) if self._old_rows else ([], [])

    @cached_property
    def _new_split(self) -> tuple[Sequence[Row], list[Row]]:
        return _split(parse_rows(self.draft.rows.content().read()), self._drafted)

    def _stored(self, blob: BlobRef) -> bytes:
        """Returns a file of the present config. One that is lost reads as empty, so that it can be replaced."""
        try:
            return self._blobs.read(blob)
        except DamageError:
            return b""

    def _describe_data(self) -> str:
        old, new = (Counter(hash(format_rows([row])) for row in rows) for rows in (self._old_rows, self.draft.rows))
        if old == new:
            return "data: the same rows, in another order"
        return (
            f"data: {counted((new - old).total(), 'row')} added and {(old - new).total():,} removed, of {new.total():,}"
        )

    def _describe_code(self, change: Change) -> Iterator[str]:
        if change.old is None or change.new is None:
            yield f"{change.name}: {'removed' if change.old else 'added'}"
            return
        old, new = (
            content.decode(errors="replace").splitlines()
            for content in (self._stored(change.old), self.draft.code[change.name])
        )
        lines = list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]
        yield f"{change.name}:{'' if lines else ' only its line endings differ'}"
        yield from (f"    {line[:SHOWN_CHARACTERS]}" for line in lines[:SHOWN_LINES])
        if len(lines) > SHOWN_LINES:
            yield f"    and {counted(len(lines) - SHOWN_LINES, 'more line')}"


def describe(change: Change) -> str:
    """Returns a change in one line, without a file's contents."""
    if change.is_file:
        return change.name
    old, new = ("none" if value is None else json.dumps(value, ensure_ascii=False) for value in change[1:3])
    return f"{change.name}: {old[:SHOWN_CHARACTERS]} -> {new[:SHOWN_CHARACTERS]}"


def _split(rows: Sequence[Row], manifest: Manifest) -> tuple[Sequence[Row], list[Row]]:
    return split_rows(rows, manifest.settings.task.held_out, manifest.settings.seed, manifest.has_own_held_out)
