"""Detects that a mapping's tensors no longer belong to their model, so that no patch goes to unused memory.

A `state_dict` shares a model's memory, but has no reference to the model. A move or cast gives the model new memory
and leaves the old in the `state_dict`. So the model is looked up once, among the garbage collector's objects.
A storage's use count is simpler, but only a fallback: it drops as well when the model or another holder is deleted,
which is harmless, and it cannot say which tensor the model has now, which `Replica.hash` needs.
"""

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import reduce
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from pulse_swarm.sync.modules import own_tensors
from pulse_swarm.sync.tensors import State, problem_with

MIN_FROZEN_OBJECTS = 10_000  # Python freezes a few hundred itself. More mean that the program has called gc.freeze()


_Path = tuple[weakref.ref[Module], tuple[str, ...]]
"""A module, and the attributes that lead from it to a tensor."""


class _Slot(NamedTuple):
    """A parameter or buffer that had the memory of one entry of the mapping."""

    name: str
    paths: list[_Path]
    """The paths to it from each module that contains it, the outermost first."""
    is_whole: bool


class OwningModules:
    """The modules that have a mapping's tensors as parameters or buffers. It keeps none of them alive."""

    def __init__(self, state: State, *, is_state_dict: bool) -> None:
        self._state = state
        shared = _shared_names(state)
        self._slots = _find_slots(state) if shared or is_state_dict else []
        is_hidden = is_state_dict and shared and not self._slots and gc.get_freeze_count() >= MIN_FROZEN_OBJECTS
        self._users = dict.fromkeys(shared if is_hidden else (), 0)

    def __bool__(self) -> bool:
        return bool(self._slots or self._users)

    def count_users(self) -> None:
        """Records each storage's use count, for a model that `gc.freeze()` hides. Call it after making views."""
        self._users = {name: _users(self._state[name]) for name in self._users}

    def replaced(self) -> dict[str, Tensor | None]:
        """Returns the entries that their model no longer uses, each with its replacement if that is known."""
        found: dict[str, Tensor | None] = {
            name: None for name, users in self._users.items() if _users(self._state[name]) < users
        }
        for name, paths, is_whole in self._slots:
            for reference, path in paths:
                if (module := reference()) is not None:
                    held = _at(module, path)
                    if _storage(held) is not self._state[name].untyped_storage():
                        found[name] = held if is_whole else None
                    break
        return found


def _shared_names(state: State) -> list[str]:
    """Lists the entries whose memory may be a module's: parameters, and those that an outside tensor also uses."""
    inside = {id(each): each for tensor in state.values() for each in (tensor, tensor._base) if each is not None}
    if any(isinstance(tensor, Parameter) for tensor in inside.values()):
        return list(state)
    users = Counter(tensor.untyped_storage() for tensor in inside.values())
    return [name for name, tensor in state.items() if _users(tensor) > users[tensor.untyped_storage()]]


def _find_slots(state: State) -> list[_Slot]:
    names: dict[torch.UntypedStorage | None, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, tensor in state.items():
        if tensor.numel():
            names[tensor.untyped_storage()][tensor.data_ptr()].append(name)
    modules = _all_modules()
    parents = defaultdict(list)
    for module in modules:
        for step, child in list(module._modules.items()):
            parents[id(child)].append((module, step))

    slots = []
    for module in modules:
        for attribute, held in own_tensors(module):
            if (storage := _storage(held)) in names and not problem_with(held):
                paths = _paths_to(module, attribute, parents)
                sharers = names[storage].get(held.data_ptr()) or next(iter(names[storage].values()))
                for name in [name for name in sharers if state[name] is held] or sharers:
                    slots.append(_Slot(name, paths, held.is_set_to(state[name]) and held.dtype == state[name].dtype))
    return slots


def _paths_to(module: Module, attribute: str, parents: Mapping[int, list[tuple[Module, str]]]) -> list[_Path]:
    found: list[tuple[Module, tuple[str, ...]]] = [(module, (attribute,))]
    seen = {id(module)}
    for child, path in found:
        for parent, step in parents.get(id(child), ()):
            if id(parent) not in seen:
                seen.add(id(parent))
                found.append((parent, (step, *path)))
    return [(weakref.ref(each), path) for each, path in reversed(found)]


def _at(module: Any, path: tuple[str, ...]) -> Any:
    """Returns the attribute that is at the end of the path now, or None."""
    try:
        part = module
        for step in path[:-1]:
            part = part._modules[step]
        return part._parameters[path[-1]]
    except (AttributeError, KeyError):  # a buffer, or behind a wrapper
        return reduce(lambda part, step: getattr(part, step, None), path, module)


def _all_modules() -> list[Module]:
    """Lists every module that has been initialized, and that `gc.freeze()` does not hide."""
    # Another thread gets a SystemError if this list refers to a tuple that it is still building. So the three steps
    # are lazy, and all run inside one call of C code, which holds the GIL throughout.
    objects: list[Any] = []
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    select = compress(objects, map(Module.__subclasscheck__, map(type, objects)))
    clear = starmap(objects.clear, [()])
    modules: list[Any] = list(chain(fill, select, clear))[1:-1]
    return [module for module in modules if {"_parameters", "_buffers", "_modules"} <= vars(module).keys()]


def _storage(value: object) -> torch.UntypedStorage | None:
    try:
        return value.untyped_storage() if isinstance(value, Tensor) else None
    except (RuntimeError, ValueError):  # sparse, or not initialized
        return None


def _users(tensor: Tensor) -> int:
    """Counts the tensors that use this one's storage, without the reference of the storage's Python object."""
    storage = tensor.untyped_storage()
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count - 1
