"""The patch format: a block for each chunk, then a directory of the tensors. See docs/formats.md."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Annotated, NamedTuple, Self

import msgpack
import torch
from blake3 import blake3
from pydantic import Field, ValidationError

from pulse_swarm.errors import PatchError
from pulse_swarm.safe_msgpack import unpack
from pulse_swarm.schema import Count, Frozen, Many, first_problem
from pulse_swarm.sync.codecs import Codec
from pulse_swarm.sync.tensors import CHUNK_BYTES, MAX_DIMENSIONS, Spec, dtype_name

MAGIC = b"PULSEPAT"
VERSION = 1
MAX_DIRECTORY_BYTES = 32 << 20  # enough for a checkpoint of 5 TB

_HEADER = struct.Struct("<8sH")
_DIRECTORY_LENGTH = struct.Struct("<I")
_CHECKSUM_BYTES = 32
_MIN_BYTES_PER_LIST = 4  # a directory of very many small tensors has this few bytes for each list
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})(.*)", re.DOTALL)
_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

RawHash = Annotated[bytes, Field(min_length=32, max_length=32)]


class TensorGroup(NamedTuple):
    """Tensors of one dtype and shape whose names differ in one number, as layers' do, or one tensor named `prefix`."""

    prefix: str
    numbers: Many[Count]
    suffix: str
    dtype: str
    shape: Annotated[Many[Count], Field(max_length=MAX_DIMENSIONS)]

    @property
    def size(self) -> int:
        return len(self.numbers) or 1

    @property
    def spec(self) -> Spec:
        if self.dtype not in _DTYPES:
            raise PatchError(f"the patch has tensors of dtype {self.dtype[:40]!r}, which this PyTorch lacks")
        return Spec(_DTYPES[self.dtype], self.shape)


def _groups_of(specs: Mapping[str, Spec]) -> tuple[TensorGroup, ...]:
    numbers: dict[tuple[str, str, Spec], list[int]] = defaultdict(list)
    alone = []
    for name, spec in specs.items():
        if match := _NUMBERED.fullmatch(name):
            numbers[match[1], match[3], spec].append(int(match[2]))
        else:
            alone.append(TensorGroup(name, (), "", dtype_name(spec.dtype), spec.shape))
    numbered = (
        TensorGroup(prefix, tuple(found), suffix, dtype_name(spec.dtype), spec.shape)
        for (prefix, suffix, spec), found in numbers.items()
    )
    return (*alone, *numbered)


class PatchDirectory(Frozen):
    """The end of a patch: its codec, the weights hashes before and after, its tensors and its blocks' lengths."""

    codec: Codec
    base: RawHash
    result: RawHash
    tensors: Many[TensorGroup]
    twins: Many[tuple[Count, Count]]
    """Tied weights, as pairs of indices into the sorted names: a tensor, and the earlier one whose blocks it shares."""
    blocks: Many[Annotated[int, Field(ge=0, le=CHUNK_BYTES)]]
    """The length of each block, in bytes."""

    def members(self) -> Iterator[tuple[str, Spec]]:
        """Yields each tensor's name and spec lazily, because a hostile patch may declare very many."""
        for group in self.tensors:
            spec = group.spec
            for number in group.numbers or [""]:
                yield f"{group.prefix}{number}{group.suffix}", spec


