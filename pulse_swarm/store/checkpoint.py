"""A trainer's full state in one safetensors file. At 20 bytes a parameter, it is written rarely."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pulse_swarm.errors import PeerError, UserError
from pulse_swarm.protocol.ledger import Ledger
from pulse_swarm.protocol.wire import decode, encode
from pulse_swarm.schema import Count, Frozen, Hash
from pulse_swarm.store.atomic import staged_file

FORMAT = "1"
_ADAM = "adam/"


class Tally(Frozen):
    """Inner steps that no contribution has reported yet."""

    steps: Count = 0
    seconds: float = 0.0
    samples: Count = 0
    reward_sum: float = 0.0

    def plus_step(self, seconds: float, rewards: Sequence[float]) -> "Tally":
        return Tally(
            steps=self.steps + 1,
            seconds=self.seconds + seconds,
            samples=self.samples + len(rewards),
            reward_sum=self.reward_sum + sum(rewards),
        )


class Bookmark(Frozen):
    commit: Hash
    ledger: Ledger
    tally: Tally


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
    with staged_file(path) as staged:
        save_file(tensors, staged, {"pulse_checkpoint": FORMAT, "bookmark": encode(checkpoint.bookmark).hex()})


def load_checkpoint(path: Path) -> Checkpoint:
    """The tensors are mapped from the file: copy what is to be kept."""
    try:
        with safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
        if (found := metadata["pulse_checkpoint"]) != FORMAT:
            raise UserError(f"{path} has checkpoint format {found}, and this release reads {FORMAT}. Upgrade.")
        tensors = load_file(path)
        adam = {name.removeprefix(_ADAM): value for name, value in tensors.items() if name.startswith(_ADAM)}
        bookmark = decode(Bookmark, bytes.fromhex(metadata["bookmark"]))
        return Checkpoint(bookmark, tensors["theta"], tensors["momentum"], tensors["residual"], adam)
    except (SafetensorError, KeyError, ValueError, PeerError):
        raise damaged_checkpoint(path) from None


def damaged_checkpoint(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Delete it: the trainer will rebuild the weights from the commits.")
