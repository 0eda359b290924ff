"""Patches between checkpoints on disk, in a fixed amount of memory. Output appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pulse_kernels.jit import Array
from pulse_swarm.atomic import staged_file, staged_folder
from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.sync.blocks import Codec, decode_block
from pulse_swarm.sync.chunks import write
from pulse_swarm.sync.hashing import Progress, hash_tree
from pulse_swarm.sync.matching import Match
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.outputs import (
    WEIGHT_SUFFIXES,
    check_file,
    check_folder,
    check_no_other_weights,
    is_taken,
    making_room,
    taken_error,
)
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import CHUNK_BYTES

Counter = Callable[[str, int], Progress]
"""Starts to report a task of so many bytes."""


class Applied(NamedTuple):
    """The output's weights hash, and whether it had to be written."""

    weights_hash: str
    is_written: bool


@contextmanager
def open_patch(path: Path) -> Iterator[Patch]:
    with path.open("rb") as file:
        yield Patch(os.fstat(file.fileno()).st_size, lambda offset, length: os.pread(file.fileno(), length, offset))


def make(old: OnDisk, new: OnDisk, out: Path, codec: Codec, counter: Counter, *, force: bool = False) -> None:
    """Writes the patch. Without `force`, it replaces only an earlier patch between the same two versions."""
    check_file(out, inputs=[*old.data_starts, *new.data_starts])
    if not force and is_taken(out) and _versions(out) is None:
        raise taken_error(out, "is not a patch")
    with making_room(out), staged_file(out, private=False) as staged:
        with staged.open("wb") as file:
            write_patch(old, None, new, codec, file.write, advance=counter("comparing", old.nbytes))
        if not force and is_taken(out) and _versions(out) != _versions(staged):
            raise taken_error(out, "is not a patch between these two versions")


def apply(base: OnDisk, patch_file: Path, out: Path, counter: Counter, *, force: bool = False) -> Applied:
    """Writes `out` laid out like `base`: the same files with the same headers, and a folder's config and tokenizer.

    Without `force`, it replaces only `base` itself, and an `out` that has the result already is left as it is.
    """
    is_folder = base.path.is_dir()
    names = [file.name for file in (*base.data_starts, *_companions(base))] if is_folder else []
    check_folder(out, base.path, [patch_file], names) if is_folder else check_file(out, [patch_file])
    in_place = out.exists() and out.samefile(base.path)
    must_be_free = not force and not in_place
    with open_patch(patch_file) as patch:
        match = Match(patch, base)
        before = hash_tree(base, advance=counter("checking the base", base.nbytes))
        if in_place and match.is_result(before):
            return Applied(before.root, is_written=False)
        match.check_base(before)
        if must_be_free and is_taken(out):
            if all((out / name).is_file() for name in names) and (result := _result_in(out, base, match, counter)):
                return Applied(result, is_written=False)
            raise taken_error(out, "is not the result of this patch")
        check_no_other_weights(out, names)
        with _staged_copy(base, out) as copies:
            result = _write_patched(base, patch.directory.codec, match, copies, counter("patching", base.nbytes))
            if must_be_free and is_taken(out):
                raise taken_error(out, "was made while this command ran")
    return Applied(result, is_written=True)


def _write_patched(base: OnDisk, codec: Codec, match: Match, copies: dict[Path, Path], advance: Progress) -> str:
    """Fills the copies of the files, and returns their weights hash once it is checked."""

    def patched(name: str, number: int) -> Array:
        chunk = base.chunk(name, number)
        if block := match.block(name, number):
            write(chunk, decode_block(codec, base.specs[name].dtype, chunk, block))
        file, offset = base.extents[name]
        with copies[file].open("r+b") as content:
            content.seek(offset + number * CHUNK_BYTES)
            content.write(chunk.data)
        return chunk

    tree = hash_tree(base, patched, advance)
    match.check_result(tree)
    return tree.root


def _versions(path: Path) -> tuple[str, str] | None:
    """The base and result of the patch at `path`, if that is one."""
    try:
        with open_patch(path) as patch:
            return patch.base_hash, patch.result_hash
    except (PatchError, OSError):
        return None


def _result_in(out: Path, base: OnDisk, match: Match, counter: Counter) -> str | None:
    """The weights hash of `out`, if it is a checkpoint of what the patch makes of `base`."""
    try:
        found = OnDisk(out)
    except (UserError, OSError):
        return None
    if found.specs != base.specs:
        return None
    tree = hash_tree(found, advance=counter("checking the output", found.nbytes))
    return tree.root if match.is_result(tree) else None


def _companions(base: OnDisk) -> list[Path]:
    """A model folder's config, tokenizer and the like. Another copy of the old weights is not among them."""
    files = base.path.iterdir() if base.path.is_dir() else ()
    return [file for file in files if file.is_file() and file.suffix not in WEIGHT_SUFFIXES]


@contextmanager
def _staged_copy(base: OnDisk, out: Path) -> Iterator[dict[Path, Path]]:
    """Yields, for each file of weights, its copy with only the header written."""
    is_folder = base.path.is_dir()
    with making_room(out), staged_folder(out) if is_folder else staged_file(out, private=False) as staged:
        copies = {file: staged / file.name if is_folder else staged for file in base.data_starts}
        for file, copy in copies.items():
            with file.open("rb") as content:
                copy.write_bytes(content.read(base.data_starts[file]))
        for file in _companions(base):
            shutil.copyfile(file, staged / file.name)
        yield copies
