"""What a replica patches: a module, whose tensors are looked up each time, or the very tensors of a mapping."""

from collections.abc import Callable, Iterator, Set
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.nn import Module

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.journal import Journal
from pulse_swarm.sync.modules import own_tensors, state_of, tie, ties_in
from pulse_swarm.sync.naming import Naming, namings, tensors_of
from pulse_swarm.sync.owners import Owners
from pulse_swarm.sync.staging import Staged
from pulse_swarm.sync.tensors import InMemory, State, as_integers, same_bits, whereabouts
from pulse_swarm.sync.validation import problem_with, validated


class View(NamedTuple):
    """A target's weights under one set of names."""

    weights: InMemory
    commit: Callable[[Journal, Set[str]], None]
    """Carries the changes to the named tensors over to the target, where `weights` has only copies."""


class Target(Protocol):
    """The weights that a replica keeps up to date."""

    def current(self) -> InMemory:
        """The weights that the replica's hash is of."""

    def may_have_changed(self) -> bool:
        """Whether the weights can differ from those last read or committed."""

    def views(self) -> Iterator[View]:
        """The weights under each set of names that a patch may have."""


class ModuleTarget:
    """A module. None of its tensors is held between calls, so it frees its memory on a device that it leaves."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._ties = ties_in(state_of(module))

    def current(self) -> InMemory:
        return InMemory(tensors_of(self._module))

    def may_have_changed(self) -> bool:
        return True  # a write through `.data`, or to an inference tensor, leaves no trace

    def views(self) -> Iterator[View]:
        for naming in namings(self._module, self._ties):
            staged = Staged(naming.tensors)
            yield View(staged.weights, partial(self._commit, naming, staged))

    def _commit(self, naming: Naming, staged: Staged, journal: Journal, changed: Set[str]) -> None:
        staged.write_back(journal)
        held = (t for part in self._module.modules() for _, t in own_tensors(part) if not problem_with(t))
        live = {tensor.untyped_storage() for tensor in held}
        copies = {name: naming.tensors[name] for name in changed if naming.tensors[name].untyped_storage() not in live}
        if copies:
            self._write_copies(naming, copies, journal)
        for tensor, source in naming.untied:
            tie(self._module, tensor, source)

    def _write_copies(self, naming: Naming, copies: State, journal: Journal) -> None:
        """Undoes what saving does to rearranged tensors. Then reads the module again, to see that it has them all."""
        if conversion := naming.conversion:
            rearranged = {name: tensor for name, tensor in copies.items() if name in conversion.rearranged_names}
            for home, values in conversion.restored(rearranged) if rearranged else ():
                journal.write(as_integers(home), as_integers(values))
        now = tensors_of(self._module) if conversion else state_of(self._module)
        for name in sorted(copies):
            if not same_bits(now[name], copies[name]):
                raise PatchError(f"entry {name!r} cannot be patched in place: the module gives only a copy of it")


class MappingTarget:
    """The tensors of a mapping. Patches are refused once their model, or the caller's dict, has others instead."""

    def __init__(self, state: State) -> None:
        self._state = validated(state)
        self._given = state if isinstance(state, dict) else {}
        self._owners = Owners(self._state, is_state_dict=hasattr(state, "_metadata"))
        self._in_place: tuple[object, Staged] | None = None  # good for as long as the tensors stay where they are
        self._seen: object = None
        self._staged()
        self._owners.count_users()

    def current(self) -> InMemory:
        self._seen = None
        if not (replaced := self._replaced()):
            weights = self._staged().weights
            self._seen = self._traces()
            return weights
        if lost := [name for name, tensor in replaced.items() if tensor is None]:
            raise _replaced_error(min(lost))
        return InMemory(validated(self._state | {name: t for name, t in replaced.items() if t is not None}))

    def may_have_changed(self) -> bool:
        return bool(self._owners or self._replaced()) or self._seen != self._traces()

    def views(self) -> Iterator[View]:
        if replaced := self._replaced():
            raise _replaced_error(min(replaced))
        staged = self._staged()
        yield View(staged.weights, lambda journal, _: staged.write_back(journal))

    def _replaced(self) -> dict[str, Tensor | None]:
        found = self._owners.replaced()
        for name, tensor in self._state.items():
            now = self._given.get(name, tensor)
            if now is not tensor and (problem_with(now) or whereabouts({name: now}) != whereabouts({name: tensor})):
                found[name] = now
        return found

    def _traces(self) -> object:
        """What changes when torch moves a tensor or writes to it."""
        return [(t.data_ptr(), t.dtype, t.shape, t.is_inference() or t._version) for t in self._state.values()]

    def _staged(self) -> Staged:
        now = whereabouts(self._state)
        if self._in_place and self._in_place[0] == now:
            self._in_place[1].weights.settle()
            return self._in_place[1]
        staged = Staged(validated(self._state))
        self._in_place = None if staged.stand_ins else (now, staged)
        return staged


def _replaced_error(name: str) -> PatchError:
    return PatchError(
        f"tensor {name!r} has been moved, cast or replaced since this replica was given it, so a patch would go to "
        "memory that is no longer in use. Pass the module itself, as in Replica(model), or make a new Replica"
    )
