"""Tensors as hashes and patches see them: named runs of raw bits, cut into chunks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pulse_swarm.errors import PatchError

State = Mapping[str, Tensor]

CHUNK_BYTES = 1 << 20

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: Tensor) -> Tensor:
    """The elements in row-major order as integers. Shares memory with `tensor` if that is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    if flat.stride() != (1,):  # torch calls a tensor of at most one element contiguous, whatever its stride
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(_INTEGER_OF_WIDTH[min(tensor.element_size(), 8)])


def chunks_of(bits: Tensor) -> tuple[Tensor, ...]:
    return bits.split(CHUNK_BYTES // bits.element_size()) if len(bits) else ()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def first_names(state: State) -> dict[str, str]:
    """Maps each name to the first name, in sorted order, of the same elements in memory. Tied weights share one."""
    seen: dict[object, str] = {}
    return {
        name: seen.setdefault((tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        for name, tensor in sorted(state.items())
    }


def check_same_layout(old: State, new: State) -> None:
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            raise PatchError(f"tensor {name!r} is only in the {'old' if name in old else 'new'} weights")
        before, after = (f"{dtype_name(state[name])} {list(state[name].shape)}" for state in (old, new))
        if before != after:
            raise PatchError(f"tensor {name!r} was {before} and is now {after}")
