"""Stores for what trainers report of held-out evaluations: scores that no final commit carries yet, and examples."""

from typing import NoReturn

from cachetools import FIFOCache

from pulse_swarm.condition import Condition
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Evaluation, HeldOutExamples
from pulse_swarm.protocol.wire import Signable
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import SavedScores, load_scores

MAX_SCORES = 256
MAX_COMMITS_WITH_EXAMPLES = 4


class ScoreStore:
    """Keeps reported scores. One enters the chain with its trainer's next contribution, and until then is only here."""

    def __init__(self, chain: Chain, folder: StateFolder) -> None:
        self._chain = chain
        self._folder = folder
        self._by_commit = FIFOCache[str, Evaluation](MAX_SCORES)
        self._by_commit.update({score.commit: score for score in load_scores(folder)})
        self._seen = FIFOCache[str, None](MAX_SCORES)  # so that a score that was dropped is not stored again
        self._saved = self.uncommitted()

    def uncommitted(self) -> list[Evaluation]:
        return list(self._by_commit.values())

    def add(self, score: Evaluation) -> bool:
        """Keeps the first score that is reported for a commit. Returns whether this is one."""
        is_new = score.commit not in self._seen and score.commit not in self._by_commit
        self._seen[score.commit] = None
        if is_new:
            self._by_commit[score.commit] = score
        return is_new

    def save(self) -> None:
        """Drops the scores that are safe in the chain, and stores the rest if there are new ones."""
        if all(score in self._saved for score in self._by_commit.values()):
            return
        oldest = min(score.round for score in self._by_commit.values())
        for header in self._chain.between(self._chain.ancestor_at(self._chain.final, oldest), self._chain.final):
            for score in header.stats.evaluations:
                self._by_commit.pop(score.commit, None)
        self._saved = self.uncommitted()
        self._folder.set_record("scores", SavedScores(scores=tuple(self._saved)))


class SavedExamples(Signable):
    """The record `examples` of a state folder."""

    TAG = "SavedExamples"
    latest: tuple[HeldOutExamples, ...]


class ExampleStore:
    """Keeps the examples of the latest scores. They are saved, since trainers leave when a run ends."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._by_commit = FIFOCache[str, HeldOutExamples](MAX_COMMITS_WITH_EXAMPLES)
        self._changes = Condition()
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
