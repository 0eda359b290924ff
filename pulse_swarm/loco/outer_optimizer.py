"""The interface of the outer optimizer, and PULSELoCo's."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import IO, Protocol

import torch
from torch import Tensor

from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.error_feedback import CompressedShard, ErrorFeedback
from pulse_swarm.loco.rules import gate_rule
from pulse_swarm.loco.shards import decode_shard, sum_shards
from pulse_swarm.loco.shared_state import SharedState, StepPreview
from pulse_swarm.loco.snapshot import read_state, write_state
from pulse_swarm.protocol.messages import Attestation, LinearSketch
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.sync.spans import Spans, copy_spans
from pulse_swarm.verify.sums import check_bound, check_part, check_sketches, sketch_of


class OuterOptimizer(Protocol):
    """Holds `theta`, the error buffer and momentum, and compresses, reduces and applies pseudo-gradients by shards.

    It knows nothing of models. A pseudo-gradient is `theta` less the master weights.
    """

    theta: Tensor

    @property
    def rounds_kept(self) -> int:
        """For how many rounds back `weights_at` works."""

    def weights_at(self, rounds_ago: int) -> Spans:
        """Returns a recent round's BF16 weights, flat. They are valid until `theta` changes."""

    def accumulate(self, master: Spans) -> None:
        """Adds the pseudo-gradient to the error buffer."""

    def compress(self, master: Spans) -> list[CompressedShard]:
        """Adds the pseudo-gradient to the error buffer, and takes out the entries that are visible in BF16."""

    def add_back(self, local_copies: Iterable[bytes], sign: int) -> None:
        """Adds a contribution that no commit included back to the error buffer (+1), or takes it out again (-1)."""

    def discard_unsent(self) -> None:
        """Zeroes the error buffer and the local momentum."""

    def sketches(self, local_copies: Iterable[bytes], challenge: str) -> tuple[LinearSketch, ...]:
        """Returns the linear sketch of each shard of a contribution, on any thread."""

    def reduce(self, shard: int, parts: Iterable[bytes]) -> bytes:
        """Sums the trainers' parts of a shard. Raises `BadShardError` for one that no honest trainer could send."""

    def check_sum(self, shard: int, total: bytes, contributors: int, attestations: Sequence[Attestation]) -> None:
        """Raises `PeerError` if a sum is beyond what so many can send, or differs from what they attest."""

    def preview(self, sums: Iterable[bytes], total_steps: int, base_hash: str) -> StepPreview:
        """Returns where the outer step would lead, and changes nothing. `base_hash` is the present weights hash."""

    def apply(self, sums: Iterable[bytes], total_steps: int) -> None:
        """Takes the outer step."""

    def weights_hash(self) -> str:
        """Hashes `theta` rounded to BF16."""

    def state_hash(self) -> str:
        """Hashes all that trainers hold alike: `theta` and the shared momentum."""

    def write_snapshot(self, file: IO[bytes]) -> None:
        """Writes all that trainers hold alike."""

    def write_weights(self, file: IO[bytes]) -> None:
        """Writes the patch from the base model to the BF16 weights."""

    def load_snapshot(self, snapshot: bytes | None) -> None:
        """Goes to a snapshot, or else to the base model. The error buffer stays."""

    def repair(self) -> list[str]:
        """Zeroes corrupt entries of the error buffer and the local momentum, and returns where there were any."""

    def state_dict(self) -> Mapping[str, Spans]:
        """Returns its tensors, for a checkpoint."""

    def load_state_dict(self, saved: Mapping[str, Spans]) -> None:
        """Takes its own entries from a checkpoint."""


class PulseLoco(SharedState):
    """An `OuterOptimizer`: the state that all trainers share, with this trainer's error feedback."""

    def __init__(self, base: BaseWeights, settings: Settings, device: torch.device | str = "cpu") -> None:
        super().__init__(base.checked(), settings, device)
        self.feedback = ErrorFeedback(self.layout, settings, device)
        self._base = base
        self._mode, self._gate = settings.swarm.exchange, gate_rule(settings)

    def accumulate(self, master: Spans) -> None:
        self.feedback.accumulate(self.theta, master)

    def compress(self, master: Spans) -> list[CompressedShard]:
        return list(self.feedback.compress(self.theta, master))

    def add_back(self, local_copies: Iterable[bytes], sign: int) -> None:
        self.feedback.add_back(local_copies, sign)

    def discard_unsent(self) -> None:
        self.feedback.values.zero_()
        self.feedback.momentum.zero_()

    def sketches(self, local_copies: Iterable[bytes], challenge: str) -> tuple[LinearSketch, ...]:
        return tuple(sketch_of(entries, challenge) for entries in self.feedback.decode(local_copies))

    def reduce(self, shard: int, parts: Iterable[bytes]) -> bytes:
        return sum_shards(parts, self._theta_of(shard), self._mode, partial(check_part, rule=self._gate))

    def check_sum(self, shard: int, total: bytes, contributors: int, attestations: Sequence[Attestation]) -> None:
        theta = self._theta_of(shard)
        entries = decode_shard(total, theta, self._mode)
        if contributors == 1:
            check_part(entries, theta, self._gate)
        else:
            check_bound(entries, theta, self._gate, contributors)
        if attestations:
            check_sketches(entries, attestations[0].challenge, [each.sketches[shard] for each in attestations])

    def write_snapshot(self, file: IO[bytes]) -> None:
        write_state(self.layout.flat(self._base.checked()), self.theta, self.momentum, file.write)

    def write_weights(self, file: IO[bytes]) -> None:
        self._base.write_patch_to(self.weights(), file)

    def load_snapshot(self, snapshot: bytes | None) -> None:
        self.go_to(self._base.checked())
        if snapshot is not None:
            read_state(snapshot, self.theta, self.momentum)

    def repair(self) -> list[str]:
        return self.feedback.repair()

    def state_dict(self) -> Mapping[str, Tensor]:
        momentum = self.momentum if len(self.momentum) else self.feedback.momentum
        return {"theta": self.theta, "momentum": momentum, "residual": self.feedback.values}

    def load_state_dict(self, saved: Mapping[str, Spans]) -> None:
        self._history.clear()
        for name, tensor in self.state_dict().items():
            copy_spans(tensor, saved[name])

    def _theta_of(self, shard: int) -> Tensor:
        return self.theta[self.layout.shards[shard]].cpu()
