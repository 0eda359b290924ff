"""The unsigned files of a state folder (keys, notes and blobs), and the disk space that the folder may take."""

import os
import shutil
import stat
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Self

import psutil

from pulse_swarm.atomic import remove_partials, staged_folder, write_file
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.store.ownership import CODE_FOLDER, MODEL_FOLDER, locked, require_format

RESTORED_NOTE = "restored"


class FolderFiles:
    """Reads and writes a state folder's files by name. `StateFolder` adds the signed messages."""

    def __init__(self, path: Path) -> None:
        require_format(path)
        self.path = path
        self.damage: deque[str] = deque()
        """The files that were found damaged and have not been reported yet. Any thread may add to it."""
        self.blobs = Blobs(path / "blobs", self.damage.append, self._room)
        self.events_file = path / "events.jsonl"
        self.samples_file = path / "samples.jsonl"
        self.rewards_log = path / "rewards.log"
        self.vllm_log = path / "vllm.log"
        self.checkpoint_file = path / "trainer.safetensors"
        self.limit_disk(None)

    @classmethod
    @contextmanager
    def claim(cls, path: Path) -> Iterator[Self]:
        """Opens the folder for writing, making it if need be, and removes half-written files and damaged blobs."""
        with locked(path):
            folder = cls(path)
            remove_partials(path)
            if folder.has_key("organiser") and not (path / "blobs").is_dir():  # only its keys were backed up
                folder.mark_restored()
            (path / "blobs").mkdir(exist_ok=True)
            folder.blobs.scrub()
            yield folder

    def is_in_use(self) -> bool:
        """Whether the process that the lock names is alive. Trying the lock itself could keep a starting one out."""
        owner = self.note("lock") or ""
        return owner.isdecimal() and psutil.pid_exists(int(owner))

    @cached_property
    def is_restored(self) -> bool:
        """Whether this is the organiser's folder, and may lack orders and final commits: a backup, or damaged."""
        return self.note(RESTORED_NOTE) is not None

    def mark_restored(self) -> None:
        self.set_note(RESTORED_NOTE, "")
        self.is_restored = True

    def mark_caught_up(self) -> None:
        self._delete(RESTORED_NOTE)
        self.is_restored = False

    def has_key(self, name: str) -> bool:
        return self._load(f"{name}.key") is not None

    def key(self, name: str = "identity") -> Identity:
        """Returns one of the folder's keys. It is made on first use, readable by its owner only."""
        path = self.path / f"{name}.key"
        if not path.exists():
            write_file(path, Identity.generate().key_file())
        try:
            return Identity.from_key_file(path.read_bytes())
        except ValueError:
            raise UserError(f"The key {path} is damaged. Restore it, or delete it to start as a new peer.") from None

    def note(self, name: str) -> str | None:
        """Returns a note: one line of text that outlives the process."""
        content = self._load(name)
        return None if content is None else content.decode(errors="replace").strip()

    def set_note(self, name: str, text: str) -> None:
        self._store(name, f"{text}\n".encode())

    @property
    def run_file(self) -> Path:
        """The run file that the organiser's bootstrap was last started with. It is noted relative to the folder."""
        return Path(os.path.relpath(self.path.resolve() / (self.note("run-file") or "../run.toml")))

    def note_run_file(self, path: Path) -> None:
        self.set_note("run-file", os.path.relpath(path.absolute(), self.path.resolve()))

    def last_port(self, note: str) -> list[int]:
        """Returns the port that a note names, if it names one."""
        port = self.note(note) or ""
        return [int(port)] if port.isdecimal() and int(port) <= 65535 else []

    def model_folder(self, manifest: Manifest) -> Path:
        """Links the base model's blobs under their file names. The folder is made anew, as only blobs are checked."""
        shutil.rmtree(folder := self.path / MODEL_FOLDER, ignore_errors=True)
        with staged_folder(folder) as staged:
            for name, blob in manifest.model_files.items():
                try:
                    os.link(self.blobs.path(blob), staged / name)
                except OSError:  # not every file system has hard links
                    shutil.copyfile(self.blobs.path(blob), staged / name)
        return folder

    def code_folder(self, manifest: Manifest) -> Path:
        """Writes the run's reward files anew from their blobs. They are copies, since code may change its own files."""
        shutil.rmtree(folder := self.path / CODE_FOLDER, ignore_errors=True)
        with staged_folder(folder) as staged:
            for name, blob in manifest.code_files.items():
                (staged / name).write_bytes(self.blobs.read(blob))
        return folder

    def limit_disk(self, max_bytes: int | None, checkpoint_bytes: int = 0) -> None:
        """Refuses blobs that would take the folder over `max_bytes`, leaving room for a checkpoint of that size."""
        self._max_bytes, self._checkpoint_bytes = max_bytes, checkpoint_bytes

    def bytes_besides_blobs(self) -> int:
        """Measures all but the blobs. The checkpoint counts twice, since the next is written before this one goes."""
        others = _bytes_at(self.path, besides=("blobs", MODEL_FOLDER, self.checkpoint_file.name))
        return others + 2 * max(_bytes_at(self.checkpoint_file), self._checkpoint_bytes)

    def damaged(self, what: str) -> UserError:
        return UserError(f"The state folder {self.path} is damaged: {what}. Start its process to have it repaired.")

    def _room(self) -> float:
        return (
            inf if self._max_bytes is None else self._max_bytes - self.bytes_besides_blobs() - self.blobs.total_bytes()
        )

    def _load(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def _store(self, name: str, content: bytes) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        write_file(self.path / name, content)

    def _delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def _names_in(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.path / folder).glob("[!.]*"))


def _bytes_at(path: Path, besides: Collection[str] = ()) -> int:
    """Measures a file or a folder. Links are not followed, and what vanishes meanwhile counts for nothing."""
    try:
        if not stat.S_ISDIR((status := path.lstat()).st_mode):
            return status.st_size
        return sum(_bytes_at(entry) for entry in path.iterdir() if entry.name not in besides)
    except (FileNotFoundError, PermissionError):  # such as the lost+found of a disk of its own
        return 0
