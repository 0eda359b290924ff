"""One history by round number, with its totals. It follows the head, so that no request walks the whole chain."""

from collections.abc import Iterable
from statistics import median

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Evaluation

TYPICAL_ROUNDS = 5

Sizes = dict[str, dict[str, int]]
"""For each channel, the bytes that were sent and those that dense would take."""


class Chronicle:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.manifest = chain.run.body
        self.functions = self.manifest.settings.task.reward_labels
        self.headers = [chain.root]
        self.scores: dict[int, Evaluation] = {}
        """By round."""
        self.totals: Sizes = {channel: {"sent": 0, "dense": 0} for channel in ("updates", "patches")}
        self.edition = 0
        """Grows with every change."""

    @property
    def head(self) -> CommitHeader:
        return self.headers[-1]

    @property
    def round_seconds(self) -> float | None:
        """How long the latest rounds took."""
        timed = [sum(header.figures.phases) for header in self.latest(TYPICAL_ROUNDS) if header.figures.phases]
        return median(timed) if timed else None

    def latest(self, rounds: int | None) -> list[CommitHeader]:
        """Oldest first, and without the base model."""
        return self.headers[max(1, len(self.headers) - rounds) if rounds is not None else 1 :]

    def follow(self, head: CommitHeader, reported: Iterable[Evaluation] = ()) -> None:
        """`reported` has scores that no commit may carry yet. One in the chain goes before them."""
        fork = self.chain.fork_point(self.head, head)
        while self.head is not fork:
            undone = self.headers.pop()
            self.scores.pop(undone.round, None)
            self._count(undone, -1)
        for header in self.chain.between(fork, head):
            self.headers.append(header)
            self._count(header, 1)
            self.scores |= {score.round: score for score in header.figures.evaluations if self._is_of_history(score)}
        for score in reported:
            if score.round not in self.scores and self._is_of_history(score):
                self.scores[score.round] = score
                self.edition += 1

    def sizes_of(self, header: CommitHeader) -> Sizes:
        """Those of the blobs that the commit names: each counted once, however many peers fetched it."""
        figures, parameters = header.figures, self.manifest.parameters
        return {
            "updates": {"sent": figures.update_bytes, "dense": 4 * parameters * (len(header.contributors) + 1)},
            "patches": {"sent": figures.patch_bytes, "dense": 2 * parameters},
        }

    def _count(self, header: CommitHeader, sign: int) -> None:
        self.edition += 1
        for channel, sizes in self.sizes_of(header).items():
            for kind, size in sizes.items():
                self.totals[channel][kind] += sign * size

    def _is_of_history(self, score: Evaluation) -> bool:
        return score.round < len(self.headers) and self.headers[score.round].id == score.commit
