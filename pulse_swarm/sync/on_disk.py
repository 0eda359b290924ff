"""Safetensors files and model folders, read a chunk at a time.

The safetensors library maps whole files and returns whole tensors, either of which may be larger than memory.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, TypeAdapter

from pulse_kernels.jit import Array
from pulse_swarm.errors import UserError
from pulse_swarm.schema import Count, Frozen
from pulse_swarm.sync.tensors import CHUNK_BYTES, MAX_DIMENSIONS, Spec, integer_type

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class _HeaderEntry(Frozen):
    dtype: str
    shape: Annotated[tuple[Count, ...], Field(max_length=MAX_DIMENSIONS)]
    data_offsets: tuple[Count, Count]


class _ShardIndex(Frozen):
    weight_map: dict[str, Annotated[str, Field(pattern=r"^[^/]+\.safetensors$")]]


class OnDisk:
    """The `Weights` of a safetensors file or a model folder. Raises `UserError` if a header is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data_starts: dict[Path, int] = {}
        """Each file of weights, and where its header ends."""
        self.extents: dict[str, tuple[Path, int]] = {}
        """Each tensor's file, and its offset there."""
        specs: dict[str, Spec] = {}
        for file in _files_of(path):
            self.data_starts[file], entries = _read_header(file)
            for name, (spec, offset) in entries.items():
                if name in specs:
                    raise UserError(
                        f"Tensor {name!r} is in both {self.extents[name][0]} and {file}. Name one file, or move the "
                        "files of other models out of the folder."
                    )
                specs[name], self.extents[name] = spec, (file, self.data_starts[file] + offset)
        self.specs: Mapping[str, Spec] = dict(sorted(specs.items()))
        self.first: Mapping[str, str] = {name: name for name in self.specs}
        self.nbytes = sum(spec.nbytes for spec in specs.values())

    def chunk(self, name: str, number: int) -> Array:
        spec, (file, offset) = self.specs[name], self.extents[name]
        chunk = torch.empty(spec.chunk_bytes(number), dtype=torch.uint8).view(integer_type(spec.dtype)).numpy()
        with file.open("rb") as content:
            content.seek(offset + number * CHUNK_BYTES)
            if content.readinto(chunk.data) != chunk.nbytes:
                raise UserError(f"{file} was cut short while it was being read.")
        return chunk


def header_of(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """Returns the start of a safetensors file whose tensors follow in this order."""
    codes, entries, end = {dtype: code for code, dtype in _DTYPES.items()}, {}, 0
    for name, spec in specs.items():
        entries[name] = {"dtype": codes[spec.dtype], "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
        end += spec.nbytes
    text = json.dumps({"__metadata__": metadata, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _files_of(path: Path) -> list[Path]:
    """Lists the files of weights: in a folder, those that `from_pretrained` would load, or else all safetensors."""
    if not path.is_dir():
        return [path]
    if (path / _WEIGHTS).exists():
        return [path / _WEIGHTS]
    if (path / _INDEX).exists():
        try:
            names = _ShardIndex.model_validate_json((path / _INDEX).read_bytes()).weight_map.values()
        except ValueError:
            raise UserError(f"{path / _INDEX} does not map tensors to safetensors files beside it.") from None
        return sorted({path / name for name in names})
    files = sorted(file for file in path.glob("*.safetensors") if not file.name.startswith("."))
    if not files:
        raise UserError(f"{path} has no .safetensors file. Give a safetensors file, or a model folder that has some.")
    return files


def _read_header(file: Path) -> tuple[int, dict[str, tuple[Spec, int]]]:
    with file.open("rb") as content:
        length = int.from_bytes(content.read(8), "little")
        try:
            header = json.loads(content.read(length if length <= MAX_HEADER_BYTES else 0))
            entries = TypeAdapter(dict[str, _HeaderEntry]).validate_python(
                {name: entry for name, entry in header.items() if name != "__metadata__"}
            )
        except (ValueError, AttributeError, RecursionError):
            raise UserError(f"{file} is not a safetensors file, or is cut short.") from None
        data_bytes = os.fstat(content.fileno()).st_size - 8 - length

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        spec = _spec_of(entry, f"Tensor {name!r} in {file}")
        if entry.data_offsets != (end, end + spec.nbytes):
            raise UserError(f"{file} is damaged: tensor {name!r} does not lie where its shape says.")
        tensors[name], end = (spec, end), end + spec.nbytes
    if end != data_bytes:
        raise UserError(f"{file} is cut short or damaged: it has {data_bytes} bytes of tensors, and declares {end}.")
    return 8 + length, tensors


def _spec_of(entry: _HeaderEntry, subject: str) -> Spec:
    if entry.dtype not in _DTYPES:
        raise UserError(f"{subject} has dtype {entry.dtype[:40]!r}, which PyTorch has no type for.")
    if entry.dtype == "F4" and entry.shape:  # torch counts pairs
        return Spec(_DTYPES[entry.dtype], (*entry.shape[:-1], entry.shape[-1] // 2))
    return Spec(_DTYPES[entry.dtype], entry.shape)
