"""The names under which a module's tensors go into hashes and patches."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.binding import Conversion
from pulse_swarm.sync.modules import Ties, state_of
from pulse_swarm.sync.tensors import State, first_names, same_bits
from pulse_swarm.sync.validation import validated

TIES_HINT = "If it is a copy of a tied weight, tie it again, as tie_weights() does"


@dataclass(frozen=True)
class Naming:
    """A model's tensors as they are now, under one set of names."""

    tensors: State
    conversion: Conversion | None = None
    """What made them from the `state_dict`, if they have the checkpoint's names."""
    untied: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Each tensor that is left out as a mere copy, with the one that it was once tied to."""


def tensors_of(weights: Module | State) -> State:
    """A mapping's tensors under its own names, or a module's under those of its checkpoint."""
    return next(namings(weights, {})).tensors


def namings(weights: Module | State, former_ties: Ties) -> Iterator[Naming]:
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
    """The tensors under `names` if they can be named so without leaving one out, and otherwise as they come."""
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


def _namings(weights: Module | State, state: State, untied: list[tuple[Tensor, Tensor]]) -> Iterator[Naming]:
    if isinstance(weights, Module):
        conversion = Conversion(weights, state)
        windows = {name: binding.window(binding.home.detach()) for name, binding in conversion.bindings.items()}
        yield Naming(windows | validated(conversion.rearranged()), conversion, untied)
    yield Naming(state, None, untied)
