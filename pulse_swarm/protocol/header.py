"""Commit headers: a commit's place in the tree, with its round's statistics and its history's best score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from sys import intern
from typing import NamedTuple, Self

from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.protocol.manifest import ConfigRef, Manifest
from pulse_swarm.protocol.messages import (
    Commit,
    Contribution,
    Evaluation,
    Position,
    Timing,
    authors,
    config_of,
    steps_in,
)
from pulse_swarm.protocol.reports import Report, mean_metrics
from pulse_swarm.protocol.wire import Signed


@dataclass(frozen=True, slots=True)
class Scoreboard:
    """A history's best held-out score. It is derived from commits alone, so every node stops at the same round."""

    best: Evaluation | None = None
    latest_round: int = -1
    since_best: int = 0

    def after(self, evaluation: Evaluation) -> "Scoreboard":
        """Returns the scoreboard with an evaluation of a round after `latest_round` added."""
        if self.best is None or evaluation.score > self.best.score:
            return Scoreboard(evaluation, evaluation.round)
        return Scoreboard(self.best, evaluation.round, self.since_best + 1)

    def reason_to_stop(self, task: TaskSettings) -> str | None:
        if self.best and task.target_score is not None and self.best.score >= task.target_score:
            return f"round {self.best.round} reached the target score of {task.target_score:g}"
        if self.best and task.early_stopping_patience and self.since_best >= task.early_stopping_patience:
            return f"the held-out score has not improved since round {self.best.round}"
        return None


class Phases(NamedTuple):
    """A round's seconds, as the mean over its trainers. They add up to the round. Waiting is what the others leave."""

    sampling: float = 0.0
    training: float = 0.0
    overlapped: float = 0.0
    """Training during an exchange, which counts as neither of the two."""
    scoring: float = 0.0
    waiting: float = 0.0
    exchanging: float = 0.0

    @classmethod
    def of(cls, commit: Commit) -> Self:
        each = (cls._of_trainer(contribution.body.report, commit.timing) for contribution in commit.contributions)
        return cls(*map(fmean, zip(*each, strict=True)))

    @classmethod
    def _of_trainer(cls, report: Report, timing: Timing) -> Self:
        """Takes the steps that overlapped the last round's exchange to stand for those that overlap this one's."""
        exchange = min(timing.exchange_seconds, timing.seconds)
        steps = report.sampling_seconds + report.training_seconds
        hidden = min(report.overlapped_seconds, steps, exchange)
        room, spent = timing.seconds - exchange + hidden, steps + report.scoring_seconds
        fit = min(1.0, room / spent) if spent else 0.0  # late work began before the round did
        training = report.training_seconds * fit
        overlapped = min(training, hidden * report.training_seconds / steps) if steps else 0.0
        sampling, scoring = report.sampling_seconds * fit, report.scoring_seconds * fit
        return cls(sampling, training - overlapped, overlapped, scoring, max(0.0, room - spent), exchange - hidden)


@dataclass(frozen=True, slots=True)
class RoundStats:
    """The statistics that a run's charts need of a round. They stay in memory when the commit does not."""

    contributors: tuple[str, ...] = ()
    steps: int = 0
    samples: int = 0
    reward: float = 0.0
    update_bytes: int = 0
    """The size of the contributions and their sums."""
    patch_bytes: int = 0
    evaluations: tuple[Evaluation, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    changed: int = 0
    phases: Phases = field(default_factory=Phases)

    @classmethod
    def of(cls, commit: Commit) -> Self:
        parts = [contribution.body for contribution in commit.contributions]
        samples = sum(part.samples for part in parts)
        return cls(
            contributors=tuple(map(intern, authors(commit.contributions))),
            steps=sum(steps_in(commit.contributions)),
            samples=samples,
            reward=sum(part.mean_reward * (part.samples / samples) for part in parts if samples),
            update_bytes=sum(blob.size for blobs in (commit.sums, *(p.shards for p in parts)) for blob in blobs),
            patch_bytes=commit.outcome.patch.size,
            evaluations=tuple(part.evaluation for part in parts if part.evaluation),
            metrics=mean_metrics((part.report.metrics, part.samples) for part in parts),
            changed=commit.outcome.changed,
            phases=Phases.of(commit),
        )


class CommitHeader:
    """A node of the commit tree, compared by identity. The root is round 0: the base model, with the run's id."""

    __slots__ = (
        "_commit",
        "_load",
        "config",
        "epoch",
        "id",
        "parent",
        "round",
        "scoreboard",
        "stats",
        "weights_hash",
        "work",
    )

    def __init__(
        self, id: str, weights_hash: str, parent: "CommitHeader | None" = None, commit: Signed[Commit] | None = None
    ):
        self.id = id
        self.weights_hash = weights_hash
        self.parent = parent
        self.epoch = commit.body.epoch if commit else 0
        self.round = commit.body.round if commit else 0
        self.stats = RoundStats.of(commit.body) if commit else RoundStats()
        self.work: int = parent.work + self.stats.steps if parent else 0
        """Inner steps contributed since the root."""
        config = config_of(commit.body.contributions) if commit else None
        self.config: ConfigRef | None = parent.config if parent and parent.config == config else config  # one object
        self.scoreboard = Scoreboard(latest_round=self.round - 1)
        if parent and parent.scoring == self.scoring:
            self.scoreboard = parent._scoreboard_after(self.stats.evaluations)
        self._commit = commit
        self._load: Callable[[str], Signed[Commit]] | None = None

    def __repr__(self) -> str:
        return f"<round {self.round}, {self.id[:12]}>"

    @property
    def commit(self) -> Signed[Commit] | None:
        return self._load(self.id) if self._load else self._commit

    @property
    def contributions(self) -> tuple[Signed[Contribution], ...]:
        return commit.body.contributions if (commit := self.commit) else ()

    @property
    def contributors(self) -> tuple[str, ...]:
        return self.stats.contributors

    @property
    def scoring(self) -> int:
        """The `scoring` of its config. A round is scored only under that."""
        return self.config.scoring if self.config else 0

    @property
    def position(self) -> Position:
        return Position(round=self.round, commit=self.id, weights_hash=self.weights_hash)

    @property
    def is_in_memory(self) -> bool:
        return self._commit is not None

    def end_reason(self, manifest: Manifest) -> str | None:
        """Returns why a run under this config is over at this commit, or None."""
        if self.round >= manifest.settings.rounds:
            return "its rounds are done"
        return self.scoreboard.reason_to_stop(manifest.settings.task) if self.scoring == manifest.scoring else None

    def release(self, load: Callable[[str], Signed[Commit]]) -> None:
        """Frees the commit, which takes about 10 kB for each contributor. `load` gets it back by its id."""
        self._commit, self._load = None, load

    def _scoreboard_after(self, evaluations: Sequence[Evaluation]) -> Scoreboard:
        """Returns the scoreboard after these evaluations. Each round of this history counts once, oldest first."""
        board = self.scoreboard
        for evaluation in sorted(evaluations, key=lambda evaluation: evaluation.round):
            header = self
            while header.parent and header.round > evaluation.round > board.latest_round:
                header = header.parent
            if header.round == evaluation.round > board.latest_round and header.id == evaluation.commit:
                board = board.after(evaluation)
        return board
