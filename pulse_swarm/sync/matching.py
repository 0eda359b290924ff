"""Matching a patch's tensors with the local ones, where one side has a tied tensor under more names than the other.

A `state_dict` has every name of a tied tensor, and a checkpoint only one. Both of the patch's hashes are checked under
the patch's own names, so a wrong match is refused like a wrong base.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import islice, product

from blake3 import blake3

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.binding import TIES_HINT
from pulse_swarm.sync.hashing import HashTree
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import Spec, Weights, distinct_names

MAX_EXTRA_NAMES = 4096
MAX_EXTRA_NAME_CHARACTERS = 1024
MAX_GUESSES = 64

_NAMES_HINT = (
    "A model may name or fuse tensors otherwise than its checkpoint does. If both sides are one model, give Publisher "
    "and Replica the module itself, not its state_dict()"
)
_DOWNLOAD_HINT = "A downloaded checkpoint may have tensors that save_pretrained leaves out: load it, and save it again"


class TensorMatch:
    """The local tensor for each of a patch's names. Raises `PatchError` if a tensor has no counterpart."""

    def __init__(self, patch: Patch, weights: Weights) -> None:
        self._patch, self._weights = patch, weights
        self._specs = _declared_specs(patch, weights.specs)
        self._is_exact = self._specs.keys() == weights.specs.keys()
        self._names: dict[str, str] = {}
        """Maps each local tensor's first name to one of its names in the patch."""
        for name in self._specs:
            if name in weights.first:
                self._names.setdefault(weights.first[name], name)
        if missing := [name for name in distinct_names(weights) if name not in self._names]:
            raise self._not_in_patch(missing[0])
        self._read_block = patch.block_reader(self._specs)
        self._candidates = {} if self._is_exact else self._candidates_for_extra_names()
        self._aliases: dict[str, str] = {}

    def block(self, name: str, number: int) -> bytes:
        """Reads the block for a chunk of a local tensor."""
        return self._read_block(self._names[name], number)

    def is_base(self, tree: HashTree) -> bool:
        return self._find(tree, self._patch.base_hash)

    def is_result(self, tree: HashTree) -> bool:
        return self._find(tree, self._patch.result_hash)

    def check_base(self, tree: HashTree) -> None:
        if self.is_base(tree):
            return
        is_applied = self.is_result(tree)
        try:
            self._patch.check_base(self._root(tree))
        except PatchError as error:
            if is_applied or not self._candidates:
                raise
            name, (source, *_) = next(iter(self._candidates.items()))
            raise PatchError(f"{error}, with the {name!r} that they lack taken to be tied to {source!r}") from None

    def check_result(self, tree: HashTree) -> None:
        """Checks the result's hash, under the names that the base was found to have."""
        root = self._root(tree)
        if root != self._patch.result_hash:
            for name, first in self._weights.first.items():
                other = self._names[first]
                if name in self._specs and name != other and self._digest(name) != self._digest(other):
                    raise PatchError(f"tensors {other!r} and {name!r} are tied here, but differ in the patch")
        self._patch.check_result(root)

    def _find(self, tree: HashTree, weights_hash: str) -> bool:
        """Looks for a choice among the candidates that gives the hash, and keeps it."""
        for choice in islice(product(*self._candidates.values()), MAX_GUESSES):
            self._aliases = dict(zip(self._candidates, choice, strict=True))
            if self._root(tree) == weights_hash:
                return True
        self._aliases = {name: sources[0] for name, sources in self._candidates.items()}
        return False

    def _root(self, tree: HashTree) -> str:
        if self._is_exact:
            return tree.root
        return tree.root_as({name: self._aliases.get(name, name) for name in self._specs})

    def _candidates_for_extra_names(self) -> dict[str, list[str]]:
        """Maps each name that only the patch has to its tied tensor, or else to the local ones with the same blocks.

        A publisher that is given a cast copy of a `state_dict` sees no tie, and sends the blocks twice.
        """
        names = list(self._specs)
        origins = {name: name for name in names}
        for twin, source in sorted(dict(self._patch.directory.twins).items()):
            if twin < len(names):
                origins[names[twin]] = origins[names[source]]
        twins = {origins[name]: name for name in names if name in self._weights.specs}
        digest = cache(lambda origin: self._digest(origin))

        @cache
        def by_blocks(spec: Spec) -> Mapping[bytes, list[str]]:
            found = defaultdict(list)
            for name in self._names.values():
                if self._specs[name] == spec:
                    found[digest(origins[name])].append(name)
            return found

        candidates = {}
        for name in (name for name in names if name not in self._weights.specs):
            origin = origins[name]
            sources = [twins[origin]] if origin in twins else by_blocks(self._specs[name]).get(digest(origin))
            if not sources:
                raise _not_local(name)
            candidates[name] = sources
        return candidates

    def _not_in_patch(self, name: str) -> PatchError:
        if self._specs.keys() - self._weights.specs.keys():
            hint = _NAMES_HINT
        else:
            could_be_tied = self._weights.specs[name] in self._specs.values()
            hint = f"{TIES_HINT}. {_DOWNLOAD_HINT}" if could_be_tied else _DOWNLOAD_HINT
        return PatchError(f"tensor {name!r} is in these weights, but not in the patch. {hint}")

    def _digest(self, name: str) -> bytes:
        digest = blake3()
        for number in range(self._specs[name].chunks):
            digest.update(blake3(self._read_block(name, number)).digest())
        return digest.digest()


def _declared_specs(patch: Patch, ours: Mapping[str, Spec]) -> Mapping[str, Spec]:
    """Returns the patch's tensors by name. Raises at the first that cannot be local, however many are declared."""
    theirs: dict[str, Spec] = {}
    kinds, extra = set(ours.values()), 0
    for name, spec in patch.directory.members():
        if name in theirs:
            raise PatchError(f"the patch has tensor {name!r} twice")
        if name not in ours:
            extra += 1
            if spec not in kinds or extra > MAX_EXTRA_NAMES or len(name) > MAX_EXTRA_NAME_CHARACTERS:
                raise _not_local(name)
        elif spec != ours[name]:
            raise PatchError(f"tensor {name!r} is {ours[name]} in these weights, but {spec} in the patch")
        theirs[name] = spec
    return {name: theirs[name] for name in sorted(theirs)}


def _not_local(name: str) -> PatchError:
    shown = name[:MAX_EXTRA_NAME_CHARACTERS]
    return PatchError(f"tensor {shown!r} is in the patch, but not in these weights, nor tied to one. {_NAMES_HINT}")
