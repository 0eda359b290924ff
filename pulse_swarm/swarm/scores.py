"""Keeping the held-out scores that trainers report, until a final commit carries them."""

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.recent import Recent
from pulse_swarm.schema import Frozen
from pulse_swarm.store.folder import StateFolder

MAX_SCORES = 256


class SavedScores(Frozen):
    """The record `scores` of a state folder."""

    scores: tuple[Evaluation, ...]


class ScoreStore:
    """A score enters the chain with its trainer's next contribution. If none comes, it exists only here."""

    def __init__(self, chain: Chain, folder: StateFolder) -> None:
        self._chain = chain
        self._folder = folder
        self._by_commit = Recent[str, Evaluation](MAX_SCORES)
        saved = folder.record("scores", SavedScores)
        self._by_commit.update({score.commit: score for score in (saved.scores if saved else ())})
        self._seen = Recent[str, None](MAX_SCORES)  # so that a score that was dropped is not stored again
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
        for link in self._chain.between(self._chain.ancestor_at(self._chain.final, oldest), self._chain.final):
            for score in link.figures.evaluations:
                self._by_commit.pop(score.commit, None)
        self._saved = self.uncommitted()
        self._folder.set_record("scores", SavedScores(scores=tuple(self._saved)))
