"""A trainer's full state in one safetensors file. At 20 bytes a parameter, it is written rarely."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from blake3 import blake3
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pulse_swarm.atomic import staged_file, writing_to
from pulse_swarm.errors import DamageError, PeerError, UserError
from pulse_swarm.protocol.ledger import Ledger
from pulse_swarm.protocol.messages import Contribution
from pulse_swarm.protocol.reports import Report
from pulse_swarm.protocol.wire import decode, encode
from pulse_swarm.schema import Count, Frozen, Hash, stored_as
from pulse_swarm.sync.hashing import weights_hash

FORMAT = "1"
BYTES_PER_PARAMETER = 20
_ADAM = "adam/"


class Tally(Frozen):
    """Inner steps that no contribution has reported yet."""

    steps: Count = 0
    seconds: float = 0.0
    samples: Count = 0
    reward_sum: float = 0.0
    report: Report = Report()

    def pace(self, full_steps: int) -> float:
        return self.seconds / self.steps * full_steps

    def plus_step(self, seconds: float, rewards: Sequence[float], report: Report) -> "Tally":
        return Tally(
            steps=self.steps + 1,
            seconds=self.seconds + seconds,
            samples=self.samples + len(rewards),
            reward_sum=self.reward_sum + sum(rewards),
            report=self.report.plus(report, self.samples, len(rewards)),
        )

    def plus_returned(self, left_out: Contribution, full_steps: int) -> "Tally":
        return Tally(
            steps=self.steps + left_out.steps,
            seconds=self.seconds + left_out.pace_seconds * left_out.steps / full_steps,
            samples=self.samples + left_out.samples,
            reward_sum=self.reward_sum + left_out.mean_reward * left_out.samples,
            report=self.report.plus(left_out.report, self.samples, left_out.samples),
        )

    def carried_over(self) -> "Tally":
        """Into a round that has just opened."""
        return self.model_copy(update={"report": self.report.model_copy(update={"late_samples": self.samples})})


class Bookmark(Frozen):
    commit: Hash
    ledger: Annotated[Ledger, stored_as("ledger")]
    tally: Annotated[Tally, stored_as("tally")]


@dataclass(frozen=True)
class Checkpoint:
    bookmark: Bookmark
    theta: Tensor
    momentum: Tensor
    residual: Tensor
    adam: dict[str, Tensor]


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {"theta": checkpoint.theta, "momentum": checkpoint.momentum, "residual": checkpoint.residual}
    tensors |= {_ADAM + name: value for name, value in checkpoint.adam.items()}
    bookmark = encode(checkpoint.bookmark).hex()
    metadata = {"pulse_checkpoint": FORMAT, "bookmark": bookmark, "checksum": _checksum(tensors, bookmark)}
    with staged_file(path) as staged, writing_to(path):
        save_file(tensors, staged, metadata)


def load_checkpoint(path: Path) -> Checkpoint:
    """The tensors are mapped from the file: copy what is to be kept."""
    try:
        with safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
        if (found := metadata["pulse_checkpoint"]) != FORMAT:
            raise UserError(f"{path} has checkpoint format {found}, and this release reads {FORMAT}. Upgrade.")
        tensors = load_file(path)
        if metadata["checksum"] != _checksum(tensors, metadata["bookmark"]):
            raise ValueError
        adam = {name.removeprefix(_ADAM): value for name, value in tensors.items() if name.startswith(_ADAM)}
        bookmark = decode(Bookmark, bytes.fromhex(metadata["bookmark"]))
        return Checkpoint(bookmark, tensors["theta"], tensors["momentum"], tensors["residual"], adam)
    except (SafetensorError, KeyError, ValueError, PeerError):
        raise DamageError(f"{path.name} is damaged") from None


def _checksum(tensors: dict[str, Tensor], bookmark: str) -> str:
    return blake3((weights_hash(tensors) + bookmark).encode()).hexdigest()
