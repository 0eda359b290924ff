"""Patches between checkpoints on disk, in a fixed amount of memory. Output appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pulse_kernels.jit import Array
from pulse_swarm.atomic import PARTIAL_PREFIX, staged_file, staged_folder, writing_to
from pulse_swarm.errors import PatchError, UserError
from pulse_swarm.sync.chunks import write
from pulse_swarm.sync.codecs import Codec, decode_block
from pulse_swarm.sync.hashing import Progress, hash_tree
from pulse_swarm.sync.matching import TensorMatch
from pulse_swarm.sync.on_disk import OnDisk
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.publisher import write_patch
from pulse_swarm.sync.tensors import CHUNK_BYTES

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")

StartProgress = Callable[[str, int], Progress]
"""Starts a progress report, given the task's name and its total bytes."""


class Applied(NamedTuple):
    """The result of `apply`: the output's weights hash, and whether the output had to be written."""

    weights_hash: str
    is_written: bool


@contextmanager
def open_patch(path: Path) -> Iterator[Patch]:
    with path.open("rb") as file:
        yield Patch(os.fstat(file.fileno()).st_size, lambda offset, length: os.pread(file.fileno(), length, offset))


def make(old: OnDisk, new: OnDisk, out: Path, codec: Codec, counter: StartProgress, *, force: bool = False) -> None:
    """Writes the patch. Without `force`, it replaces only an earlier patch between the same two versions."""
    _check_file(out, inputs=[*old.data_starts, *new.data_starts])
    if not force and _is_taken(out) and _versions(out) is None:
        raise _taken_error(out, "is not a patch")
    with _creating_parents(out), staged_file(out, private=False) as staged:
        with staged.open("wb") as file:
            write_patch(old, None, new, codec, file.write, advance=counter("comparing", old.nbytes))
        if not force and _is_taken(out) and _versions(out) != _versions(staged):
            raise _taken_error(out, "is not a patch between these two versions")


def apply(base: OnDisk, patch_file: Path, out: Path, counter: StartProgress, *, force: bool = False) -> Applied:
    """Writes `out` laid out like `base`: the same files with the same headers, and a folder's config and tokenizer.

    Without `force`, it replaces only `base` itself, and an `out` that has the result already is left as it is.
    """
    is_folder = base.path.is_dir()
    names = [file.name for file in (*base.data_starts, *_other_files(base))] if is_folder else []
    _check_folder(out, base.path, [patch_file], names) if is_folder else _check_file(out, [patch_file])
    in_place = out.exists() and out.samefile(base.path)
    must_be_free = not force and not in_place
    with open_patch(patch_file) as patch:
        match = TensorMatch(patch, base)
        before = hash_tree(base, advance=counter("checking the base", base.nbytes))
        if in_place and match.is_result(before):
            return Applied(before.root, is_written=False)
        match.check_base(before)
        if must_be_free and _is_taken(out):
            if all((out / name).is_file() for name in names) and (result := _result_in(out, base, match, counter)):
                return Applied(result, is_written=False)
            raise _taken_error(out, "is not the result of this patch")
        _check_no_other_weights(out, names)
        with _staged_copy(base, out) as copies:
            result = _write_patched(base, patch.directory.codec, match, copies, counter("patching", base.nbytes))
            if must_be_free and _is_taken(out):
                raise _taken_error(out, "was made while this command ran")
    return Applied(result, is_written=True)


def _write_patched(base: OnDisk, codec: Codec, match: TensorMatch, copies: dict[Path, Path], advance: Progress) -> str:
    """Writes the patched chunks into the files' copies, and returns their weights hash once it is checked."""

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
    """Returns the base and result hashes of the patch at `path`, or None if that is not a patch."""
    try:
        with open_patch(path) as patch:
            return patch.base_hash, patch.result_hash
    except (PatchError, OSError):
        return None


def _result_in(out: Path, base: OnDisk, match: TensorMatch, counter: StartProgress) -> str | None:
    """Returns the weights hash of `out` if that checkpoint already holds the patch's result."""
    try:
        found = OnDisk(out)
    except (UserError, OSError):
        return None
    if found.specs != base.specs:
        return None
    tree = hash_tree(found, advance=counter("checking the output", found.nbytes))
    return tree.root if match.is_result(tree) else None


def _other_files(base: OnDisk) -> list[Path]:
    """Lists a model folder's config, tokenizer and the like, without any other copy of the old weights."""
    files = base.path.iterdir() if base.path.is_dir() else ()
    return [file for file in files if file.is_file() and file.suffix not in WEIGHT_SUFFIXES]


@contextmanager
def _staged_copy(base: OnDisk, out: Path) -> Iterator[dict[Path, Path]]:
    """Yields, for each file of weights, its copy with only the header written."""
    is_folder = base.path.is_dir()
    with _creating_parents(out), staged_folder(out) if is_folder else staged_file(out, private=False) as staged:
        copies = {file: staged / file.name if is_folder else staged for file in base.data_starts}
        for file, copy in copies.items():
            with file.open("rb") as content:
                copy.write_bytes(content.read(base.data_starts[file]))
        for file in _other_files(base):
            shutil.copyfile(file, staged / file.name)
        yield copies


def _is_taken(out: Path) -> bool:
    """Checks whether writing to `out` would lose something. An empty file or folder, as `mktemp` makes, is free."""
    if out.is_dir():
        return any(not path.name.startswith(PARTIAL_PREFIX) for path in out.iterdir())
    return out.stat().st_size > 0 if out.exists() else os.path.lexists(out)


def _taken_error(out: Path, reason: str) -> UserError:
    return UserError(f"{out} already exists, and {reason}. Pass another --out, or --force to replace it.")


@contextmanager
def _creating_parents(out: Path) -> Iterator[None]:
    """Makes the folders above `out`, and removes them if the block fails. A full disk's error names `out`."""
    missing = [folder for folder in out.parents if not folder.exists()]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with writing_to(out):
            yield
    except BaseException:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()
        raise


def _check_file(out: Path, inputs: Iterable[Path]) -> None:
    """Refuses a name that no file may be written to, even by force."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a regular file. Give --out the name of one.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise UserError(f"{out} is one of the inputs, and would be lost. Pass another --out.")


def _check_folder(out: Path, base: Path, inputs: Collection[Path], names: Iterable[str]) -> None:
    """Refuses a folder that files of these names may not be written to, even by force."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} already exists and is not a folder, as {base} is. Pass another --out.")
    if out.samefile(base):
        raise UserError(f"{out} is the base, and a folder cannot be replaced in one step. Pass another --out.")
    for name in names:
        _check_file(out / name, [*inputs, base / name] if (base / name).is_symlink() else inputs)


def _check_no_other_weights(out: Path, names: Collection[str]) -> None:
    """Refuses a folder with weights that would stay, and that a loader could take for the new ones."""
    for path in sorted(out.iterdir()) if out.is_dir() else ():
        if path.name not in names and path.name.endswith((".safetensors", ".safetensors.index.json")):
            raise UserError(f"{path} would be left beside the new weights. Remove it, or pass another --out.")
