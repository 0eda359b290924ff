"""The weights hash: a BLAKE3 tree over names, dtypes, shapes and chunks. See docs/formats.md."""

import struct
from collections.abc import Callable, Mapping

from blake3 import blake3
from torch.nn import Module

from pulse_kernels.threads import parallel_stream
from pulse_swarm.sync.chunks import Chunk, on_host
from pulse_swarm.sync.naming import tensors_of
from pulse_swarm.sync.tensors import (
    CHUNKS_PER_BATCH,
    InMemory,
    Spec,
    State,
    TreeRequest,
    Weights,
    distinct_names,
    dtype_name,
    places,
)

Progress = Callable[[int], object]
"""Is told of so many more bytes done."""
Visit = Callable[[str, int], Chunk]

_CONTEXT = "pulse-swarm weights hash v1"


class HashTree:
    """The hash of each chunk of some weights, and the weights hash at its root. It holds no tensors."""

    def __init__(self, weights: Weights, leaves: Mapping[TreeRequest, bytes]) -> None:
        self._specs, self._first, self._leaves = weights.specs, weights.first, leaves
        self.root = self.root_as({name: name for name in self._specs})

    def root_as(self, names: Mapping[str, str]) -> str:
        """The weights hash under other names. `names` is sorted, and gives the tensor that each stands for."""
        root = blake3(derive_key_context=_CONTEXT)
        kinds = {spec: (_description(spec), range(spec.chunks)) for spec in set(self._specs.values())}
        for name, own in names.items():
            (description, numbers), first = kinds[self._specs[own]], self._first[own]
            root.update(b"".join([_counted(name), description, *[self._leaves[first, number] for number in numbers]]))
        return root.hexdigest()

    def has_layout_of(self, weights: Weights) -> bool:
        return self._specs == weights.specs and self._first == weights.first


def weights_hash(state: Module | State) -> str:
    """Identifies a module's weights, or a set of named tensors, whatever their order, device or memory layout.

    It is lower-case hex. A module's equals that of the folder which its `save_pretrained` writes.
    """
    return hash_chunks(InMemory(tensors_of(state)))


def hash_chunks(weights: Weights, visit: Visit | None = None, advance: Progress | None = None) -> str:
    """The weights hash of what `visit` returns for each chunk."""
    return hash_tree(weights, visit, advance).root


def hash_tree(weights: Weights, visit: Visit | None = None, advance: Progress | None = None) -> HashTree:
    """Hashes what `visit` returns for each chunk on the spot, while it is in the cache."""
    leaves: dict[TreeRequest, bytes] = {}

    def work(place: TreeRequest) -> tuple[TreeRequest, bytes]:
        return place, digest((visit or weights.chunk)(*place))

    def take(result: tuple[TreeRequest, bytes]) -> None:
        (name, number), leaf = result
        leaves[name, number] = leaf
        if advance:
            advance(weights.specs[name].chunk_bytes(number))

    parallel_stream(work, places(weights.specs, distinct_names(weights)), take, CHUNKS_PER_BATCH)
    return HashTree(weights, leaves)


def digest(flat: Chunk) -> bytes:
    """The plain BLAKE3 hash of a flat tensor's bytes."""
    return blake3(on_host(flat).data.cast("B")).digest()


def _description(spec: Spec) -> bytes:
    """A tensor's dtype and shape, as they are hashed."""
    return _counted(dtype_name(spec.dtype)) + struct.pack(f"<{1 + len(spec.shape)}Q", len(spec.shape), *spec.shape)


def _counted(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
