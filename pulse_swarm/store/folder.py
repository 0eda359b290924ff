"""A process's state folder: its key, its run, and the commits and blobs that it holds."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pulse_swarm.errors import PeerError, UserError
from pulse_swarm.protocol.chain import Chain, Link
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import Commit, Manifest
from pulse_swarm.protocol.wire import Message, Signed, verify
from pulse_swarm.store.atomic import remove_partials, staged_folder, write_file
from pulse_swarm.store.blobs import Blobs

FORMAT = 1


class StateFolder:
    """Every write is atomic, and a name is written after what it names. So reading needs no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.blobs = Blobs(path / "blobs")
        self.events_file = path / "events.jsonl"
        self.checkpoint_file = path / "trainer.safetensors"
        try:
            found = (path / "format").read_text().strip()
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(f"{path} is not a state folder. Give the --state-dir of a node or bootstrap.") from None
        if found != str(FORMAT):
            raise UserError(f"{path} has state format {found[:20]!r}, and this release reads {FORMAT}. Upgrade.")

    @classmethod
    @contextmanager
    def claim(cls, path: Path) -> Iterator[Self]:
        """Opens the folder for writing, making it if need be. One process at a time may."""
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (path / "lock").open("a+")
        except OSError as error:
            raise UserError(
                f"Cannot use {path} as a state folder: {error.strerror}. Pass another --state-dir."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"The state folder {path} is in use by process {(path / 'lock').read_text()}. "
                    "Stop that one, or give this one its own --state-dir."
                ) from None
            lock.truncate(0)
            print(os.getpid(), end="", file=lock, flush=True)
            if not (path / "format").exists():
                write_file(path / "format", f"{FORMAT}\n".encode())
            folder = cls(path)
            remove_partials(path)
            (path / "blobs").mkdir(exist_ok=True)
            (path / "commits").mkdir(exist_ok=True)
            yield folder

    def key(self, name: str = "identity") -> Identity:
        """Made on first use, readable by its owner only."""
        path = self.path / f"{name}.key"
        if not path.exists():
            write_file(path, Identity.generate().key_file())
        try:
            return Identity.from_key_file(path.read_bytes())
        except ValueError:
            raise UserError(f"The key {path} is damaged. Restore it, or delete it to start as a new peer.") from None

    def note(self, name: str) -> str | None:
        """A one-line fact that outlives the process."""
        path = self.path / name
        return path.read_text().strip() if path.exists() else None

    def set_note(self, name: str, text: str) -> None:
        write_file(self.path / name, f"{text}\n".encode())

    def run(self) -> Signed[Manifest] | None:
        path = self.path / "manifest"
        return self._read(Manifest, path) if path.exists() else None

    def pin(self, run: Signed[Manifest]) -> None:
        """A folder belongs to the first run that it meets."""
        pinned = self.run()
        if pinned is None:
            write_file(self.path / "manifest", run.raw)
        elif pinned != run:
            raise UserError(
                f"{self.path} belongs to the run {pinned.body.settings.name!r} ({pinned.id[:12]}), not to "
                f"{run.body.settings.name!r} ({run.id[:12]}). Pass another --state-dir."
            )

    def save_commit(self, commit: Signed[Commit]) -> None:
        path = self.path / "commits" / commit.id
        if not path.exists():
            write_file(path, commit.raw)

    def load_history(self, chain: Chain, newest: str) -> Link:
        """Adds the stored commits that lead to `newest` to the chain."""
        commits, wanted = [], newest
        while wanted not in chain:
            commits.append(self._read(Commit, self.path / "commits" / wanted))
            wanted = commits[-1].body.parent
        for commit in reversed(commits):
            chain.add(commit)
        return chain[newest]

    def load_head(self, chain: Chain) -> Link:
        """The best commit that this folder holds with all that leads to it."""
        return self.load_history(chain, self.note("head") or chain.root.id)

    def model_folder(self, manifest: Manifest) -> Path:
        """The base model's blobs under their file names, as transformers wants them."""
        folder = self.path / "model"
        if not folder.exists():
            with staged_folder(folder) as staged:
                for name, blob in manifest.model_files.items():
                    try:
                        os.link(self.blobs.path(blob), staged / name)
                    except OSError:  # not every file system has hard links
                        shutil.copyfile(self.blobs.path(blob), staged / name)
        return folder

    def damaged(self, what: str) -> UserError:
        return UserError(f"The state folder {self.path} is damaged: {what}. Start again with a new --state-dir.")

    def _read(self, kind: type[Message], path: Path) -> Signed[Message]:
        try:
            return verify(kind, path.read_bytes())
        except (FileNotFoundError, PeerError):
            raise self.damaged(f"{path.relative_to(self.path)} is missing or altered") from None
