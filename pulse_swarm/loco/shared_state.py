"""The state that all trainers hold alike, bit for bit: FP32 weights and outer momentum."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO

import torch
from blake3 import blake3
from torch import Tensor

import pulse_kernels
from pulse_kernels import Nesterov, Sparse
from pulse_kernels.threads import parallel_map
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.changes import Changes, rounded
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.rules import outer_rule
from pulse_swarm.loco.shards import decode_shards
from pulse_swarm.sync.hashing import digest, hash_chunks
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.spans import Spans, copy_spans, split_span
from pulse_swarm.sync.tensors import Weights

_STATE_CONTEXT = "pulse-swarm state hash v1"


@dataclass(frozen=True)
class StepPreview:
    """Where an outer step would lead."""

    weights_hash: str
    state_hash: str
    patch: bytes
    changed: int
    """How many BF16 weights change."""


class SharedState:
    """`theta`, the shared momentum and the outer step. A step is previewed first, so a wrong commit changes nothing."""

    def __init__(self, base: Weights, settings: Settings, device: torch.device | str = "cpu") -> None:
        self._settings = settings
        self.layout = Layout(base.specs, settings.swarm.shards)
        self.theta = torch.empty(self.layout.size, device=device)
        self.momentum = self.theta.new_zeros(0 if settings.swarm.local_momentum else self.layout.size)
        """Empty if each trainer has its own."""
        self._spans = [span for shard in self.layout.shards for span in split_span(shard)]
        self._history: deque[list[Changes]] = deque(maxlen=settings.swarm.max_staleness)  # undoes rounds, newest first
        self.go_to(base)

    def go_to(self, base: Weights) -> None:
        """Sets `theta` to these weights, without momentum or history."""
        self._history.clear()
        copy_spans(self.theta, self.layout.flat(base))
        self.momentum.zero_()

    @property
    def rounds_kept(self) -> int:
        return len(self._history)

    def weights_at(self, rounds_ago: int) -> Spans:
        return rounded(self.theta, self._spans, [self._history[ago] for ago in range(rounds_ago)])

    def weights(self) -> Weights:
        """Returns `theta` rounded to BF16, which is what rollout nodes hold."""
        return self.layout.named(rounded(self.theta))

    def weights_hash(self) -> str:
        return hash_chunks(self.weights())

    def state_hash(self) -> str:
        return _state_hash(parallel_map(digest, [t[shard] for shard in self.layout.shards for t in self._hashed]))

    def preview(self, sums: Iterable[bytes], total_steps: int, base_hash: str) -> StepPreview:
        """Computes the step span by span, on copies. `base_hash` is the present weights hash."""
        rule, changes, digests = outer_rule(self._settings, total_steps), [], list[bytes]()
        for pieces in self._decoded(sums):
            hashes = [blake3() for _ in self._hashed]
            for span, total in pieces:
                theta, momentum = self.theta[span].clone(), self.momentum[span].clone()
                changes.append(Changes.between(*_step(theta, momentum, total, rule), theta.device))
                for hashed, tensor in zip(hashes, (theta, momentum), strict=False):
                    hashed.update(tensor.cpu().numpy().data.cast("B"))
            digests += (hashed.digest() for hashed in hashes)
        new, patch = self.layout.named(rounded(self.theta, self._spans, [changes])), BytesIO()
        result_hash = write_patch(self.weights(), base_hash, new, "compact", patch.write)
        return StepPreview(result_hash, _state_hash(digests), patch.getvalue(), sum(each.changed for each in changes))

    def apply(self, sums: Iterable[bytes], total_steps: int) -> None:
        rule, undo = outer_rule(self._settings, total_steps), []
        for pieces in self._decoded(sums):
            for span, total in pieces:
                before, after = _step(self.theta[span], self.momentum[span], total, rule)
                undo.append(Changes.between(after, before, self.theta.device))
        self._history.appendleft(undo)

    @property
    def _hashed(self) -> tuple[Tensor, ...]:
        return (self.theta, self.momentum) if len(self.momentum) else (self.theta,)

    def _decoded(self, sums: Iterable[bytes]) -> Iterator[Iterator[tuple[slice, Sparse]]]:
        """Yields, for each shard, its spans with their entries of its sum."""
        shards = self.layout.shards
        totals = decode_shards(sums, (self.theta[shard] for shard in shards), self._settings.swarm.exchange)
        return (self._by_span(shard, total) for shard, total in zip(shards, totals, strict=True))

    def _by_span(self, shard: slice, total: Sparse) -> Iterator[tuple[slice, Sparse]]:
        for span in split_span(shard):
            edges = torch.tensor([span.start, span.stop]) - shard.start
            within = slice(*torch.searchsorted(total.indices, edges).tolist())
            yield span, Sparse(total.indices[within] - edges[0], total.values[within]).to(self.theta.device)


def _step(theta: Tensor, momentum: Tensor, total: Sparse, rule: Nesterov) -> tuple[Tensor, Tensor]:
    """Takes the outer step on one span, and returns its BF16 weights before and after."""
    before = theta.bfloat16()
    after = torch.empty_like(before)
    pulse_kernels.outer_step(theta, momentum if len(momentum) else torch.zeros_like(theta), after, total, rule)
    return before, after


def _state_hash(digests: Iterable[bytes]) -> str:
    return blake3(b"".join(digests), derive_key_context=_STATE_CONTEXT).hexdigest()
