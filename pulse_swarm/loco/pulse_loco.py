"""PULSELoCo's outer optimizer: the shared state, a trainer's error feedback, and the shard codec between them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import IO

import numpy as np
import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse
from pulse_kernels.entries import subtract
from pulse_swarm.config.resources import shard_cache_bytes
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.layout import overlaps
from pulse_swarm.loco.local_copies import decode_local_copy, encode_local_copy
from pulse_swarm.loco.outer_optimizer import CompressedShard, Shift
from pulse_swarm.loco.rules import at_rate, gate_rule
from pulse_swarm.loco.shard_cache import ShardCache
from pulse_swarm.loco.shards import blaming, decode_shard, encode_shard
from pulse_swarm.loco.shared_state import Rebase, SharedState, StepPreview
from pulse_swarm.loco.snapshot import read_state, write_state
from pulse_swarm.protocol.messages import Attestation, LinearSketch
from pulse_swarm.store.weights import BaseWeights
from pulse_swarm.sync.spans import LazySpans, Spans, copy_spans, empty_span
from pulse_swarm.verify.sums import check_bound, check_part, check_sketches, sketch_of


class PulseLoco:
    """An `OuterOptimizer`. `device` is where the error buffer and the local momentum are."""

    def __init__(self, base: BaseWeights, settings: Settings, device: torch.device | str = "cpu") -> None:
        self.shared = SharedState(weights := base.checked(), settings)
        self.layout, self.theta = self.shared.layout, self.shared.theta
        self.base_weights = self.layout.flat(weights)
        self.feedback = ErrorFeedback(self.layout, settings, device)
        self.origin: Spans = self.theta
        self._base, self._settings, self._mode = base, settings, settings.swarm.exchange
        self._thetas = [self.theta[shard] for shard in self.layout.shards]
        self._decoded = ShardCache(shard_cache_bytes(self.layout.size))

    @property
    def rounds_kept(self) -> int:
        return self.shared.rounds_kept

    def weights_at(self, rounds_ago: int) -> Spans:
        return self.shared.weights_at(rounds_ago)

    def set_in_flight(self, local_copies: Sequence[bytes], rate: float | None = None) -> None:
        self.origin = self._theta_less(local_copies, rate) if local_copies else self.theta

    def accumulate(self, master: Spans) -> None:
        self.feedback.accumulate(self.origin, master)

    def compress(self, master: Spans, steps: int, rate: float | None = None) -> list[CompressedShard]:
        assert self.origin is self.theta
        compressed = []
        for shard, entries in enumerate(self.feedback.compress(self.theta, master, steps, rate)):
            data, elements = self._encode(shard, entries), len(self._thetas[shard])
            compressed.append(CompressedShard(data, encode_local_copy(entries, data, elements, self._mode)))
        return compressed

    def add_back(self, local_copies: Iterable[bytes], sign: int, rate: float | None = None) -> None:
        self.feedback.add_back(self._own_entries(local_copies), sign, rate)

    def discard_unsent(self) -> None:
        self.feedback.values.zero_()
        self.feedback.momentum.zero_()

    def sketches(self, local_copies: Iterable[bytes], challenge: str) -> tuple[LinearSketch, ...]:
        return tuple(sketch_of(entries, challenge) for entries in self._own_entries(local_copies))

    def reduce(self, shard: int, parts: Iterable[bytes], steps: Sequence[int], rate: float | None = None) -> bytes:
        theta, decoded = self._thetas[shard], list[Sparse]()
        for position, (data, its_steps) in enumerate(zip(parts, steps, strict=True)):
            with blaming(position):
                decoded.append(self._decode(shard, data, keeps=len(steps) == 1))
                check_part(decoded[-1], theta, gate_rule(at_rate(self._settings, rate), its_steps))
        return data if len(steps) == 1 else self._encode(shard, pulse_kernels.sparse_sum(decoded, len(theta)))

    def check_sum(
        self,
        shard: int,
        total: bytes,
        steps: Sequence[int],
        attestations: Sequence[Attestation],
        rate: float | None = None,
    ) -> None:
        entries, rule = self._decode(shard, total), gate_rule(at_rate(self._settings, rate), max(steps))
        if len(steps) == 1:
            check_part(entries, self._thetas[shard], rule)
        else:
            check_bound(entries, self._thetas[shard], rule, len(steps))
        if attestations:
            check_sketches(entries, attestations[0].challenge, [each.sketches[shard] for each in attestations])

    def preview(
        self,
        sums: Iterable[bytes],
        steps: Sequence[int],
        base_hash: str,
        stale_steps: int = 0,
        rate: float | None = None,
    ) -> StepPreview:
        return self.shared.preview(self._entries_of(sums), steps, base_hash, stale_steps, rate)

    def apply(
        self,
        sums: Iterable[bytes],
        steps: Sequence[int],
        shift: Shift | None = None,
        stale_steps: int = 0,
        rate: float | None = None,
    ) -> None:
        origin = self._theta_less(()) if self.origin is self.theta else self.origin
        self.shared.apply(self._entries_of(sums), steps, Rebase(origin, shift) if shift else None, stale_steps, rate)
        self._theta_changed()

    def weights_hash(self) -> str:
        return self.shared.weights_hash()

    def state_hash(self) -> str:
        return self.shared.state_hash()

    def write_snapshot(self, file: IO[bytes]) -> None:
        write_state(self.layout.flat(self._base.checked()), self.theta, self.shared.momentum, file.write)

    def write_weights(self, file: IO[bytes]) -> None:
        self._base.write_patch_to(self.shared.weights(), file)

    def load_snapshot(self, snapshot: bytes | None) -> None:
        self._theta_changed()
        self.shared.go_to(self._base.checked())
        if snapshot is not None:
            read_state(snapshot, self.theta, self.shared.momentum)

    def repair(self) -> list[str]:
        return self.feedback.repair()

    def state_dict(self) -> Mapping[str, Tensor]:
        momentum = self.shared.momentum if len(self.shared.momentum) else self.feedback.momentum
        return {"theta": self.theta, "momentum": momentum, "residual": self.feedback.values}

    def load_state_dict(self, saved: Mapping[str, Spans]) -> None:
        self._theta_changed()
        self.shared.clear_history()
        for name, tensor in self.state_dict().items():
            copy_spans(tensor, saved[name])

    def _theta_changed(self) -> None:
        self.origin = self.theta
        self._decoded.clear()

    def _encode(self, shard: int, entries: Sparse) -> bytes:
        data = encode_shard(entries, self._thetas[shard], self._mode)
        self._decoded.put(shard, data, entries)
        return data

    def _decode(self, shard: int, data: bytes, *, keeps: bool = True) -> Sparse:
        if (entries := self._decoded.get(shard, data)) is None:
            entries = decode_shard(data, self._thetas[shard], self._mode)
            if keeps:
                self._decoded.put(shard, data, entries)
        return entries

    def _entries_of(self, sums: Iterable[bytes]) -> Iterator[Sparse]:
        """Yields one shard's at a time, since all of them decoded can be larger than the model."""
        for shard, data in enumerate(sums):
            with blaming(shard):
                entries = self._decode(shard, data)
            yield entries

    def _own_entries(self, local_copies: Iterable[bytes]) -> Iterator[Sparse]:
        for theta, data in zip(self._thetas, local_copies, strict=True):
            yield decode_local_copy(data, len(theta), self._mode)

    def _theta_less(self, local_copies: Sequence[bytes], rate: float | None = None) -> Spans:
        """Returns `theta` less a contribution, if one is given. Each span that is read is a copy."""
        unit = np.float32(gate_rule(at_rate(self._settings, rate)).quantum or 1)

        @lru_cache(1)
        def sent_in(shard: int) -> Sparse:
            return decode_local_copy(local_copies[shard], len(self._thetas[shard]), self._mode)

        def read(span: slice) -> Tensor:
            values = empty_span(span.stop - span.start).copy_(self.theta[span])
            for shard, in_shard, in_span in overlaps(self.layout.shards, span) if local_copies else ():
                indices, sent = sent_in(shard).within(in_shard)
                subtract(values[in_span].numpy(), in_shard.start, indices.numpy(), sent.numpy(), unit)
            return values

        return LazySpans(self.layout.size, torch.float32, read)
