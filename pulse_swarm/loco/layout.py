"""How a checkpoint's tensors lie end to end in one flat vector, and how that is cut into shards."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from pulse_swarm.sync.tensors import State


class Layout:
    """The span of each tensor, sorted by name, and of each shard in the flat vector."""

    def __init__(self, state: State, shards: int) -> None:
        self.shapes = {name: state[name].shape for name in sorted(state)}
        edges = [0, *accumulate(shape.numel() for shape in self.shapes.values())]
        self.spans = {name: slice(*span) for name, span in zip(self.shapes, pairwise(edges), strict=True)}
        self.size = edges[-1]
        self.shards = shard_spans(self.size, shards)

    def flatten(self, state: State) -> Tensor:
        return torch.cat([state[name].reshape(-1) for name in self.shapes])

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: flat[span].view(self.shapes[name]) for name, span in self.spans.items()}


def shard_spans(size: int, shards: int) -> list[slice]:
    return [slice(size * shard // shards, size * (shard + 1) // shards) for shard in range(shards)]
