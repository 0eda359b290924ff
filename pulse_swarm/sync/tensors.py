"""Tensors as hashes and patches see them: named runs of raw bits, cut into chunks."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pulse_swarm.errors import PatchError
from pulse_swarm.sync.chunks import Chunk, chunk_of

State = Mapping[str, Tensor]
TreeRequest = tuple[str, int]
"""A tensor's name, and the number of one of its chunks."""

MAX_DIMENSIONS = 64
CHUNK_BYTES = 1 << 20
CHUNKS_PER_BATCH = 6  # handing a thread its work costs about a fifth of hashing one chunk

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def chunks(self) -> int:
        return -(-self.nbytes // CHUNK_BYTES)

    def chunk_bytes(self, number: int) -> int:
        return min(CHUNK_BYTES, self.nbytes - number * CHUNK_BYTES)


class Weights(Protocol):
    """A set of named tensors, wherever they are kept. Both mappings are sorted by name."""

    specs: Mapping[str, Spec]
    first: Mapping[str, str]
    """For each name, the first name of the same elements in memory. Tied weights share one."""

    def chunk(self, name: str, number: int) -> Chunk:
        """Any thread may ask."""


class InMemory:
    """Its chunks share memory with the tensors that are contiguous."""

    def __init__(self, state: State) -> None:
        self.first: Mapping[str, str] = first_names(state)
        self.specs: Mapping[str, Spec] = {
            name: Spec(state[name].dtype, tuple(state[name].shape)) for name in self.first
        }
        self._bits = {name: chunk_of(bits_of(state[name])) for name, first in self.first.items() if name == first}
        self._gpus = {tensor.device for tensor in state.values() if tensor.is_cuda}
        self.settle()

    def settle(self) -> None:
        """Waits for the caller's CUDA streams, which other threads would not."""
        for device in self._gpus:
            torch.cuda.synchronize(device)

    def chunk(self, name: str, number: int) -> Chunk:
        bits = self._bits[self.first[name]]
        length = CHUNK_BYTES // bits.itemsize
        return bits[number * length : (number + 1) * length]


def places(specs: Mapping[str, Spec], names: Iterable[str]) -> Iterator[TreeRequest]:
    return ((name, number) for name in names for number in range(specs[name].chunks))


def distinct_names(weights: Weights) -> list[str]:
    return [name for name, first in weights.first.items() if name == first]


def bits_of(tensor: Tensor) -> Tensor:
    """The elements in row-major order as integers. Shares memory with `tensor` if that is contiguous."""
    flat = as_integers(tensor).contiguous().view(-1)
    if flat.stride() != (1,):  # torch calls a tensor of at most one element contiguous, whatever its stride
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.int64) if flat.is_complex() else flat


def as_integers(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that torch can copy with any strides, as it cannot FP4. Complex128 stays as it is."""
    return tensor.view(integer_type(tensor.dtype)) if tensor.itemsize <= 8 else tensor.detach()


def contiguous_copy(tensor: Tensor) -> Tensor:
    return as_integers(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def same_bits(left: Tensor, right: Tensor) -> bool:
    alike = (left.device, left.dtype, left.shape) == (right.device, right.dtype, right.shape)
    return alike and torch.equal(bits_of(left), bits_of(right))


def extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def integer_type(dtype: torch.dtype) -> torch.dtype:
    return _INTEGER_OF_WIDTH[min(dtype.itemsize, 8)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def whereabouts(state: State) -> dict[str, object]:
    """Where and how each tensor lies in memory, sorted by name."""
    return {name: (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for name, t in sorted(state.items())}


def first_names(state: State) -> dict[str, str]:
    seen: dict[object, str] = {}
    return {name: seen.setdefault(where, name) for name, where in whereabouts(state).items()}


def check_same_specs(ours: Mapping[str, Spec], theirs: Iterable[tuple[str, Spec]], here: str, there: str) -> None:
    """Stops at the first difference, however many tensors `theirs` claims. `here` and `there` name the two sides."""
    unseen = dict(ours)
    for name, spec in theirs:
        if name not in unseen:
            raise PatchError(f"tensor {name!r} is in {there}, but not in {here}")
        if unseen.pop(name) != spec:
            raise PatchError(f"tensor {name!r} is {ours[name]} in {here}, but {spec} in {there}")
    if unseen:
        raise PatchError(f"tensor {min(unseen)!r} is in {here}, but not in {there}")
