"""The interface of the outer optimizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, NamedTuple, Protocol

from pulse_swarm.loco.shared_state import StepPreview
from pulse_swarm.protocol.messages import Attestation, LinearSketch
from pulse_swarm.sync.spans import Spans

Shift = Callable[[int, int, Spans], None]
"""Adds distances to the master weights from a start to a stop."""


class CompressedShard(NamedTuple):
    """One shard of a trainer's sparse pseudo-gradient."""

    shard: bytes
    local_copy: bytes
    """The same entries for the sender to keep, readable when `theta` has moved on."""


class OuterOptimizer(Protocol):
    """Holds `theta`, the error buffer and momentum, and compresses, reduces and applies pseudo-gradients by shards.

    It knows nothing of models. A pseudo-gradient is `origin` less the master weights. Where a method takes `steps`,
    those are the inner steps of each contribution, and `stale_steps` counts those of all that came before the last
    commit. `rate` is the learning rate of the config that the shards are under, by default the optimizer's own.
    What only reads `theta` may run beside anything else that does.
    """

    @property
    def origin(self) -> Spans:
        """Where the master weights start from: `theta`, less the contribution in flight if there is one."""

    @property
    def base_weights(self) -> Spans:
        """The base model's weights, which are read from its file."""

    @property
    def rounds_kept(self) -> int:
        """For how many rounds back `weights_at` works."""

    def weights_at(self, rounds_ago: int) -> Spans:
        """Returns a recent round's BF16 weights, flat. They are valid until `theta` changes."""

    def set_in_flight(self, local_copies: Sequence[bytes], rate: float | None = None) -> None:
        """Moves `origin` to where this contribution alone leads, or back to `theta`. A change to `theta` ends that."""

    def accumulate(self, master: Spans) -> None:
        """Adds the pseudo-gradient to the error buffer."""

    def compress(self, master: Spans, steps: int, rate: float | None = None) -> list[CompressedShard]:
        """Adds the pseudo-gradient to the error buffer, and takes out the entries that are visible in BF16.

        No contribution may be in flight.
        """

    def add_back(self, local_copies: Iterable[bytes], sign: int, rate: float | None = None) -> None:
        """Adds a contribution that no commit included back to the error buffer (+1), or takes it out again (-1)."""

    def discard_unsent(self) -> None:
        """Zeroes the error buffer and the local momentum."""

    def sketches(self, local_copies: Iterable[bytes], challenge: str) -> tuple[LinearSketch, ...]:
        """Returns the linear sketch of each shard of a contribution. It touches no state."""

    def reduce(self, shard: int, parts: Iterable[bytes], steps: Sequence[int], rate: float | None = None) -> bytes:
        """Sums the trainers' parts of a shard. Raises `BadShardError` for one that no honest trainer could send."""

    def check_sum(
        self,
        shard: int,
        total: bytes,
        steps: Sequence[int],
        attestations: Sequence[Attestation],
        rate: float | None = None,
    ) -> None:
        """Raises `PeerError` if a sum is beyond what its contributors can send, or differs from what they attest."""

    def preview(
        self,
        sums: Iterable[bytes],
        steps: Sequence[int],
        base_hash: str,
        stale_steps: int = 0,
        rate: float | None = None,
    ) -> StepPreview:
        """Returns where the outer step would lead, and changes nothing. `base_hash` is the present weights hash."""

    def apply(
        self,
        sums: Iterable[bytes],
        steps: Sequence[int],
        shift: Shift | None = None,
        stale_steps: int = 0,
        rate: float | None = None,
    ) -> None:
        """Takes the outer step. With `shift`, it rebases the master weights: they move as far as `origin` does."""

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
