"""The weights hash: a BLAKE3 tree over names, dtypes, shapes and chunks. See docs/formats.md."""

import struct
from collections.abc import Callable, Mapping

from blake3 import blake3
from torch.nn import Module

from pulse_swarm.sync.binding import tensors_of
from pulse_swarm.sync.chunks import Chunk, ChunkId, on_host
from pulse_swarm.sync.tensors import InMemory, Spec, State, Weights, distinct_names, dtype_name, map_chunks

Progress = Callable[[int], object]
"""A callback that gets the number of bytes done since its last call."""
Visit = Callable[[str, int], Chunk]

_CONTEXT = "pulse-swarm weights hash v1"


class HashTree:
    """The hash of each chunk of some weights, and the weights hash at its root. It holds no tensors."""

    def __init__(self, specs: Mapping[str, Spec], first: Mapping[str, str], leaves: Mapping[ChunkId, bytes]) -> None:
        self._specs, self._first, self._leaves = specs, first, leaves
        self.root = self.root_as({name: name for name in self._specs})

    def root_as(self, names: Mapping[str, str]) -> str:
        """Computes the weights hash under other names. `names` is sorted, and maps each to a tensor of the tree."""
        root = blake3(derive_key_context=_CONTEXT)
        kinds = {spec: (_spec_bytes(spec), range(spec.chunks)) for spec in set(self._specs.values())}
        for name, own in names.items():
            (described, numbers), first = kinds[self._specs[own]], self._first[own]
            root.update(b"".join([_text_bytes(name), described, *[self._leaves[first, number] for number in numbers]]))
        return root.hexdigest()

    def has_layout_of(self, weights: Weights) -> bool:
        return self._specs == weights.specs and self._first == weights.first


def weights_hash(state: Module | State) -> str:
    """Returns the hash of a module's weights, or of a mapping of tensors, in lower-case hex.

    It does not depend on order, device or memory layout. A module's equals that of its `save_pretrained` folder.
    """
    return hash_chunks(InMemory(tensors_of(state)))


def hash_chunks(weights: Weights, visit: Visit | None = None, advance: Progress | None = None) -> str:
    """Returns the weights hash of what `visit` returns for each chunk, by default the chunk itself."""
    return hash_tree(weights, visit, advance).root


def hash_tree(weights: Weights, visit: Visit | None = None, advance: Progress | None = None) -> HashTree:
    """Hashes what `visit` returns for each chunk, on the same thread while it is still in the CPU's cache."""
    leaves: dict[ChunkId, bytes] = {}

    def work(chunk_id: ChunkId) -> int:
        chunk = (visit or weights.chunk)(*chunk_id)
        leaves[chunk_id] = digest(chunk)
        return chunk.nbytes

    map_chunks(work, weights, distinct_names(weights), advance or (lambda _: None))
    return HashTree(weights.specs, weights.first, leaves)


def digest(flat: Chunk) -> bytes:
    """Returns the plain BLAKE3 hash of a flat tensor's bytes."""
    return blake3(on_host(flat).data.cast("B")).digest()


def _spec_bytes(spec: Spec) -> bytes:
    return _text_bytes(dtype_name(spec.dtype)) + struct.pack(f"<{1 + len(spec.shape)}Q", len(spec.shape), *spec.shape)


def _text_bytes(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
