"""The held-out scores of one history, and whether they end the run."""

from dataclasses import dataclass

from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.settings import TaskSettings


@dataclass(frozen=True, slots=True)
class Scoreboard:
    """Made from commits alone, so every node stops at the same round."""

    best: Evaluation | None = None
    latest_round: int = -1
    since_best: int = 0

    def after(self, evaluation: Evaluation) -> "Scoreboard":
        """Of a round after `latest_round`."""
        if self.best is None or evaluation.score > self.best.score:
            return Scoreboard(evaluation, evaluation.round)
        return Scoreboard(self.best, evaluation.round, self.since_best + 1)

    def reason_to_stop(self, task: TaskSettings) -> str | None:
        if self.best and task.target_score is not None and self.best.score >= task.target_score:
            return f"round {self.best.round} reached the target score of {task.target_score:g}"
        if self.best and task.early_stopping_patience and self.since_best >= task.early_stopping_patience:
            return f"the held-out score has not improved since round {self.best.round}"
        return None
