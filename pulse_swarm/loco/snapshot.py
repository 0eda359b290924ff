"""Snapshots of the outer state: `theta` and momentum as one patch against the base model in FP32, and zeros."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from pulse_swarm.sync.chunks import Chunk, on_host, write
from pulse_swarm.sync.codecs import decode_block
from pulse_swarm.sync.hashing import hash_chunks
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.spans import Spans
from pulse_swarm.sync.tensors import CHUNK_BYTES, InMemory, Spec, check_same_specs

_CHUNK_ELEMENTS = CHUNK_BYTES // torch.float32.itemsize


class _InitialState:
    """The `Weights` of the initial outer state, made chunk by chunk: whole, it would take 8 bytes a parameter."""

    def __init__(self, base: Spans, names: Iterable[str]) -> None:
        self._base = base
        self.first: Mapping[str, str] = {name: name for name in names}
        self.specs: Mapping[str, Spec] = dict.fromkeys(self.first, Spec(torch.float32, (len(base),)))

    def chunk(self, name: str, number: int) -> Chunk:
        span = slice(number * _CHUNK_ELEMENTS, min((number + 1) * _CHUNK_ELEMENTS, len(self._base)))
        return (
            (self._base[span].float() if name == "theta" else torch.zeros(span.stop - span.start))
            .view(torch.int32)
            .numpy()
        )


def write_state(base: Spans, theta: Tensor, momentum: Tensor, put: Callable[[bytes], object]) -> None:
    """Writes a snapshot to `put`. `base` is the base model's weights, on the host."""
    state = _state(theta, momentum)
    write_patch(_InitialState(base, state.specs), None, state, "compact", put)


def read_state(snapshot: bytes, theta: Tensor, momentum: Tensor) -> None:
    """Applies a snapshot to the initial `theta` and `momentum` in place. To save memory, it has no rollback."""
    patch, state = Patch.from_bytes(snapshot), _state(theta, momentum)
    check_same_specs(state.specs, patch.directory.members(), "these weights", "the patch")
    read_block = patch.block_reader(state.specs)

    def patched(name: str, number: int) -> Chunk:
        chunk = state.chunk(name, number)
        if block := read_block(name, number):
            write(chunk, decode_block(patch.directory.codec, torch.float32, on_host(chunk), block))
        return chunk

    patch.check_result(hash_chunks(state, patched))


def _state(theta: Tensor, momentum: Tensor) -> InMemory:
    return InMemory({"momentum": momentum, "theta": theta} if len(momentum) else {"theta": theta})
