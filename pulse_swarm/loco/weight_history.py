"""The BF16 weights of the last few rounds, which audits need, kept as what each round replaced."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pulse_kernels import Sparse
from pulse_swarm.loco.layout import Layout
from pulse_swarm.sync.tensors import State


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
