"""Atomic writes: files and folders that appear whole or not at all."""

import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_swarm.errors import UserError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def staged_file(target: Path, *, private: bool = True) -> Iterator[Path]:
    """Yields a path to write. It is synced and renamed to `target` if the block succeeds."""
    staged = target.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
    try:
        staged.touch(0o600 if private else 0o666, exist_ok=False)
        yield staged
        sync_and_rename(staged, target)
    except OSError as error:
        if error.errno:
            error.filename = target  # a failed write names no file, or else the staged one
        raise
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Turns a write that finds no room into an `OSError` that names `target`, whichever library made it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = target  # it names no file, a staged one, or the source of a copy
        raise
    except Exception as error:  # safetensors and tokenizers have the system's error only as text
        if not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), target) from None


def sync_and_rename(written: Path, target: Path) -> None:
    """Syncs a written file to the disk, and then renames it to `target`."""
    _sync(written)
    written.replace(target)
    _sync(target.parent)


def write_file(target: Path, content: bytes) -> None:
    with staged_file(target) as staged:
        staged.write_bytes(content)


def require_vacant(folder: Path, fix: str) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. {fix}")


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill. Its files become those of `target`, which is absent or empty, if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # An existing folder is filled, not replaced: it may be somebody's working directory.
    existed = target.exists()
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=target if existed else target.parent) as scratch:
        staged = Path(scratch, "contents")
        staged.mkdir()
        yield staged
        for file in staged.rglob("*"):
            _sync(file)
        for source in list(staged.iterdir()) if existed else [staged]:
            source.rename(target / source.name if existed else target)


def remove_partials(folder: Path) -> None:
    """Removes the staged files and folders that a crash during a write left behind."""
    for path in list(folder.rglob(f"{PARTIAL_PREFIX}*")):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
