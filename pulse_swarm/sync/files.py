"""Patches between checkpoints on disk, in a fixed amount of memory. Output appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_kernels.jit import Array
from pulse_swarm.atomic import staged_file, staged_folder
from pulse_swarm.sync.blocks import Codec, decode_block
from pulse_swarm.sync.checkpoints import OnDisk
from pulse_swarm.sync.chunks import write
from pulse_swarm.sync.hashing import Progress, hash_chunks
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import CHUNK_BYTES

Counter = Callable[[str, int], Progress]
"""Starts to report a task of so many bytes."""

# Another copy of the old weights must not end up beside the new ones.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


@contextmanager
def open_patch(path: Path) -> Iterator[Patch]:
    with path.open("rb") as file:
        yield Patch(os.fstat(file.fileno()).st_size, lambda offset, length: os.pread(file.fileno(), length, offset))


def make(old: OnDisk, new: OnDisk, out: Path, codec: Codec, counter: Counter) -> None:
    with staged_file(out, private=False) as staged, staged.open("wb") as file:
        write_patch(old, None, new, codec, file.write, advance=counter("comparing", old.nbytes))


def apply(base: OnDisk, patch: Patch, out: Path, counter: Counter) -> None:
    """`out` is laid out like `base`: the same files with the same headers, and a folder's config and tokenizer."""
    read_block = patch.blocks_for(base.specs)
    patch.check_base(hash_chunks(base, advance=counter("checking the base", base.nbytes)))

    with _staged_copy(base, out) as copies:

        def patched(name: str, number: int) -> Array:
            chunk = base.chunk(name, number)
            if block := read_block(name, number):
                write(chunk, decode_block(patch.directory.codec, base.specs[name].dtype, chunk, block))
            file, offset = base.extents[name]
            with copies[file].open("r+b") as content:
                content.seek(offset + number * CHUNK_BYTES)
                content.write(chunk.data)
            return chunk

        patch.check_result(hash_chunks(base, patched, counter("patching", base.nbytes)))


@contextmanager
def _staged_copy(base: OnDisk, out: Path) -> Iterator[dict[Path, Path]]:
    """Yields, for each file of weights, its copy with only the header written."""
    is_folder = base.path.is_dir()
    with staged_folder(out) if is_folder else staged_file(out, private=False) as staged:
        copies = {file: staged / file.name if is_folder else staged for file in base.data_starts}
        for file, copy in copies.items():
            with file.open("rb") as content:
                copy.write_bytes(content.read(base.data_starts[file]))
        for file in base.path.iterdir() if is_folder else ():
            if file.is_file() and file.suffix not in _WEIGHT_SUFFIXES:
                shutil.copyfile(file, staged / file.name)
        yield copies
