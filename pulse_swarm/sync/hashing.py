"""The weights hash: a BLAKE3 tree over names, dtypes, shapes and chunks. See docs/formats.md."""

import struct

from blake3 import blake3
from torch import Tensor

from pulse_kernels.threads import parallel_map
from pulse_swarm.sync.tensors import State, bits_of, chunks_of, dtype_name, first_names

_CONTEXT = "pulse-swarm weights hash v1"


def weights_hash(state: State) -> str:
    """Identifies a set of named tensors, whatever their order, device or memory layout. Lower-case hex."""
    first = first_names(state)
    chunks = [(name, chunk) for name in first if first[name] == name for chunk in chunks_of(bits_of(state[name]))]
    leaves: dict[str, list[bytes]] = {name: [] for name in first}
    for (name, _), leaf in zip(chunks, parallel_map(digest, [chunk for _, chunk in chunks]), strict=True):
        leaves[name].append(leaf)

    root = blake3(derive_key_context=_CONTEXT)
    for name in first:
        shape = state[name].shape
        root.update(_counted(name) + _counted(dtype_name(state[name])))
        root.update(struct.pack(f"<{1 + len(shape)}Q", len(shape), *shape))
        root.update(b"".join(leaves[first[name]]))
    return root.hexdigest()


def digest(flat: Tensor) -> bytes:
    """The plain BLAKE3 hash of a flat tensor's bytes."""
    return blake3(flat.cpu().numpy().data.cast("B")).digest()


def _counted(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
