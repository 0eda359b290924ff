"""The receiving side of PULSESync: applies patches in place to a module or a mapping of tensors."""

from collections.abc import Iterator, Set

from torch import Tensor
from torch.nn import Module

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.binding import NamedTensors, namings, tensors_of
from pulse_swarm.sync.chunks import Chunk, UndoLog, on_host
from pulse_swarm.sync.codecs import decode_block
from pulse_swarm.sync.hashing import hash_tree
from pulse_swarm.sync.matching import TensorMatch
from pulse_swarm.sync.modules import own_tensors, state_of, tie, ties_in
from pulse_swarm.sync.owners import OwningModules
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import (
    InMemory,
    State,
    as_integers,
    contiguous_copy,
    extent,
    first_names,
    memory_layout,
    problem_with,
    same_bits,
    validated,
)


class _StagedTensors:
    """Tensors made patchable chunk by chunk: strided or overlapping ones are replaced by contiguous copies."""

    def __init__(self, named: NamedTensors) -> None:
        self.named, state = named, named.tensors
        first = first_names(state)
        to_copy = _strided_or_overlapping({name: state[name] for name in first if first[name] == name})
        self.copies = {name: contiguous_copy(tensor) for name, tensor in to_copy.items()}
        self.weights = InMemory({name: self.copies.get(first[name], tensor) for name, tensor in state.items()})

    def write_back(self, undo_log: UndoLog) -> None:
        """Writes the copies back to their tensors, and checks that overlapping ones agree."""
        for name, copy in self.copies.items():
            undo_log.write(as_integers(self.named.tensors[name]), as_integers(copy))
        for name, copy in self.copies.items():
            if not same_bits(self.named.tensors[name], copy):
                raise PatchError(f"tensor {name!r} shares memory with elements that the patch sets otherwise")


class Replica:
    """Keeps a module, or the tensors of a mapping, at the version that a `Publisher`'s patches lead to, in place."""

    def __init__(self, state: Module | State) -> None:
        self._target = _ModuleTarget(state) if isinstance(state, Module) else _MappingTarget(state)
        self._tree = hash_tree(self._target.current())

    @property
    def hash(self) -> str:
        """The weights hash of what is held now. For a module or its `state_dict`, each use reads every weight."""
        if self._target.may_have_changed():
            self._tree = hash_tree(self._target.current())
        return self._tree.root

    def apply(self, patch: bytes) -> None:
        """Applies a patch and checks the hash of the result. On `PatchError` the tensors are as they were."""
        parsed = Patch.from_bytes(patch)
        view, match = self._match(parsed)
        # Trusting the last hash saves a pass. If the weights have changed since, the result's hash shows it.
        is_trusted = self._tree.has_layout_of(view.weights) and match.is_base(self._tree)
        if not is_trusted:
            self._check_base(view, match)
        try:
            self._write(parsed, view, match)
        except PatchError:
            if is_trusted:
                self._check_base(view, match, "the weights have been changed behind the replica's back: ")
            raise

    def _match(self, patch: Patch) -> tuple[_StagedTensors, TensorMatch]:
        """Finds the view that has the patch's names. If none does, it raises the error of the default view."""
        errors = []
        for view in self._target.views():
            try:
                return view, TensorMatch(patch, view.weights)
            except PatchError as error:
                errors.append(str(error))
        raise PatchError(errors[0])

    def _check_base(self, view: _StagedTensors, match: TensorMatch, cause: str = "") -> None:
        self._tree = hash_tree(view.weights)
        try:
            match.check_base(self._tree)
        except PatchError as error:
            raise PatchError(f"{cause}{error}") from None

    def _write(self, patch: Patch, view: _StagedTensors, match: TensorMatch) -> None:
        weights = view.weights
        changed: set[str] = set()

        def patched(name: str, number: int) -> Chunk:
            chunk, dtype = weights.chunk(name, number), weights.specs[name].dtype
            if block := match.block(name, number):
                changed.add(name)
                undo_log.write(chunk, decode_block(patch.directory.codec, dtype, on_host(chunk), block))
            return chunk

        with UndoLog() as undo_log:
            tree = hash_tree(weights, patched)
            match.check_result(tree)
            view.write_back(undo_log)
            if isinstance(self._target, _ModuleTarget):
                self._target.commit(view.named, undo_log, changed)
            weights.synchronize()
            self._tree = tree


