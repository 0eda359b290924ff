"""Finds each tensor of a checkpoint inside a loaded model.

In memory, transformers may rename tensors or fuse several, as it does with the experts of a mixture, and how it does
so changes between its releases. So its own code for saving is run on meta tensors, to see where each result lies.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.sync.modules import state_of, unwrapped, without_ties
from pulse_swarm.sync.tensors import State, as_integers, contiguous_copy


@dataclass(frozen=True)
class Binding:
    """A checkpoint tensor as a strided window on one tensor of the model."""

    home: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def window(self, like_home: Tensor) -> Tensor:
        """The window on `home`, or on a tensor with the same strides, such as its gradient."""
        return like_home.as_strided(self.shape, self.strides, like_home.storage_offset() + self.offset)


def bind(model: Module, names: Collection[str]) -> dict[str, Binding]:
    """Finds the named tensors of the checkpoint that the model was loaded from. Raises if one is not a window."""
    state = state_of(model)
    conversion = Conversion(model, state)
    found = {name: _whole(home) for name, home in state.items() if name not in conversion.rearranged_names}
    found |= conversion.bindings
    if missing := sorted(set(names) - set(found)):
        raise UserError(
            f"This model cannot be trained here: transformers does not keep {missing[0]!r} as it is stored."
        )
    return {name: found[name] for name in sorted(names)}


class Conversion:
    """How saving turns a model's state into a checkpoint.

    Nearly every saved tensor is a window on the model. The others are rearranged: joined, or permuted for RoPE.
    """

    def __init__(self, model: Module, state: State) -> None:
        self._model = unwrapped(model)
        ignored = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        state = without_ties(self._model, {name: home for name, home in state.items() if name not in ignored})
        self.bindings: dict[str, Binding] = {}
        self.rearranged_names: set[str] = set()
        self._sources: dict[str, Tensor] = {}
        if not _is_pretrained_model(self._model):
            self.bindings = {name: _whole(home) for name, home in state.items()}
            return
        self._metas = {
            name: torch.empty_strided(home.shape, home.stride(), dtype=home.dtype, device="meta")
            for name, home in state.items()
        }
        homes = {meta.untyped_storage(): name for name, meta in self._metas.items()}
        covered: Counter[str] = Counter()
        with _KeepViews():
            saved = self._save({})
        for name, meta in saved.items():
            home = homes.get(meta.untyped_storage())
            if home is not None and meta.dtype == state[home].dtype:
                self.bindings[name] = Binding(state[home], meta.shape, meta.stride(), int(meta.storage_offset()))
                covered[home] += meta.numel()
            else:
                self.rearranged_names.add(name)
        self._sources = {name: home for name, home in state.items() if covered[name] < home.numel()}

    def rearranged(self) -> dict[str, Tensor]:
        """Copies of the saved tensors that are not windows, as the model is now."""
        saved = self._save(self._sources) if self.rearranged_names else {}
        return {name: saved[name] for name in self.rearranged_names}

    def restored(self, rearranged: State) -> list[tuple[Tensor, Tensor]]:
        """Pairs tensors of the model with the values that would make it save these rearranged ones.

        It numbers the elements, lets transformers rearrange the numbers, and reads them off.
        """
        sizes = [home.numel() for home in self._sources.values()]
        starts = dict(zip(self._sources, accumulate(sizes, initial=0), strict=False))
        numbers = self._save(
            {
                source: torch.arange(starts[source], starts[source] + home.numel(), device=home.device).view(home.shape)
                for source, home in self._sources.items()
            }
        )
        values: dict[str, Tensor] = {}
        for name, tensor in rearranged.items():
            origins = numbers[name].long()
            lowest, highest = int(origins.min()), int(origins.max())
            for source, home in self._sources.items():
                start, end = starts[source], starts[source] + home.numel()
                if start <= highest and lowest < end and home.dtype == tensor.dtype:
                    if source not in values:
                        values[source] = contiguous_copy(home)
                    inside = (start <= origins) & (origins < end)
                    as_integers(values[source]).view(-1)[origins[inside] - start] = as_integers(tensor)[inside]
        return [(self._sources[source], value) for source, value in values.items()]

    def _save(self, real: State) -> dict[str, Tensor]:
        """Converts as `save_pretrained` does, with meta tensors for all but `real`."""
        from transformers.core_model_loading import revert_weight_conversion

        model: Any = self._model
        try:
            with torch.no_grad():
                saved: dict[str, Tensor] = revert_weight_conversion(model, {**self._metas, **real})
        except (ValueError, RuntimeError) as error:
            raise PatchError(
                f"transformers cannot convert this {type(model).__name__} for saving ({error!r}): pass its state_dict()"
            ) from error
        return saved


class _KeepViews(TorchFunctionMode):
    """Skips the copies that are made only for the sake of contiguous memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs or {})


def _whole(home: Tensor) -> Binding:
    return Binding(home, home.shape, home.stride())


def _is_pretrained_model(module: Module) -> bool:
    """Asks without importing transformers: if nobody has, this is not one of its models."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)
