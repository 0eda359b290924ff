"""Telling a state folder from somebody else's. A process replaces and deletes files in its own."""

import re
from collections.abc import Collection
from pathlib import Path

from pulse_swarm.atomic import PARTIAL_PREFIX
from pulse_swarm.errors import UserError

_KEYS = "identity.key", "organiser.key"
# What a backup or an interrupted first start may have left.
_OWN_FILES = {
    *_KEYS,
    "format",
    "lock",
    "manifest",
    "head",
    "peers",
    "port",
    "final",
    "orders",
    "commits",
    "events.jsonl",
}
_SYSTEM_FILES = {"lost+found", ".DS_Store"}


def require_ours(path: Path, made_anew: Collection[str]) -> None:
    """Raises `UserError` unless the folder is empty, a state folder, or keys and a manifest from a backup.

    `made_anew` names the subfolders that a process deletes once it has met its run.
    """
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(PARTIAL_PREFIX)} - _SYSTEM_FILES
    has_key = any(_holds(path / name, rb"\x08\x01\x12\x40.{64}") for name in _KEYS)
    has_lock = _holds(path / "lock", rb"\d*")
    has_blobs = any(re.fullmatch("[0-9a-f]{64}", blob.name) for blob in path.glob("blobs/*"))
    if (path / "blobs").is_dir() and has_key + has_lock + has_blobs + has_format(path) >= 2:  # the rest may be damaged
        foreign = set() if has_blobs or "manifest" in names else names.intersection(made_anew)
    elif has_key or (has_lock and has_format(path)):
        foreign = names - _OWN_FILES
    else:
        foreign = names - {"lock"} if has_lock else names
    if foreign:
        raise UserError(
            f"{path} is not a state folder, and has files of its own, such as {min(foreign)!r}. "
            "Give --state-dir a new or empty folder."
        )


def has_format(path: Path) -> bool:
    """Whether the folder has a version number where a state folder does."""
    return _holds(path / "format", rb"\d+\s*")


def _holds(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.fullmatch(pattern, file.read(100), re.DOTALL) is not None
