"""The state that all trainers hold alike, bit for bit: FP32 weights and outer momentum."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO

import torch
from blake3 import blake3
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse
from pulse_kernels.threads import parallel_map
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.rules import outer_rule
from pulse_swarm.loco.shards import decode_shards
from pulse_swarm.sync.hashing import digest, weights_hash
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import InMemory, State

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

    def __init__(self, base: State, settings: Settings, device: torch.device | str = "cpu") -> None:
        self._settings = settings
        self.layout = Layout(base, settings.swarm.shards)
        self.theta = self.layout.flatten(base).to(device, torch.float32)
        self.momentum = self.theta.new_zeros(0 if settings.swarm.local_momentum else self.layout.size)
        """Empty if each trainer has its own."""
        self.history = WeightHistory(self.layout, self.theta, settings.swarm.max_staleness)

    def set_theta(self, theta: Tensor) -> None:
        self.history.forget()
        self.theta.copy_(theta)
        self.momentum.zero_()

    def weights(self) -> State:
        """Returns `theta` rounded to BF16, which is what rollout nodes hold."""
        return self.layout.views(self.theta.bfloat16())

    def weights_hash(self) -> str:
        return weights_hash(self.weights())

    def state_hash(self) -> str:
        return self._hash_of((self.theta[span], self.momentum[span]) for span in self.layout.shards)

    def preview(self, sums: Iterable[bytes], total_steps: int, base_hash: str) -> StepPreview:
        """Computes the step shard by shard in scratch memory. `base_hash` is the present weights hash."""
        rule = outer_rule(self._settings, total_steps)
        weights = torch.empty_like(self.theta, dtype=torch.bfloat16)
        scratch = self.theta.new_empty(2, max(span.stop - span.start for span in self.layout.shards))

        def stepped_shards() -> Iterator[tuple[Tensor, Tensor]]:
            for span, total in self._decoded(sums):
                theta, momentum = scratch[:, : span.stop - span.start]
                theta.copy_(self.theta[span])
                momentum.copy_(self.momentum[span]) if len(self.momentum) else momentum.zero_()
                pulse_kernels.outer_step(theta, momentum, weights[span], total, rule)
                yield theta, momentum

        state_hash, patch = self._hash_of(stepped_shards()), BytesIO()
        before = self.theta.bfloat16()
        old, new = InMemory(self.layout.views(before)), InMemory(self.layout.views(weights))
        result_hash = write_patch(old, base_hash, new, "compact", patch.write)
        changed = before.view(torch.int16).bitwise_xor_(weights.view(torch.int16)).count_nonzero()
        return StepPreview(result_hash, state_hash, patch.getvalue(), int(changed))

    def apply(self, sums: Iterable[bytes], total_steps: int) -> None:
        rule, replaced = outer_rule(self._settings, total_steps), []
        for span, total in self._decoded(sums):
            before = self.theta[span].bfloat16()
            after = torch.empty_like(before)
            momentum = self.momentum[span] if len(self.momentum) else torch.zeros_like(self.theta[span])
            pulse_kernels.outer_step(self.theta[span], momentum, after, total, rule)
            replaced.append(pulse_kernels.diff(after.view(torch.int16), before.view(torch.int16)))
        self.history.add(replaced)

    def _decoded(self, sums: Iterable[bytes]) -> Iterator[tuple[slice, Sparse]]:
        spans = self.layout.shards
        totals = decode_shards(sums, (self.theta[span] for span in spans), self._settings.swarm.exchange)
        return zip(spans, (total.to(self.theta.device) for total in totals), strict=True)

    def _hash_of(self, shards: Iterable[tuple[Tensor, Tensor]]) -> str:
        root = blake3(derive_key_context=_STATE_CONTEXT)
        for theta, momentum in shards:
            root.update(b"".join(parallel_map(digest, (theta, momentum) if len(self.momentum) else (theta,))))
        return root.hexdigest()


class WeightHistory:
    """Rebuilds earlier rounds' BF16 weights from `theta` and the bits that each round replaced."""

    def __init__(self, layout: Layout, theta: Tensor, rounds: int) -> None:
        self._layout = layout
        self._theta = theta
        self._replaced: deque[Sparse] = deque(maxlen=rounds)  # the newest first

    @property
    def rounds_kept(self) -> int:
        return len(self._replaced)

    def add(self, shards: Sequence[Sparse]) -> None:
        """Records the bits that a round has replaced in each shard."""
        indices = [shard.indices + span.start for shard, span in zip(shards, self._layout.shards, strict=True)]
        self._replaced.appendleft(Sparse(torch.cat(indices), torch.cat([shard.values for shard in shards])))

    def forget(self) -> None:
        self._replaced.clear()

    def weights(self, rounds_ago: int) -> State:
        """Returns the weights of so many rounds ago. They are valid until `theta` changes."""
        return _Weights(self._layout, self._theta, [self._replaced[ago] for ago in range(rounds_ago)])


class _Weights(Mapping[str, Tensor]):
    """Builds each tensor when it is read. Allocating all at once would take as long as the audit itself."""

    def __init__(self, layout: Layout, theta: Tensor, replaced: Sequence[Sparse]) -> None:
        self._layout, self._theta, self._replaced = layout, theta, replaced

    def __len__(self) -> int:
        return len(self._layout.spans)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.spans)

    def __getitem__(self, name: str) -> Tensor:
        span = self._layout.spans[name]
        rounded = self._theta[span].bfloat16()
        for indices, bits in self._replaced:
            within = slice(*torch.searchsorted(indices, indices.new_tensor([span.start, span.stop])).tolist())
            rounded.view(torch.int16)[indices[within] - span.start] = bits[within]
        return rounded.view(self._layout.shapes[name])
