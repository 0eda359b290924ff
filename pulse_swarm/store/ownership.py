"""Taking a folder for one process: it must be a state folder or empty, of this release's format, and not in use."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_swarm.atomic import PARTIAL_PREFIX, write_file
from pulse_swarm.errors import UserError

FORMAT = 1
MODEL_FOLDER, CODE_FOLDER = "model", "code"  # a process that has met its run deletes these, and makes them anew
_KEYS = "identity.key", "organiser.key"
# What a backup or an interrupted first start may have left.
_OWN = {*_KEYS, "format", "lock", "manifest", "head", "peers", "port", "final", "orders", "commits", "events.jsonl"}
_SYSTEM_FILES = {"lost+found", ".DS_Store"}


class FolderInUseError(UserError):
    """Another process holds the state folder's lock."""


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds the lock of the state folder at `path`, which is made if need be."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _has_format(path):
            require_format(path)  # a later release's is left alone
        _require_ours(path)
        lock = (path / "lock").open("a+")
    except OSError as error:
        raise UserError(f"Cannot use {path} as a state folder: {error.strerror}. Pass another --state-dir.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FolderInUseError(
                f"The state folder {path} is in use by process {(path / 'lock').read_text()}. "
                "Stop that one, or give this one its own --state-dir."
            ) from None
        lock.truncate(0)
        print(os.getpid(), end="", file=lock, flush=True)
        if not _has_format(path):
            write_file(path / "format", f"{FORMAT}\n".encode())
        yield


def require_format(path: Path) -> None:
    try:
        found = (path / "format").read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path} is not a state folder. Give the --state-dir of a node or bootstrap.") from None
    if found != str(FORMAT):
        raise UserError(f"{path} has state format {found[:20]!r}, and this release reads {FORMAT}. Upgrade.")


def _require_ours(path: Path) -> None:
    """Refuses all but an empty folder, a state folder or a backup's keys, since a process deletes files in its own."""
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(PARTIAL_PREFIX)} - _SYSTEM_FILES
    has_key = any(_holds(path / name, rb"\x08\x01\x12\x40.{64}") for name in _KEYS)
    has_lock = _holds(path / "lock", rb"\d*")
    has_blobs = any(re.fullmatch("[0-9a-f]{64}", blob.name) for blob in path.glob("blobs/*"))
    if (path / "blobs").is_dir() and has_key + has_lock + has_blobs + _has_format(path) >= 2:  # the rest may be damaged
        foreign = set() if has_blobs or "manifest" in names else names & {MODEL_FOLDER, CODE_FOLDER}
    elif has_key or (has_lock and _has_format(path)):
        foreign = names - _OWN
    else:
        foreign = names - {"lock"} if has_lock else names
    if foreign:
        raise UserError(
            f"{path} is not a state folder, and has files of its own, such as {min(foreign)!r}. "
            "Give --state-dir a new or empty folder."
        )


def _has_format(path: Path) -> bool:
    return _holds(path / "format", rb"\d+\s*")


def _holds(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.fullmatch(pattern, file.read(100), re.DOTALL) is not None
