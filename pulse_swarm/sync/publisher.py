"""Making patches."""

import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels.threads import parallel_map
from pulse_swarm.sync import fast
from pulse_swarm.sync.hashing import weights_hash
from pulse_swarm.sync.patch import Block, Patch
from pulse_swarm.sync.tensors import State, bits_of, check_same_layout, chunks_of, first_names


class Publisher:
    """Turns each new version of some weights into a patch against the version before. Keeps its own copy."""

    def __init__(self, state: State) -> None:
        self._state: State = {}
        self._remember(state)
        self._hash = weights_hash(self._state)

    @property
    def hash(self) -> str:
        """The weights hash of the version published last."""
        return self._hash

    def publish(self, new_state: State) -> bytes:
        """Raises `PatchError`, and stays as it was, if names, dtypes or shapes have changed."""
        patch = make_patch(self._state, self._hash, new_state)
        self._remember(new_state)
        self._hash = patch.result_hash
        return patch.to_bytes()

    def _remember(self, state: State) -> None:
        """Copies `state`, tied as it is tied, into the memory of the previous copy where that was tied alike."""
        previous = first_names(self._state)
        copy: dict[str, Tensor] = {}
        for name, first in first_names(state).items():
            if first != name:
                copy[name] = copy[first]
            elif previous.get(name) == name:
                copy[name] = self._state[name].copy_(state[name].detach())
            else:
                copy[name] = state[name].detach().clone(memory_format=torch.contiguous_format)
        self._state = copy


def make_patch(old: State, old_hash: str, new: State) -> Patch:
    check_same_layout(old, new)
    first_old, first_new = first_names(old), first_names(new)
    numbers = {name: number for number, name in enumerate(first_old)}
    twins: dict[int, int] = {}
    pairs: list[tuple[int, int, Tensor, Tensor]] = []
    for name, number in numbers.items():
        if name != first_old[name] == first_new[name]:
            twins[number] = numbers[first_old[name]]
        else:
            chunks = zip(chunks_of(bits_of(old[name])), chunks_of(bits_of(new[name])), strict=True)
            pairs += [(number, chunk, before, after) for chunk, (before, after) in enumerate(chunks)]
    blocks = [block for block in parallel_map(_encode_chunk, pairs) if block is not None]
    return Patch(old_hash, weights_hash(new), twins, blocks)


def _encode_chunk(pair: tuple[int, int, Tensor, Tensor]) -> Block | None:
    tensor, chunk, before, after = pair
    changes = pulse_kernels.diff(before, after.to(before.device))
    return Block(tensor, chunk, fast.encode(changes)) if len(changes.indices) else None
