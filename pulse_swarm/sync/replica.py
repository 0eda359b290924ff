"""Applying patches."""

from collections import defaultdict

from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse
from pulse_kernels.threads import parallel_map
from pulse_swarm.errors import PatchError
from pulse_swarm.sync import fast
from pulse_swarm.sync.hashing import weights_hash
from pulse_swarm.sync.patch import Block, Patch
from pulse_swarm.sync.tensors import State, bits_of, chunks_of, first_names

Write = tuple[Tensor, Sparse]


class Replica:
    """Keeps the given tensors, in place, at the version that a `Publisher`'s patches lead to."""

    def __init__(self, state: State) -> None:
        self._state = dict(state)
        self._hash = weights_hash(self._state)

    @property
    def hash(self) -> str:
        """The weights hash of the version held."""
        return self._hash

    def apply(self, patch: bytes) -> None:
        """Applies a patch and checks the hash of the result. On `PatchError` the tensors are as they were."""
        parsed = Patch.from_bytes(patch)
        if parsed.base_hash != self._hash:
            raise PatchError(f"the patch is for weights {parsed.base_hash[:12]}, but these are {self._hash[:12]}")

        # A strided tensor is patched in a contiguous stand-in, which is copied back once the hash is right.
        first = first_names(self._state)
        stand_ins = {name: self._state[name].detach().contiguous() for name in set(first.values())}
        staged = {name: stand_ins[first[name]] for name in first}

        writes = _decode(parsed, staged, first)
        undo: list[Write] = []
        try:
            for chunk, changes in writes:
                undo.append((chunk, pulse_kernels.apply(chunk, changes)))
            if weights_hash(staged) != parsed.result_hash:
                raise PatchError("the patched weights do not have the hash that the patch promises")
        except BaseException:
            for chunk, changes in reversed(undo):
                pulse_kernels.apply(chunk, changes)
            raise
        for name, stand_in in stand_ins.items():
            if not self._state[name].is_contiguous():
                self._state[name].detach().copy_(stand_in)
        self._hash = parsed.result_hash


def _decode(patch: Patch, state: State, first: dict[str, str]) -> list[Write]:
    """Decodes every block before any is written. Memory that has several names is written under the first."""
    if any(tensor >= len(first) for tensor in (*patch.twins, *patch.twins.values(), *(b.tensor for b in patch.blocks))):
        raise PatchError("the patch names a tensor that these weights lack")
    blocks_of: dict[int, list[Block]] = defaultdict(list)
    for block in patch.blocks:
        blocks_of[block.tensor].append(block)

    encoded: list[tuple[Tensor, bytes]] = []
    for number, name in enumerate(first):
        if first[name] != name:
            continue
        chunks = chunks_of(bits_of(state[name]))
        for block in blocks_of[patch.twins.get(number, number)]:
            if block.chunk >= len(chunks):
                raise PatchError(f"the patch reaches past the end of tensor {name!r}")
            encoded.append((chunks[block.chunk], block.payload))
    return parallel_map(_decode_chunk, encoded)


def _decode_chunk(encoded: tuple[Tensor, bytes]) -> Write:
    chunk, payload = encoded
    indices, values = fast.decode(payload, len(chunk), chunk.dtype)
    return chunk, Sparse(indices.to(chunk.device), values.to(chunk.device))
