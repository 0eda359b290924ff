"""Maps between the tensors of a loaded model and those of its checkpoint, whose names hashes and patches use.

In memory, transformers may rename tensors or fuse several, as it does with the experts of a mixture, and how it does
so changes between its releases. So its own code for saving is run on meta tensors, to see where each result lies.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Set
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.sync.modules import Ties, state_of, unwrapped, without_ties
from pulse_swarm.sync.tensors import State, as_integers, contiguous_copy, first_names, same_bits, validated

TIES_HINT = "If it is a copy of a tied weight, tie it again, as tie_weights() does"


@dataclass(frozen=True)
class Binding:
    """A checkpoint tensor as a strided view of `base`, one tensor of the model."""

    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def view_of(self, like_base: Tensor) -> Tensor:
        """Returns the view of `base`, or of a tensor with the same strides, such as its gradient."""
        return like_base.as_strided(self.shape, self.strides, like_base.storage_offset() + self.offset)


def bind(model: Module, names: Collection[str]) -> dict[str, Binding]:
    """Finds the named tensors of the checkpoint that the model was loaded from. Raises if one is not a view."""
    state = state_of(model)
    conversion = Conversion(model, state)
    found = {name: _whole(base) for name, base in state.items() if name not in conversion.rearranged_names}
    found |= conversion.bindings
    if missing := sorted(set(names) - set(found)):
        raise UserError(
            f"This model cannot be trained here: transformers does not keep {missing[0]!r} as it is stored."
        )
    return {name: found[name] for name in sorted(names)}


class Conversion:
    """The conversion that saving applies to a model's state: most results are views, the rest joined or permuted."""

    def __init__(self, model: Module, state: State) -> None:
        self._model = unwrapped(model)
        ignored = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        state = without_ties(self._model, {name: base for name, base in state.items() if name not in ignored})
        self.bindings: dict[str, Binding] = {}
        self.rearranged_names: set[str] = set()
        self._sources: dict[str, Tensor] = {}
        if not _is_pretrained_model(self._model):
            self.bindings = {name: _whole(base) for name, base in state.items()}
            return
        self._metas = {
            name: torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
            for name, base in state.items()
        }
        homes = {meta.untyped_storage(): name for name, meta in self._metas.items()}
        covered: Counter[str] = Counter()
        with _KeepViews():
            saved = self._save({})
        for name, meta in saved.items():
            base = homes.get(meta.untyped_storage())
            if base is not None and meta.dtype == state[base].dtype:
                self.bindings[name] = Binding(state[base], meta.shape, meta.stride(), int(meta.storage_offset()))
                covered[base] += meta.numel()
            else:
                self.rearranged_names.add(name)
        self._sources = {name: base for name, base in state.items() if covered[name] < base.numel()}

    def tensors(self) -> dict[str, Tensor]:
        """Returns all the saved tensors, as views where they can be."""
        views = {name: binding.view_of(binding.base.detach()) for name, binding in self.bindings.items()}
        return views | validated(self.rearranged())

    def rearranged(self) -> dict[str, Tensor]:
        """Returns copies of the saved tensors that are not views, as the model is now."""
        saved = self._save(self._sources) if self.rearranged_names else {}
        return {name: saved[name] for name in self.rearranged_names}

    def restored(self, rearranged: State) -> list[tuple[Tensor, Tensor]]:
        """Pairs tensors of the model with the values that would make it save these rearranged ones.

        It numbers the elements, lets transformers rearrange the numbers, and reads them off.
        """
        sizes = [base.numel() for base in self._sources.values()]
        starts = dict(zip(self._sources, accumulate(sizes, initial=0), strict=False))
        numbers = self._save(
            {
                source: torch.arange(starts[source], starts[source] + base.numel(), device=base.device).view(base.shape)
                for source, base in self._sources.items()
            }
        )
        values: dict[str, Tensor] = {}
        for name, tensor in rearranged.items():
            origins = numbers[name].long()
            lowest, highest = int(origins.min()), int(origins.max())
            for source, base in self._sources.items():
                start, end = starts[source], starts[source] + base.numel()
                if start <= highest and lowest < end and base.dtype == tensor.dtype:
                    if source not in values:
                        values[source] = contiguous_copy(base)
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
    """A torch function mode that skips the copies that are made only to get contiguous memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous:
            return args[0]
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs or {})


def _whole(base: Tensor) -> Binding:
    return Binding(base, base.shape, base.stride())


def _is_pretrained_model(module: Module) -> bool:
    """Checks for a transformers model without importing the library: none exists until it has been imported."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


@dataclass(frozen=True)
class NamedTensors:
    """A model's current tensors under one set of names: its checkpoint's or its `state_dict`'s."""

    tensors: State
    conversion: Conversion | None = None
    """The conversion from the `state_dict`, if the tensors have the checkpoint's names."""
    untied: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each tensor that is left out as an equal copy, with the one that it was tied to."""


def tensors_of(weights: Module | State) -> State:
    """Returns a mapping's tensors under its own names, or a module's under those of its checkpoint."""
    return next(namings(weights, {})).tensors


def namings(weights: Module | State, former_ties: Ties) -> Iterator[NamedTensors]:
    """Yields a module under its checkpoint's names, and then under its `state_dict`'s. A mapping has only its own.

    Loading with `assign=True` can untie weights. While they are still equal, the same follow with `former_ties`.
    """
    state = state_of(weights) if isinstance(weights, Module) else validated(weights)
    yield from _namings(weights, state, [])
    first = first_names(state)
    untied = {
        name: state[source]
        for name, source in former_ties.items()
        if {name, source} <= state.keys() and first[name] != first[source] and same_bits(state[name], state[source])
    }
    if untied:
        yield from _namings(weights, state | untied, [(state[name], source) for name, source in untied.items()])


def tensors_named(weights: Module | State, names: Set[str], former_ties: Ties) -> State:
    """Returns the tensors under `names` if that leaves none out, and otherwise under their default names."""
    if not isinstance(weights, Module) and not former_ties:
        return validated(weights)
    tried = []
    for naming in namings(weights, former_ties):
        tried.append(tensors := naming.tensors)
        if tensors.keys() == names:
            return tensors
        first = first_names(tensors)
        if names <= tensors.keys() and {first[name] for name in names} == set(first.values()):
            return {name: tensors[name] for name in names}
    for name in sorted(tried[0].keys() - names):
        if name in former_ties or name in former_ties.values():
            raise PatchError(f"tensor {name!r} is in the new weights, but not in the old weights. {TIES_HINT}")
    return tried[0]


def _namings(weights: Module | State, state: State, untied: list[tuple[Tensor, Tensor]]) -> Iterator[NamedTensors]:
    if isinstance(weights, Module):
        conversion = Conversion(weights, state)
        yield NamedTensors(conversion.tensors(), conversion, untied)
    yield NamedTensors(state, None, untied)
