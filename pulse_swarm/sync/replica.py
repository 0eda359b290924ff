"""Applying patches."""

from torch.nn import Module

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.blocks import decode_block
from pulse_swarm.sync.chunks import Chunk, on_host
from pulse_swarm.sync.hashing import hash_tree
from pulse_swarm.sync.journal import Journal
from pulse_swarm.sync.matching import Match
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.targets import MappingTarget, ModuleTarget, Target, View
from pulse_swarm.sync.tensors import State


class Replica:
    """Keeps a module, or the tensors of a mapping, at the version that a `Publisher`'s patches lead to, in place."""

    def __init__(self, state: Module | State) -> None:
        self._target: Target = ModuleTarget(state) if isinstance(state, Module) else MappingTarget(state)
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

    def _match(self, patch: Patch) -> tuple[View, Match]:
        """Finds the names that the patch has. Failing that, it raises what is wrong with the usual ones."""
        errors = []
        for view in self._target.views():
            try:
                return view, Match(patch, view.weights)
            except PatchError as error:
                errors.append(str(error))
        raise PatchError(errors[0])

    def _check_base(self, view: View, match: Match, cause: str = "") -> None:
        self._tree = hash_tree(view.weights)
        try:
            match.check_base(self._tree)
        except PatchError as error:
            raise PatchError(f"{cause}{error}") from None

    def _write(self, patch: Patch, view: View, match: Match) -> None:
        weights = view.weights
        changed: set[str] = set()

        def patched(name: str, number: int) -> Chunk:
            chunk, dtype = weights.chunk(name, number), weights.specs[name].dtype
            if block := match.block(name, number):
                changed.add(name)
                journal.write(chunk, decode_block(patch.directory.codec, dtype, on_host(chunk), block))
            return chunk

        with Journal() as journal:
            tree = hash_tree(weights, patched)
            match.check_result(tree)
            view.commit(journal, changed)
            weights.settle()
            self._tree = tree
