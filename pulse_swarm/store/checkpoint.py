"""A trainer's checkpoint: its full state in one safetensors file. At 20 bytes a parameter, it is written rarely."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from blake3 import blake3
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from pulse_swarm.atomic import staged_file, writing_to
from pulse_swarm.errors import DamageError, PeerError, UserError
from pulse_swarm.protocol.messages import Contribution
from pulse_swarm.protocol.reports import Report
from pulse_swarm.protocol.sent_log import SentLog
from pulse_swarm.protocol.wire import decode, encode
from pulse_swarm.schema import Count, Frozen, Hash, stored_as
from pulse_swarm.sync.hashing import weights_hash
from pulse_swarm.sync.tensors import State

FORMAT = "1"
BYTES_PER_PARAMETER = 20


class PendingSteps(Frozen):
    """Inner steps that no contribution has reported yet."""

    steps: Count = 0
    seconds: float = 0.0
    samples: Count = 0
    reward_sum: float = 0.0
    report: Report = Report()

    def pace(self, full_steps: int) -> float:
        return self.seconds / self.steps * full_steps

    def plus_step(self, seconds: float, rewards: Sequence[float], report: Report) -> "PendingSteps":
        return PendingSteps(
            steps=self.steps + 1,
            seconds=self.seconds + seconds,
            samples=self.samples + len(rewards),
            reward_sum=self.reward_sum + sum(rewards),
            report=self.report.plus(report, self.samples, len(rewards)),
        )

    def plus_returned(self, left_out: Contribution, full_steps: int) -> "PendingSteps":
        return PendingSteps(
            steps=self.steps + left_out.steps,
            seconds=self.seconds + left_out.pace_seconds * left_out.steps / full_steps,
            samples=self.samples + left_out.samples,
            reward_sum=self.reward_sum + left_out.mean_reward * left_out.samples,
            report=self.report.plus(left_out.report, self.samples, left_out.samples),
        )

    def carried_over(self) -> "PendingSteps":
        """Returns the same steps, marked as late for a round that has just opened."""
        return self.model_copy(update={"report": self.report.model_copy(update={"late_samples": self.samples})})


class CheckpointMetadata(Frozen):
    """The commit that a checkpoint's `theta` is at, and the accounting that goes with its error buffer."""

    commit: Hash
    sent_log: Annotated[SentLog, stored_as("ledger")]
    pending: Annotated[PendingSteps, stored_as("tally")]


@dataclass(frozen=True)
class CheckpointFile:
    """Saves and loads a trainer's checkpoint, with a checksum over its tensors and metadata."""

    path: Path

    def exists(self) -> bool:
        return self.path.exists()

    def save(self, metadata: CheckpointMetadata, tensors: State) -> None:
        encoded = encode(metadata).hex()
        header = {"pulse_checkpoint": FORMAT, "bookmark": encoded, "checksum": _checksum(tensors, encoded)}
        with staged_file(self.path) as staged, writing_to(self.path):
            save_file(dict(tensors), staged, header)

    def load(self) -> tuple[CheckpointMetadata, State]:
        """Maps the tensors from the file. Raises `DamageError` if it is not as it was written."""
        try:
            with safe_open(self.path, "pt") as stored:
                header = stored.metadata() or {}
            if (found := header["pulse_checkpoint"]) != FORMAT:
                raise UserError(f"{self.path} has checkpoint format {found}, and this release reads {FORMAT}. Upgrade.")
            tensors = load_file(self.path)
            if header["checksum"] != _checksum(tensors, header["bookmark"]):
                raise ValueError
            return decode(CheckpointMetadata, bytes.fromhex(header["bookmark"])), tensors
        except (SafetensorError, KeyError, ValueError, PeerError):
            raise DamageError(f"{self.path.name} is damaged") from None


def _checksum(tensors: State, metadata: str) -> str:
    return blake3((weights_hash(tensors) + metadata).encode()).hexdigest()