class _ModuleTarget:
    """A module to patch. Its tensors are looked up for each call, so none is kept alive after the module moves."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._ties = ties_in(state_of(module))

    def current(self) -> InMemory:
        return InMemory(tensors_of(self._module))

    def may_have_changed(self) -> bool:
        return True  # torch records no write through `.data`, or to an inference tensor

    def views(self) -> Iterator[_StagedTensors]:
        """Yields the weights under each set of names that a patch may use."""
        return map(_StagedTensors, namings(self._module, self._ties))

    def commit(self, named: NamedTensors, undo_log: UndoLog, changed: Set[str]) -> None:
        """Writes back the changed tensors that are not in the module's own memory, and restores its ties."""
        held = (t for part in self._module.modules() for _, t in own_tensors(part) if not problem_with(t))
        live = {tensor.untyped_storage() for tensor in held}
        copies = {name: named.tensors[name] for name in changed if named.tensors[name].untyped_storage() not in live}
        if copies:
            self._write_copies(named, copies, undo_log)
        for tensor, source in named.untied:
            tie(self._module, tensor, source)

    def _write_copies(self, named: NamedTensors, copies: State, undo_log: UndoLog) -> None:
        """Writes rearranged tensors back by inverting the conversion, and checks that the module has all `copies`."""
        if conversion := named.conversion:
            rearranged = {name: tensor for name, tensor in copies.items() if name in conversion.rearranged_names}
            for base, values in conversion.restored(rearranged) if rearranged else ():
                undo_log.write(as_integers(base), as_integers(values))
        now = tensors_of(self._module) if conversion else state_of(self._module)
        for name in sorted(copies):
            if not same_bits(now[name], copies[name]):
                raise PatchError(f"entry {name!r} cannot be patched in place: the module gives only a copy of it")


class _MappingTarget:
    """A mapping's tensors to patch. Patches are refused once their model, or the caller's dict, has replaced one."""

    def __init__(self, state: State) -> None:
        self._state = validated(state)
        self._given = state if isinstance(state, dict) else {}
        self._owners = OwningModules(self._state, is_state_dict=hasattr(state, "_metadata"))
        self._in_place: tuple[object, _StagedTensors] | None = None  # cached until the tensors' memory layout changes
        self._seen: object = None
        self._staged()
        self._owners.count_users()

    def current(self) -> InMemory:
        self._seen = None
        if not (replaced := self._replaced()):
            weights = self._staged().weights
            self._seen = self._write_counters()
            return weights
        if lost := [name for name, tensor in replaced.items() if tensor is None]:
            raise _replaced_error(min(lost))
        return InMemory(validated(self._state | {name: t for name, t in replaced.items() if t is not None}))

    def may_have_changed(self) -> bool:
        return bool(self._owners or self._replaced()) or self._seen != self._write_counters()

    def views(self) -> Iterator[_StagedTensors]:
        if replaced := self._replaced():
            raise _replaced_error(min(replaced))
        yield self._staged()

    def _replaced(self) -> dict[str, Tensor | None]:
        found = self._owners.replaced()
        for name, tensor in self._state.items():
            now = self._given.get(name, tensor)
            if now is not tensor and (problem_with(now) or memory_layout({name: now}) != memory_layout({name: tensor})):
                found[name] = now
        return found

    def _write_counters(self) -> object:
        """Returns a value that changes whenever torch moves a tensor or records a write to it."""
        return [(t.data_ptr(), t.dtype, t.shape, t.is_inference() or t._version) for t in self._state.values()]

    def _staged(self) -> _StagedTensors:
        now = memory_layout(self._state)
        if self._in_place and self._in_place[0] == now:
            self._in_place[1].weights.synchronize()
            return self._in_place[1]
        staged = _StagedTensors(NamedTensors(validated(self._state)))
        self._in_place = None if staged.copies else (now, staged)
        return staged


def _strided_or_overlapping(state: State) -> dict[str, Tensor]:
    found = {name for name, tensor in state.items() if not tensor.is_contiguous()}
    reached, reached_by = ("", 0), ""  # the highest (device, end address) so far, and the tensor that ends there
    for device, start, name in sorted((str(t.device), t.data_ptr(), name) for name, t in state.items() if t.numel()):
        if (device, start) < reached:
            found |= {name, reached_by}
        reached, reached_by = max((reached, reached_by), ((device, start + extent(state[name])), name))
    return {name: state[name] for name in sorted(found)}


def _replaced_error(name: str) -> PatchError:
    return PatchError(
        f"tensor {name!r} has been moved, cast or replaced since this replica was given it, so a patch would go to "
        "memory that is no longer in use. Pass the module itself, as in Replica(model), or make a new Replica"
    )
