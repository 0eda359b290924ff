"""Keeping the held-out examples that trainers report, which no commit carries."""

from typing import NoReturn

from pulse_swarm.changes import Changes
from pulse_swarm.protocol.messages import HeldOutExamples
from pulse_swarm.recent import Recent
from pulse_swarm.schema import Frozen
from pulse_swarm.store.folder import StateFolder

REMEMBERED_COMMITS = 4


class SavedExamples(Frozen):
    """The record `examples` of a state folder."""

    latest: tuple[HeldOutExamples, ...]


class ExampleStore:
    """The examples of the latest scores. They are saved, since trainers leave when a run ends."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._by_commit = Recent[str, HeldOutExamples](REMEMBERED_COMMITS)
        self._changes = Changes()
        saved = folder.record("examples", SavedExamples)
        for examples in saved.latest if saved else ():
            self.add(examples)
        self._is_saved = True

    def at(self, commit: str) -> HeldOutExamples | None:
        return self._by_commit.get(commit)

    def add(self, examples: HeldOutExamples) -> None:
        """Keeps the first examples that are reported for a commit."""
        if examples.commit not in self._by_commit:
            self._by_commit[examples.commit], self._is_saved = examples, False
            self._changes.notify()

    def save(self) -> None:
        if not self._is_saved:
            self._folder.set_record("examples", SavedExamples(latest=tuple(self._by_commit.values())))
            self._is_saved = True

    async def keep_saving(self) -> NoReturn:
        while True:
            await self._changes.until(lambda: not self._is_saved)
            self.save()
