"""Copying the organiser's state folder, while its bootstrap runs or not."""

import shutil
from contextlib import suppress
from pathlib import Path

from pulse_swarm.atomic import PARTIAL_PREFIX, staged_folder, writing_to
from pulse_swarm.errors import UserError
from pulse_swarm.store.files import RESTORED_NOTE
from pulse_swarm.store.folder import StateFolder

MAX_PASSES = 10
# Copied in turn: an order names a commit, and a commit names blobs. With the outbox, a restore would repeat its orders.
_CONTENTS = "orders", "commits", "blobs"
# The records that name what pruning removes. If one changes during a pass, the copy may lack what it named.
_PRUNED = "snapshots", "best", "best-final"
_LEFT_OUT = "lock", "events.*", "samples.*", f"{PARTIAL_PREFIX}*"


def back_up(folder: StateFolder, out: Path) -> StateFolder:
    """Writes a state folder that holds the whole run, and marks it as a backup."""
    with writing_to(out), staged_folder(out) as staged:
        if not any(_copy(folder.path, staged) for _ in range(MAX_PASSES)):
            raise UserError("The run moves on faster than it can be copied. Pause it, and try again.")
        (staged / RESTORED_NOTE).write_text("\n")
    out.chmod(0o700)
    return StateFolder(out)


def _copy(source: Path, target: Path) -> bool:
    """Copies the records, and whatever contents are new. Returns whether the two belong together."""
    for path in source.iterdir():
        if path.is_file() and not any(map(path.match, _LEFT_OUT)):
            shutil.copy(path, target)
    for name in _CONTENTS:
        (target / name).mkdir(exist_ok=True)
        for path in (source / name).glob("[!.]*"):
            with suppress(FileNotFoundError):
                if path.is_file() and not (target / name / path.name).exists():
                    shutil.copy(path, target / name)
    return all(_read(source / name) == _read(target / name) for name in _PRUNED)


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None
