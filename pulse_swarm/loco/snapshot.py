"""`theta` and momentum as one patch against where they began: the base model in FP32, and zeros."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from pulse_swarm.sync.blocks import decode_block
from pulse_swarm.sync.chunks import Chunk, on_host, write
from pulse_swarm.sync.hashing import hash_chunks
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import CHUNK_BYTES, InMemory, Spec

_CHUNK_ELEMENTS = CHUNK_BYTES // torch.float32.itemsize


class _Beginning:
    """Made chunk by chunk, since whole it would take 8 bytes a parameter."""

    def __init__(self, base: Tensor, names: Iterable[str]) -> None:
        self._base = base
        self.first: Mapping[str, str] = {name: name for name in names}
        self.specs: Mapping[str, Spec] = dict.fromkeys(self.first, Spec(torch.float32, (len(base),)))

    def chunk(self, name: str, number: int) -> Chunk:
        part = self._base[number * _CHUNK_ELEMENTS : (number + 1) * _CHUNK_ELEMENTS]
        return (part.float() if name == "theta" else torch.zeros(len(part))).view(torch.int32).numpy()


def write_state(base: Tensor, theta: Tensor, momentum: Tensor, put: Callable[[bytes], object]) -> None:
    """`base` is the base model's weights, flat and in host memory."""
    state = _state(theta, momentum)
    write_patch(_Beginning(base, state.specs), None, state, "compact", put)


def read_state(snapshot: bytes, theta: Tensor, momentum: Tensor) -> None:
    """Changes the two from where they began, in place. To save memory it keeps no undo, so an error spoils them."""
    patch, state = Patch.from_bytes(snapshot), _state(theta, momentum)
    read_block = patch.blocks_for(state.specs)

    def patched(name: str, number: int) -> Chunk:
        chunk = state.chunk(name, number)
        if block := read_block(name, number):
            write(chunk, decode_block(patch.directory.codec, torch.float32, on_host(chunk), block))
        return chunk

    patch.check_result(hash_chunks(state, patched))


def _state(theta: Tensor, momentum: Tensor) -> InMemory:
    return InMemory({"momentum": momentum, "theta": theta} if len(momentum) else {"theta": theta})
