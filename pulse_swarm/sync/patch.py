"""The patch container: which weights it joins, and an encoded block for each changed chunk. See docs/formats.md."""

import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

from blake3 import blake3

from pulse_swarm.errors import PatchError

MAGIC = b"PULSEPAT"
VERSION = 1
FAST_CODEC = 1

_HEADER = struct.Struct("<8sHH32s32sI")  # magic, version, codec, base hash, result hash, twin count
_TWIN = struct.Struct("<II")
_BLOCK = struct.Struct("<III")  # tensor, chunk, payload length
_CHECKSUM_BYTES = 32


class Block(NamedTuple):
    tensor: int
    """The tensor's position among the sorted names."""
    chunk: int
    payload: bytes


@dataclass(frozen=True)
class Patch:
    base_hash: str
    result_hash: str
    twins: dict[int, int]
    """Tensors that take the blocks of an earlier tensor, which is how tied weights are stored once."""
    blocks: list[Block]

    def to_bytes(self) -> bytes:
        hashes = bytes.fromhex(self.base_hash), bytes.fromhex(self.result_hash)
        parts = [_HEADER.pack(MAGIC, VERSION, FAST_CODEC, *hashes, len(self.twins))]
        parts += [_TWIN.pack(*pair) for pair in self.twins.items()]
        for tensor, chunk, payload in self.blocks:
            parts += [_BLOCK.pack(tensor, chunk, len(payload)), payload]
        body = b"".join(parts)
        return body + blake3(body).digest()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if not MAGIC.startswith(bytes(data[: len(MAGIC)])):
            raise PatchError("this is not a pulse-swarm patch")
        if len(data) < _HEADER.size + _CHECKSUM_BYTES:
            raise PatchError("the patch is cut short")
        _, version, codec, base, result, twin_count = _HEADER.unpack_from(data)
        if version != VERSION:
            raise PatchError(f"the patch has format version {version} and this release reads {VERSION}: upgrade")
        body = memoryview(data)[:-_CHECKSUM_BYTES]
        if blake3(body).digest() != data[-_CHECKSUM_BYTES:]:
            raise PatchError("the patch is damaged or cut short: its checksum does not match")
        if codec != FAST_CODEC:
            raise PatchError(f"the patch uses codec {codec}, which this release does not know: upgrade")
        blocks_start = _HEADER.size + twin_count * _TWIN.size
        if blocks_start > len(body):
            raise PatchError("the patch declares more tied tensors than it holds")
        twins = dict(_TWIN.iter_unpack(body[_HEADER.size : blocks_start]))
        return cls(base.hex(), result.hex(), twins, _read_blocks(body[blocks_start:]))


def _read_blocks(rest: memoryview) -> list[Block]:
    blocks: list[Block] = []
    while rest:
        if len(rest) < _BLOCK.size:
            raise PatchError("the patch ends inside a block's header")
        tensor, chunk, length = _BLOCK.unpack_from(rest)
        payload, rest = rest[_BLOCK.size : _BLOCK.size + length], rest[_BLOCK.size + length :]
        if len(payload) != length:
            raise PatchError("the patch ends inside a block")
        if blocks and (tensor, chunk) <= blocks[-1][:2]:
            raise PatchError("the patch's blocks are out of order")
        blocks.append(Block(tensor, chunk, bytes(payload)))
    return blocks
