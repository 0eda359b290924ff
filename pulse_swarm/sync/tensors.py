"""Tensors as hashes and patches read them: named, validated, viewed as integers and cut into chunks."""

from collections.abc import Callable, Iterable, Mapping
from math import prod
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pulse_kernels.threads import parallel_stream
from pulse_swarm.errors import PatchError
from pulse_swarm.sync.chunks import Chunk, ChunkId, chunk_of

State = Mapping[str, Tensor]
Result = TypeVar("Result")

MAX_DIMENSIONS = 64
CHUNK_BYTES = 1 << 20
_CHUNKS_PER_BATCH = 6  # handing a thread its work costs about a fifth of hashing one chunk

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Spec(NamedTuple):
    """A tensor's dtype and shape."""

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
    """A set of named tensors that is read chunk by chunk, in memory or on disk. Both mappings are sorted by name."""

    specs: Mapping[str, Spec]
    first: Mapping[str, str]
    """For each name, the first name of the same elements in memory. Tied weights share one."""

    def chunk(self, name: str, number: int) -> Chunk:
        """Reads one chunk. It is thread-safe."""


class InMemory:
    """The `Weights` of a mapping of tensors. The chunks of a contiguous tensor share its memory."""

    def __init__(self, state: State) -> None:
        self.first: Mapping[str, str] = first_names(state)
        self.specs: Mapping[str, Spec] = {
            name: Spec(state[name].dtype, tuple(state[name].shape)) for name in self.first
        }
        self._bits = {name: chunk_of(bits_of(state[name])) for name, first in self.first.items() if name == first}
        self._gpus = {tensor.device for tensor in state.values() if tensor.is_cuda}
        self.synchronize()

    def synchronize(self) -> None:
        """Waits for the caller's CUDA streams, which the worker threads do not wait for."""
        for device in self._gpus:
            torch.cuda.synchronize(device)

    def chunk(self, name: str, number: int) -> Chunk:
        bits = self._bits[self.first[name]]
        length = CHUNK_BYTES // bits.itemsize
        return bits[number * length : (number + 1) * length]


def copy_of(state: State) -> InMemory:
    """Copies the tensors into contiguous memory, and keeps their ties."""
    first = first_names(state)
    copies = {name: contiguous_copy(state[name]) for name in set(first.values())}
    return InMemory({name: copies[first[name]] for name in first})


def map_chunks(
    work: Callable[[ChunkId], Result], weights: Weights, names: Iterable[str], take: Callable[[Result], object]
) -> None:
    """Runs `work` for each chunk of the named tensors on a thread pool, and passes the results to `take` in order."""
    chunk_ids = ((name, number) for name in names for number in range(weights.specs[name].chunks))
    parallel_stream(work, chunk_ids, take, _CHUNKS_PER_BATCH)


def distinct_names(weights: Weights) -> list[str]:
    return [name for name, first in weights.first.items() if name == first]


def bits_of(tensor: Tensor) -> Tensor:
    """Returns the elements as flat integers in row-major order. They share memory with a contiguous `tensor`."""
    flat = as_integers(tensor).contiguous().view(-1)
    if flat.stride() != (1,):  # torch calls a tensor of at most one element contiguous, whatever its stride
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.int64) if flat.is_complex() else flat


def as_integers(tensor: Tensor) -> Tensor:
    """Views a tensor as integers, which torch can copy with any strides, unlike FP4. Complex128 stays as it is."""
    return tensor.view(integer_type(tensor.dtype)) if tensor.itemsize <= 8 else tensor.detach()


