"""Finds each tensor of a checkpoint inside a loaded model.

The swarm agrees on tensors as the checkpoint names them. In memory, transformers may rename them or fuse several,
as it does with the experts of a mixture, and how it does so changes between its releases.
"""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from pulse_swarm.errors import UserError


@dataclass(frozen=True)
class Binding:
    """A checkpoint tensor as a strided window on one contiguous tensor of the model."""

    home: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def window(self, like_home: Tensor) -> Tensor:
        return like_home.as_strided(self.shape, self.strides, like_home.storage_offset() + self.offset)


def bind(model: PreTrainedModel, names: Collection[str]) -> dict[str, Binding]:
    tensors = model.state_dict(keep_vars=True)
    for tensor in tensors.values():
        tensor.data = tensor.data.contiguous()
    found = {name: Binding(home, home.shape, home.stride()) for name, home in tensors.items() if name in names}
    if len(found) < len(names):
        found |= _trace(model, {name: home for name, home in tensors.items() if name not in names})
    if missing := sorted(set(names) - set(found)):
        raise UserError(
            f"This model cannot be trained here: transformers does not keep {missing[0]!r} as it is stored."
        )
    return {name: found[name] for name in sorted(names)}


def _trace(model: PreTrainedModel, moved: dict[str, Tensor]) -> dict[str, Binding]:
    """Numbers the elements, lets transformers rearrange the numbers as it would for saving, and reads them off."""
    homes = list(moved.values())
    starts = [0, *accumulate(home.numel() for home in homes)]
    numbers = [
        torch.arange(start, start + home.numel()).view(home.shape) for start, home in zip(starts, homes, strict=False)
    ]
    found = {}
    for name, stored in revert_weight_conversion(model, dict(zip(moved, numbers, strict=True))).items():
        first = int(stored.flatten()[0])
        place = bisect_right(starts, first) - 1
        strides = tuple(
            int(stored.select(axis, 1).flatten()[0]) - first if length > 1 else 0
            for axis, length in enumerate(stored.shape)
        )
        binding = Binding(homes[place], stored.shape, strides, first - starts[place])
        fits = min(strides, default=0) >= 0 and int(stored.max()) < starts[place + 1]
        if fits and torch.equal(binding.window(numbers[place]), stored):
            found[name] = binding
    return found