class PatchWriter:
    """Writes a patch in one pass: `add` each block in order, then `finish`."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._checksum = blake3()
        self._lengths: list[int] = []
        self._put(_HEADER.pack(MAGIC, VERSION))

    def add(self, block: bytes) -> None:
        self._lengths.append(len(block))
        self._put(block)

    def finish(self, codec: Codec, base: str, result: str, specs: Mapping[str, Spec], twins: Mapping[str, str]) -> None:
        numbers = {name: number for number, name in enumerate(specs)}
        directory = PatchDirectory(
            codec=codec,
            base=bytes.fromhex(base),
            result=bytes.fromhex(result),
            tensors=_groups_of(specs),
            twins=tuple((numbers[twin], numbers[source]) for twin, source in twins.items()),
            blocks=tuple(self._lengths),
        )
        packed = msgpack.packb(directory.model_dump())
        self._put(packed + _DIRECTORY_LENGTH.pack(len(packed)))
        self._write(self._checksum.digest())

    def _put(self, data: bytes) -> None:
        self._checksum.update(data)
        self._write(data)


class Patch:
    """A patch with a verified checksum. Its blocks are fetched on demand by `read(offset, length)`, on any thread."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self.size = size
        self._read = read
        self._check_frame()
        end = size - _CHECKSUM_BYTES - _DIRECTORY_LENGTH.size
        (length,) = _DIRECTORY_LENGTH.unpack(read(end, _DIRECTORY_LENGTH.size))
        if length > min(end - _HEADER.size, MAX_DIRECTORY_BYTES):
            raise PatchError("the patch declares a directory larger than it can be")
        self.directory = _parse(read(end - length, length))
        self.base_hash, self.result_hash = self.directory.base.hex(), self.directory.result.hex()
        self._offsets = list(accumulate(self.directory.blocks, initial=_HEADER.size))
        if self._offsets[-1] != end - length:
            raise PatchError("the patch's blocks do not add up to its size")

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            view = memoryview(data).cast("B")
        except TypeError:
            raise PatchError(f"a patch is contiguous bytes, and this is a {type(data).__name__}") from None
        return cls(len(view), lambda offset, length: bytes(view[offset : offset + length]))

    @classmethod
    def leading_to(cls, result_hash: str, data: bytes) -> Self:
        if (patch := cls.from_bytes(data)).result_hash != result_hash:
            raise PatchError("its patch leads to other weights than it names")
        return patch

    @property
    def weights_bytes(self) -> int:
        """The size in bytes of the tensors that the patch is for."""
        total = sum(group.size * group.spec.nbytes for group in self.directory.tensors)
        if total > len(self.directory.blocks) * CHUNK_BYTES * (1 + len(self.directory.twins)):
            raise PatchError("the patch declares larger tensors than its blocks cover")
        return total

    def block_reader(self, specs: Mapping[str, Spec]) -> Callable[[str, int], bytes]:
        """Returns a function that reads the block of a chunk. `specs` are the patch's own tensors, sorted by name."""
        names, twins = list(specs), dict(self.directory.twins)
        starts: list[int] = []
        count = 0
        for number, spec in enumerate(specs.values()):
            if number not in twins:
                starts.append(count)
                count += spec.chunks
            elif twins[number] < number and specs[names[twins[number]]] == spec:
                starts.append(starts[twins[number]])
            else:
                raise PatchError(f"the patch ties tensor {names[number]!r} to one that is not like it")
        if count != len(self.directory.blocks):
            raise PatchError(f"the patch has {len(self.directory.blocks)} blocks for {count} chunks")
        start_of = dict(zip(names, starts, strict=True))

        def read_block(name: str, number: int) -> bytes:
            block = start_of[name] + number
            if self.directory.blocks[block] > specs[name].chunk_bytes(number):
                raise PatchError(f"the patch reaches past the end of tensor {name!r}")
            return self._read(self._offsets[block], self.directory.blocks[block])

        return read_block

    def check_base(self, weights_hash: str) -> None:
        if weights_hash != self.base_hash:
            hint = ": it has been applied already" if weights_hash == self.result_hash else ""
            raise PatchError(f"the patch is for weights {self.base_hash[:12]}, but these are {weights_hash[:12]}{hint}")

    def check_result(self, weights_hash: str) -> None:
        if weights_hash != self.result_hash:
            raise PatchError("the patched weights do not have the hash that the patch promises")

    def _check_frame(self) -> None:
        header = self._read(0, _HEADER.size)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise PatchError("this is not a pulse-swarm patch")
        if self.size < _HEADER.size + _DIRECTORY_LENGTH.size + _CHECKSUM_BYTES:
            raise PatchError("the patch is cut short")
        if (version := _HEADER.unpack(header)[1]) != VERSION:
            raise PatchError(f"the patch has format version {version} and this release reads {VERSION}: upgrade")
        checksum, end = blake3(), self.size - _CHECKSUM_BYTES
        for offset in range(0, end, CHUNK_BYTES):
            checksum.update(self._read(offset, min(CHUNK_BYTES, end - offset)))
        if checksum.digest() != self._read(end, _CHECKSUM_BYTES):
            raise PatchError("the patch is damaged or cut short: its checksum does not match")


def _parse(packed: bytes) -> PatchDirectory:
    try:
        return PatchDirectory.model_validate(unpack(packed, _MIN_BYTES_PER_LIST))
    except ValidationError as error:
        raise PatchError(f"the patch is malformed, or from a later release: {first_problem(error)}") from None
    except ValueError as error:
        raise PatchError(f"the patch's directory is {error}") from None
