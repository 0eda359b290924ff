"""What the output of a `patch` command may take the place of."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pulse_swarm.atomic import PARTIAL_PREFIX, writing_to
from pulse_swarm.errors import UserError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


def is_taken(out: Path) -> bool:
    """Whether there is something to lose. An empty file or folder, as `mktemp` makes, is not."""
    if out.is_dir():
        return any(not path.name.startswith(PARTIAL_PREFIX) for path in out.iterdir())
    return out.stat().st_size > 0 if out.exists() else os.path.lexists(out)


def taken_error(out: Path, reason: str) -> UserError:
    return UserError(f"{out} already exists, and {reason}. Pass another --out, or --force to replace it.")


@contextmanager
def making_room(out: Path) -> Iterator[None]:
    """Makes the folders above `out`, and removes them again if the block fails. A full disk is blamed on `out`."""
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


def check_file(out: Path, inputs: Iterable[Path]) -> None:
    """Refuses a name that no file may be written to, even by force."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a regular file. Give --out the name of one.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise UserError(f"{out} is one of the inputs, and would be lost. Pass another --out.")


def check_folder(out: Path, base: Path, inputs: Collection[Path], names: Iterable[str]) -> None:
    """Refuses a folder that files of these names may not be written to, even by force."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} already exists and is not a folder, as {base} is. Pass another --out.")
    if out.samefile(base):
        raise UserError(f"{out} is the base, and a folder cannot be replaced in one step. Pass another --out.")
    for name in names:
        check_file(out / name, [*inputs, base / name] if (base / name).is_symlink() else inputs)


def check_no_other_weights(out: Path, names: Collection[str]) -> None:
    """Refuses a folder with weights that would stay, and that a loader could take for the new ones."""
    for path in sorted(out.iterdir()) if out.is_dir() else ():
        if path.name not in names and path.name.endswith((".safetensors", ".safetensors.index.json")):
            raise UserError(f"{path} would be left beside the new weights. Remove it, or pass another --out.")
