"""The weights hash: a BLAKE3 tree over names, dtypes, shapes and chunks. See docs/formats.md."""

import struct
from collections.abc import Callable, Mapping

from blake3 import blake3

from pulse_kernels.threads import parallel_stream
from pulse_swarm.sync.chunks import Chunk, on_host
from pulse_swarm.sync.tensors import (
    CHUNKS_PER_BATCH,
    InMemory,
    Place,
    Spec,
    State,
    Weights,
    distinct_names,
    dtype_name,
    places,
)

Progress = Callable[[int], object]
"""Is told of so many more bytes done."""

_CONTEXT = "pulse-swarm weights hash v1"


def weights_hash(state: State) -> str:
    """Identifies a set of named tensors, whatever their order, device or memory layout. Lower-case hex."""
    return hash_chunks(InMemory(state))


def hash_chunks(
    weights: Weights, visit: Callable[[str, int], Chunk] | None = None, advance: Progress | None = None
) -> str:
    """The weights hash of what `visit` returns for each chunk. It is hashed on the spot, while it is in the cache."""
    leaves: dict[Place, bytes] = {}

    def work(place: Place) -> tuple[Place, bytes]:
        return place, digest((visit or weights.chunk)(*place))

    def take(result: tuple[Place, bytes]) -> None:
        (name, number), leaf = result
        leaves[name, number] = leaf
        if advance:
            advance(weights.specs[name].chunk_bytes(number))

    parallel_stream(work, places(weights.specs, distinct_names(weights)), take, CHUNKS_PER_BATCH)
    return root_hash(weights, leaves)


def root_hash(weights: Weights, leaves: Mapping[Place, bytes]) -> str:
    root = blake3(derive_key_context=_CONTEXT)
    for name, spec in weights.specs.items():
        root.update(_description(name, spec))
        root.update(b"".join(leaves[weights.first[name], number] for number in range(spec.chunks)))
    return root.hexdigest()


def digest(flat: Chunk) -> bytes:
    """The plain BLAKE3 hash of a flat tensor's bytes."""
    return blake3(on_host(flat).data.cast("B")).digest()


def _description(name: str, spec: Spec) -> bytes:
    shape = struct.pack(f"<{1 + len(spec.shape)}Q", len(spec.shape), *spec.shape)
    return _counted(name) + _counted(dtype_name(spec.dtype)) + shape


def _counted(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