def contiguous_copy(tensor: Tensor) -> Tensor:
    return as_integers(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def same_bits(left: Tensor, right: Tensor) -> bool:
    alike = (left.device, left.dtype, left.shape) == (right.device, right.dtype, right.shape)
    return alike and torch.equal(bits_of(left), bits_of(right))


def extent(tensor: Tensor) -> int:
    """Returns the number of bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def integer_type(dtype: torch.dtype) -> torch.dtype:
    return _INTEGER_OF_WIDTH[min(dtype.itemsize, 8)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_layout(state: State) -> dict[str, object]:
    """Returns each tensor's device, address, dtype, shape and strides, sorted by name."""
    return {name: (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for name, t in sorted(state.items())}


def first_names(state: State) -> dict[str, str]:
    """Maps each name to the first name, in sorted order, of a tensor with the very same elements in memory."""
    seen: dict[object, str] = {}
    return {name: seen.setdefault(where, name) for name, where in memory_layout(state).items()}


def check_same_specs(ours: Mapping[str, Spec], theirs: Iterable[tuple[str, Spec]], here: str, there: str) -> None:
    """Raises `PatchError` at the first difference, however long `theirs` is. `here` and `there` name the two sides."""
    unseen = dict(ours)
    for name, spec in theirs:
        if name not in unseen:
            raise PatchError(f"tensor {name!r} is in {there}, but not in {here}")
        if unseen.pop(name) != spec:
            raise PatchError(f"tensor {name!r} is {ours[name]} in {here}, but {spec} in {there}")
    if unseen:
        raise PatchError(f"tensor {min(unseen)!r} is in {here}, but not in {there}")


def validated(state: State) -> dict[str, Tensor]:
    """Returns the entries, or raises `PatchError` for the first that is not a dense tensor under a string."""
    if not isinstance(state, Mapping):
        raise PatchError(f"weights are a torch.nn.Module or a mapping of names to tensors, not {type(state).__name__}")
    entries = dict(state)
    for name, value in entries.items():
        if not isinstance(name, str):
            raise PatchError(f"the name {name!r} is of type {type(name).__name__}, and names must be strings")
        if not name.isascii() and any("\ud800" <= char <= "\udfff" for char in name):
            raise PatchError(f"the name {name!r} is not valid Unicode")
        if problem := problem_with(value):
            raise PatchError(f"entry {name!r} {problem}")
    return entries


def problem_with(value: object) -> str | None:
    """Says why a value cannot be hashed and patched and what to do about it, or returns None."""
    if not isinstance(value, Tensor):
        return f"is of type {type(value).__name__}, not a tensor: pass a mapping without it, or convert it"
    if type(value) not in _PLAIN_TYPES and (problem := _problem_with_subclass(value)):
        return problem
    if value.is_meta:
        return "is on the meta device, and has no values: load it first, without offloading"
    if value.is_nested:
        return "is a nested tensor: pass its parts"
    if value.layout != torch.strided:
        return f"has the layout {value.layout}: call to_dense() on it"
    if value.is_quantized:
        return "is a quantized tensor: pass its int_repr() and scales, or dequantize() it"
    if value.is_conj() or value.is_neg():
        return "is a lazily conjugated or negated view: call resolve_conj() and resolve_neg() on it"
    if value.ndim > MAX_DIMENSIONS:
        return f"has more than {MAX_DIMENSIONS} dimensions"
    if value.numel() and not _has_memory(value):
        return "has no memory behind it: if it is sharded or offloaded, gather it first"
    return None


def _problem_with_subclass(tensor: Tensor) -> str | None:
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialized yet: run the module once"
    if hasattr(kind, "full_tensor"):
        return f"is a {kind.__name__}, which is spread over ranks: gather it first, with full_tensor()"
    if hasattr(kind, "local_shards"):
        return f"is a {kind.__name__}, which is spread over ranks: gather it first"
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {kind.__name__}, which has no bits of its own: pass the plain tensors that it stands for"
    return None


def _has_memory(tensor: Tensor) -> bool:
    """Checks that the storage covers the elements. Sharding libraries free it, and a read would crash the process."""
    try:
        end = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
        return bool(tensor.data_ptr()) and end <= tensor.untyped_storage().nbytes()
    except RuntimeError:
        return False
