"""The state that all trainers hold alike, bit for bit: FP32 weights and any shared momentum."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

import pulse_kernels
from pulse_kernels import Nesterov, Sparse, entries
from pulse_kernels.threads import parallel_map, parallel_stream
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.changes import Changes, rounded
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.rules import at_rate, outer_rule
from pulse_swarm.sync.hashing import digest, hash_chunks
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.spans import Spans, copy_spans, split_span
from pulse_swarm.sync.tensors import Weights

BLOCK_ELEMENTS = 1 << 18  # a stepped copy of so many is still in the CPU's cache when it is hashed
_STATE_CONTEXT = "pulse-swarm state hash v1"


@dataclass(frozen=True)
class StepPreview:
    """Where an outer step would lead."""

    weights_hash: str
    state_hash: str
    patch: bytes
    changed: int
    """How many BF16 weights change."""


class Rebase(NamedTuple):
    """What moves master weights along with an outer step, so that they keep their progress since `origin`."""

    origin: Spans
    """It must return copies."""
    shift: Callable[[int, int, Spans], None]


class SharedState:
    """`theta`, the shared momentum and the outer step. A step is previewed first, so a wrong commit changes nothing.

    It is on the host, where it is hashed and where shards and patches are coded against it.
    """

    def __init__(self, base: Weights, settings: Settings) -> None:
        self._settings = settings
        self.layout = Layout(base.specs, settings.swarm.shards)
        self.theta = torch.empty(self.layout.size)
        self.momentum = torch.zeros(self.layout.size * settings.swarm.has_shared_momentum)
        """Empty but under the paper's rule."""
        self._blocks = [block for shard in self.layout.shards for block in split_span(shard, BLOCK_ELEMENTS)]
        self._history: deque[list[Changes]] = deque(maxlen=settings.swarm.max_staleness)  # undoes rounds, newest first
        self.go_to(base)

    def go_to(self, base: Weights) -> None:
        """Sets `theta` to these weights, without momentum or history."""
        self.clear_history()
        copy_spans(self.theta, self.layout.flat(base))
        self.momentum.zero_()

    def clear_history(self) -> None:
        self._history.clear()

    @property
    def rounds_kept(self) -> int:
        return len(self._history)

    def weights_at(self, rounds_ago: int) -> Spans:
        return rounded(self.theta, self._blocks, [self._history[ago] for ago in range(rounds_ago)])

    def weights(self) -> Weights:
        """Returns `theta` rounded to BF16, which is what rollout nodes hold."""
        return self.layout.named(rounded(self.theta))

    def weights_hash(self) -> str:
        return hash_chunks(self.weights())

    def state_hash(self) -> str:
        return _state_hash(parallel_map(digest, [t[shard] for shard in self.layout.shards for t in self._hashed]))

    def preview(
        self,
        sums: Iterable[Sparse],
        steps: Sequence[int],
        base_hash: str,
        stale_steps: int = 0,
        rate: float | None = None,
    ) -> StepPreview:
        """Computes the step block by block, on copies. `base_hash` is the present weights hash."""
        rule = outer_rule(at_rate(self._settings, rate), steps, stale_steps)
        changes, digests = list[Changes](), list[bytes]()
        for shard, total in zip(self.layout.shards, sums, strict=True):
            hashes = [blake3() for _ in self._hashed]

            def take(stepped: tuple[list[Tensor], Changes], hashes: list[blake3] = hashes) -> None:
                changes.append(stepped[1])
                for hashed, tensor in zip(hashes, stepped[0], strict=True):
                    hashed.update(tensor.numpy().data.cast("B"))

            parallel_stream(partial(self._step_copy, shard, total, rule), split_span(shard, BLOCK_ELEMENTS), take)
            digests += (hashed.digest() for hashed in hashes)
        new, patch = self.layout.named(rounded(self.theta, self._blocks, [changes])), BytesIO()
        result_hash = write_patch(self.weights(), base_hash, new, "compact", patch.write)
        return StepPreview(result_hash, _state_hash(digests), patch.getvalue(), sum(each.changed for each in changes))

    def apply(
        self,
        sums: Iterable[Sparse],
        steps: Sequence[int],
        rebase: Rebase | None = None,
        stale_steps: int = 0,
        rate: float | None = None,
    ) -> None:
        """Takes the outer step. With `rebase`, it reports how far each span of `theta` has moved from `origin`."""
        rule, undo = outer_rule(at_rate(self._settings, rate), steps, stale_steps), list[Changes]()

        def step(shard: slice, total: Sparse, block: slice) -> Changes:
            return _step([tensor[block] for tensor in self._hashed], block.start - shard.start, total, rule)[0]

        for shard, total in zip(self.layout.shards, sums, strict=True):
            for span in split_span(shard):
                before = rebase.origin[span] if rebase else None
                undo += parallel_map(partial(step, shard, total), split_span(span, BLOCK_ELEMENTS))
                if rebase and before is not None:
                    rebase.shift(span.start, span.stop, torch.sub(self.theta[span], before, out=before))
        self._history.appendleft(undo)

    @property
    def _hashed(self) -> tuple[Tensor, ...]:
        return (self.theta, self.momentum) if len(self.momentum) else (self.theta,)

    def _step_copy(self, shard: slice, total: Sparse, rule: Nesterov, block: slice) -> tuple[list[Tensor], Changes]:
        state = [torch.from_numpy(tensor[block].numpy().copy()) for tensor in self._hashed]
        return state, _step(state, block.start - shard.start, total, rule)[1]


def _step(state: Sequence[Tensor], origin: int, total: Sparse, rule: Nesterov) -> tuple[Changes, Changes]:
    """Steps a block that begins at `origin` of its shard. Returns the changes that undo that in BF16, and that do it.

    Without shared momentum it touches only the sum's entries.
    """
    theta = state[0]
    indices, values = total.within(slice(origin, origin + len(theta)))
    if len(state) == 1:
        found = entries.subtract(theta.numpy(), origin, indices.numpy(), values.numpy(), np.float32(rule.scale))
        places, old, new = map(torch.from_numpy, found)
        return Changes(places, old, len(places)), Changes(places, new, len(places))
    before, after = theta.bfloat16(), torch.empty_like(theta, dtype=torch.bfloat16)
    pulse_kernels.outer_step(theta, state[1], after, Sparse(indices - origin, values), rule)
    return Changes.between(after, before), Changes.between(before, after)


def _state_hash(digests: Iterable[bytes]) -> str:
    return blake3(b"".join(digests), derive_key_context=_STATE_CONTEXT).hexdigest()
