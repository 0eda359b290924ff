"""A trainer's checkpoint: its full state in one safetensors file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from pulse_kernels.jit import Array
from pulse_swarm.atomic import staged_file, writing_to
from pulse_swarm.errors import DamageError, PeerError, UserError
from pulse_swarm.protocol.messages import Contribution
from pulse_swarm.protocol.reports import Report
from pulse_swarm.protocol.sent_log import SentLog
from pulse_swarm.protocol.wire import decode, encode
from pulse_swarm.schema import Count, Frozen, Hash, stored_as
from pulse_swarm.sync.chunks import ChunkId
from pulse_swarm.sync.hashing import HashTree, digest, hash_chunks
from pulse_swarm.sync.on_disk import OnDisk, header_of
from pulse_swarm.sync.spans import Spans, spans_of, split_span
from pulse_swarm.sync.tensors import CHUNK_BYTES, Spec

FORMAT = "2"
READABLE_FORMATS = "1", FORMAT  # they differ only in their tensors


class PendingSteps(Frozen):
    """Inner steps that no contribution has reported yet."""

    steps: Count = 0
    seconds: float = 0.0
    samples: Count = 0
    reward_sum: float = 0.0
    report: Report = Report()
    meant_for: Count = 0
    """The round that the earliest of them was taken for. Once that is committed, they are late."""
    stale_steps: Count = 0
    """How many of them came before the open round."""

    def pace(self, full_steps: int) -> float:
        return self.seconds / self.steps * full_steps

    def plus_step(self, seconds: float, rewards: Sequence[float], report: Report, meant_for: int) -> "PendingSteps":
        return PendingSteps(
            stale_steps=self.stale_steps,
            meant_for=self.meant_for if self.steps else meant_for,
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

    def carried_over(self, head_round: int) -> "PendingSteps":
        """Returns the same steps as the round after `head_round` opens: stale, and reported as late if they are."""
        late = {"late_samples": self.samples} if self.meant_for <= head_round else {}
        return self.model_copy(update={"report": self.report.model_copy(update=late), "stale_steps": self.steps})


class CheckpointMetadata(Frozen):
    """The commit that a checkpoint's `theta` is at, and the accounting that goes with its error buffer."""

    commit: Hash
    sent_log: Annotated[SentLog, stored_as("ledger")]
    pending: Annotated[PendingSteps, stored_as("tally")]


@dataclass(frozen=True)
class CheckpointFile:
    """Saves and loads a trainer's checkpoint a span at a time, with a checksum over its tensors and metadata."""

    path: Path

    def exists(self) -> bool:
        return self.path.exists()

    def save(self, metadata: CheckpointMetadata, tensors: Mapping[str, Spans]) -> None:
        """Writes the file. The safetensors library would need each tensor whole, in host memory."""
        widest_first = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each aligned
        specs = {name: Spec(tensors[name].dtype, (len(tensors[name]),)) for name in widest_first}
        encoded, leaves = encode(metadata).hex(), dict[ChunkId, bytes]()

        def header(checksum: str) -> bytes:
            return header_of(specs, {"pulse_checkpoint": FORMAT, "bookmark": encoded, "checksum": checksum})

        with staged_file(self.path) as staged, writing_to(self.path), staged.open("wb") as file:
            file.write(header(_checksum("", encoded)))  # as long as the true one
            for name in specs:
                for number, chunk in enumerate(_chunks(tensors[name])):
                    leaves[name, number] = digest(chunk)
                    file.write(chunk.data)
            file.seek(0)
            tree = HashTree(dict(sorted(specs.items())), {name: name for name in specs}, leaves)
            file.write(header(_checksum(tree.root, encoded)))

    def load(self) -> tuple[CheckpointMetadata, dict[str, Spans]]:
        """Returns tensors that are read from the file on demand. Raises `DamageError` if it is not as written."""
        with self._noticing_damage(), safe_open(self.path, "pt") as file:
            header = file.metadata() or {}
            found = header["pulse_checkpoint"]
        if found not in READABLE_FORMATS:
            raise UserError(f"{self.path} has checkpoint format {found}, and this release reads {FORMAT}. Upgrade.")
        with self._noticing_damage():
            if header["checksum"] != _checksum(hash_chunks(stored := OnDisk(self.path)), header["bookmark"]):
                raise ValueError
            metadata = decode(CheckpointMetadata, bytes.fromhex(header["bookmark"]))
        return metadata, {name: spans_of(stored, name) for name in stored.specs}

    @contextmanager
    def _noticing_damage(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, KeyError, ValueError, PeerError, UserError):
            raise DamageError(f"{self.path.name} is damaged") from None


def _chunks(tensor: Spans) -> Iterator[Array]:
    for span in split_span(len(tensor)):  # a span is a whole number of chunks
        yield from (chunk.numpy() for chunk in tensor[span].cpu().view(torch.uint8).split(CHUNK_BYTES))


def _checksum(weights_hash: str, metadata: str) -> str:
    return blake3((weights_hash + metadata).encode()).hexdigest()
