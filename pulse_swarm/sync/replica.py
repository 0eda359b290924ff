"""Applying patches."""

import torch
from torch import Tensor

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.blocks import decode_block
from pulse_swarm.sync.chunks import Chunk, on_host
from pulse_swarm.sync.hashing import hash_chunks
from pulse_swarm.sync.journal import Journal
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.tensors import InMemory, State, bits_of, first_names, whereabouts


class Replica:
    """Keeps the given tensors, in place, at the version that a `Publisher`'s patches lead to."""

    def __init__(self, state: State) -> None:
        self._state = dict(state)
        self._in_place: tuple[object, InMemory] | None = None  # good for as long as the tensors stay where they are
        self._hash = hash_chunks(self._staged()[0])

    @property
    def hash(self) -> str:
        """The weights hash of the version held."""
        return self._hash

    def apply(self, patch: bytes) -> None:
        """Applies a patch and checks the hash of the result. On `PatchError` the tensors are as they were."""
        parsed = Patch.from_bytes(patch)
        weights, stand_ins = self._staged()
        read_block = parsed.blocks_for(weights.specs)
        parsed.check_base(self._hash)

        def patched(name: str, number: int) -> Chunk:
            chunk, dtype = weights.chunk(name, number), weights.specs[name].dtype
            if block := read_block(name, number):
                journal.write(chunk, decode_block(parsed.directory.codec, dtype, on_host(chunk), block))
            return chunk

        with Journal() as journal:
            parsed.check_result(hash_chunks(weights, patched))
            for name, stand_in in stand_ins.items():
                journal.write(self._state[name], stand_in)
            for name, stand_in in stand_ins.items():
                if not torch.equal(bits_of(self._state[name]), bits_of(stand_in)):
                    raise PatchError(f"tensor {name!r} shares memory with elements that the patch sets otherwise")
            weights.settle()
            self._hash = parsed.result_hash

    def _staged(self) -> tuple[InMemory, dict[str, Tensor]]:
        """The weights to patch, and the copies that stand in for awkward tensors among them."""
        now = whereabouts(self._state)
        if self._in_place and self._in_place[0] == now:
            self._in_place[1].settle()
            return self._in_place[1], {}
        first = first_names(self._state)
        awkward = _awkward({name: self._state[name] for name in first if first[name] == name})
        stand_ins = {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in awkward.items()}
        weights = InMemory({name: stand_ins.get(first[name], tensor) for name, tensor in self._state.items()})
        self._in_place = None if stand_ins else (now, weights)
        return weights, stand_ins


def _awkward(state: State) -> dict[str, Tensor]:
    """The tensors that cannot be patched chunk by chunk where they lie: strided ones, and those that overlap."""
    found = {name for name, tensor in state.items() if not tensor.is_contiguous()}
    reached, reached_by = ("", 0), ""  # the device and address up to which earlier tensors go, and which does
    for device, start, name in sorted((str(t.device), t.data_ptr(), name) for name, t in state.items() if t.numel()):
        if (device, start) < reached:
            found |= {name, reached_by}
        reached, reached_by = max((reached, reached_by), ((device, start + _extent(state[name])), name))
    return {name: state[name] for name in sorted(found)}


def _extent(tensor: Tensor) -> int:
    """In bytes, from the first element to the end of the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()
