"""A process's state folder: its key, its run, and the commits and blobs that it holds."""

import fcntl
import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Self

import psutil

from pulse_swarm.atomic import remove_partials, staged_folder, write_file
from pulse_swarm.errors import DamageError, PeerError, UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import Commit, Finality, Manifest, Order
from pulse_swarm.protocol.wire import Kind, Signable, Signed, sign, verify
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.store.ownership import has_format, require_ours

FORMAT = 1
CODE_FOLDER = "code"
RESTORED_NOTE = "restored"
_MODEL_FOLDER = "model"


class FolderInUseError(UserError):
    pass


class StateFolder:
    """Every write is atomic, and a name is written after what it names. So reading needs no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: deque[str] = deque()
        """The files that were found damaged and have not been reported yet. Any thread may add to it."""
        self.blobs = Blobs(path / "blobs", self.damage.append, self._room)
        self.max_bytes: int | None = None
        """No blob is stored beyond it."""
        self.checkpoint_bytes = 0
        """To leave room for, before there is one."""
        self._unreadable_orders: set[str] = set()
        self.events_file = path / "events.jsonl"
        self.rewards_log = path / "rewards.log"
        self.checkpoint_file = path / "trainer.safetensors"
        try:
            found = (path / "format").read_text(errors="replace").strip()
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
            if has_format(path):
                cls(path)  # a later release's is left alone
            require_ours(path, made_anew=(_MODEL_FOLDER, CODE_FOLDER))
            lock = (path / "lock").open("a+")
        except OSError as error:
            raise UserError(
                f"Cannot use {path} as a state folder: {error.strerror}. Pass another --state-dir."
            ) from None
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
            if not has_format(path):
                write_file(path / "format", f"{FORMAT}\n".encode())
            folder = cls(path)
            remove_partials(path)
            if folder.has_key("organiser") and not (path / "blobs").is_dir():  # only its keys were backed up
                folder.set_note(RESTORED_NOTE, "")
            (path / "blobs").mkdir(exist_ok=True)
            folder.blobs.scrub()
            yield folder

    def is_in_use(self) -> bool:
        """By the process that the lock names. Trying the lock itself could keep a starting one out."""
        owner = self.note("lock") or ""
        return owner.isdecimal() and psutil.pid_exists(int(owner))

    @cached_property
    def is_restored(self) -> bool:
        """Whether this is a backup of the organiser's folder, which may lack orders and final commits."""
        return self.note(RESTORED_NOTE) is not None

    def mark_caught_up(self) -> None:
        self._delete(RESTORED_NOTE)
        self.is_restored = False

    def has_key(self, name: str) -> bool:
        return self._load(f"{name}.key") is not None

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
        content = self._load(name)
        return None if content is None else content.decode(errors="replace").strip()

    def set_note(self, name: str, text: str) -> None:
        self._store(name, f"{text}\n".encode())

    def last_port(self, note: str) -> list[int]:
        """Returns the port that a note names, if it names one."""
        port = self.note(note) or ""
        return [int(port)] if port.isdecimal() and int(port) <= 65535 else []

    def record(self, name: str, kind: type[Kind]) -> Kind | None:
        signed = self._read(kind, name)
        return signed.body if signed else None

    def set_record(self, name: str, record: Signable) -> None:
        """Stored as a signed message, which gives it a version and shows any damage."""
        self._store(name, sign(self._own_key, record).raw)

    def run(self) -> Signed[Manifest] | None:
        return self._read(Manifest, "manifest")

    def pin(self, run: Signed[Manifest]) -> None:
        """A folder belongs to the first run that it meets."""
        pinned = self.run()
        if pinned is None:
            self._store("manifest", run.raw)
        elif pinned != run:
            raise UserError(
                f"{self.path} belongs to the run {pinned.body.settings.name!r} ({pinned.id[:12]}), not to "
                f"{run.body.settings.name!r} ({run.id[:12]}). Pass another --state-dir."
            )

    def save_commits(self, *commits: Signed[Commit]) -> None:
        for commit in commits:
            if self._load(f"commits/{commit.id}") != commit.raw:
                self._store(f"commits/{commit.id}", commit.raw)

    def save_orders(self, *orders: Signed[Order]) -> None:
        for order in orders:
            self._store(f"orders/{order.id}", order.raw)

    def orders(self, run: Signed[Manifest], besides: Collection[Signed[Order]] = ()) -> list[Signed[Order]]:
        """One that is damaged is reported once and passed over, until a peer supplies it again."""
        known, found = self._unreadable_orders.union(order.id for order in besides), []
        for name in (name for name in self._names_in("orders") if name not in known):
            if (order := self._read(Order, f"orders/{name}")) and (order.author, order.body.run) == (
                run.author,
                run.id,
            ):
                found.append(order)
            else:
                self._unreadable_orders.add(name)
        return found

    def post(self, order: Signed[Order]) -> None:
        """Leaves an order in the outbox, for the bootstrap to number and send out."""
        self._store(f"outbox/{order.id}", order.raw)

    def outbox(self) -> list[Signed[Order]]:
        """Returns the orders that the bootstrap has yet to send out, oldest first."""
        posted = (self._read(Order, f"outbox/{name}") for name in self._names_in("outbox"))
        return sorted(filter(None, posted), key=lambda order: order.body.number)

    def clear_outbox(self, sent: Signed[Order] | None = None) -> None:
        """Removes an order that has been sent out, or else the files that are damaged."""
        for name in [sent.id] if sent else self._names_in("outbox"):
            if sent or self._read(Order, f"outbox/{name}") is None:
                self._delete(f"outbox/{name}")

    def has_finality(self) -> bool:
        """Whether a finality is stored, whole or not."""
        return self._load("final") is not None

    def finality(self) -> Signed[Finality] | None:
        return self._read(Finality, "final")

    def save_finality(self, finality: Signed[Finality]) -> None:
        self._store("final", finality.raw)

    def count_orders(self) -> int:
        return len(self._names_in("orders"))

    def load_commit(self, commit_id: str) -> Signed[Commit]:
        commit = self._read(Commit, f"commits/{commit_id}") if re.fullmatch("[0-9a-f]{64}", commit_id) else None
        if commit is None or commit.id != commit_id:
            raise DamageError(f"commit {commit_id[:12]!r} is missing or altered")
        return commit

    def load_history(self, chain: Chain, newest: str) -> CommitHeader:
        """Adds the stored commits that lead to `newest` to the chain. Raises `DamageError` if one is not whole."""
        commits, wanted = [], newest
        while wanted not in chain:
            commits.append(self.load_commit(wanted))
            wanted = commits[-1].body.parent
        for commit in reversed(commits):
            chain.add(commit)
        return chain[newest]

    def load_head(self, chain: Chain) -> CommitHeader:
        """Returns the best commit that this folder holds, for a command that reads it. Orders in the outbox count."""
        chain.obey(chain.orders.merged(self.outbox()))
        return self._load_head(chain)

    def salvage_head(self, chain: Chain) -> CommitHeader:
        """Returns the best commit that this folder holds, for its process. After damage it uses what is left."""
        try:
            return self._load_head(chain)
        except DamageError:
            self.damage.append("head")
        commits = [c for name in self._names_in("commits") if (c := self._read(Commit, f"commits/{name}"))]
        for commit in sorted(commits, key=lambda commit: commit.body.round):
            with suppress(PeerError):
                chain.add(commit)
        self._load_finality(chain)
        return chain.choose(commit.id for commit in commits)

    def model_folder(self, manifest: Manifest) -> Path:
        """The base model's blobs under their file names, as transformers wants them. Made anew, as they are checked."""
        folder = self.path / _MODEL_FOLDER
        shutil.rmtree(folder, ignore_errors=True)
        with staged_folder(folder) as staged:
            for name, blob in manifest.model_files.items():
                try:
                    os.link(self.blobs.path(blob), staged / name)
                except OSError:  # not every file system has hard links
                    shutil.copyfile(self.blobs.path(blob), staged / name)
        return folder

    def code_folder(self, manifest: Manifest) -> Path:
        """The run's reward files, made anew from their blobs. They are copies, since code may change its own files."""
        folder = self.path / CODE_FOLDER
        shutil.rmtree(folder, ignore_errors=True)
        with staged_folder(folder) as staged:
            for name, blob in manifest.code_files.items():
                (staged / name).write_bytes(self.blobs.read(blob))
        return folder

    def bytes_besides_blobs(self) -> int:
        """The checkpoint counts twice, since the next is written before this one goes."""
        others = _bytes_at(self.path, besides=("blobs", _MODEL_FOLDER, self.checkpoint_file.name))
        return others + 2 * max(_bytes_at(self.checkpoint_file), self.checkpoint_bytes)

    def damaged(self, what: str) -> UserError:
        return UserError(f"The state folder {self.path} is damaged: {what}. Start its process to have it repaired.")

    def _load_head(self, chain: Chain) -> CommitHeader:
        chain.obey(chain.orders.merged(self.orders(chain.run)))
        with suppress(DamageError):
            self.load_history(chain, chain.orders.anchor or chain.root.id)
        self._load_finality(chain)
        return chain.choose([self.load_history(chain, self.note("head") or chain.root.id).id])

    def _load_finality(self, chain: Chain) -> None:
        if finality := self.finality():
            with suppress(DamageError):
                self.load_history(chain, finality.body.position.commit)
            if chain.can_take(finality):
                chain.finalise(finality)

    def _room(self) -> float:
        if self.max_bytes is None:
            return inf
        blobs = [*self.blobs.sizes().values(), *(arrival.size for arrival in list(self.blobs.arriving.values()))]
        return self.max_bytes - self.bytes_besides_blobs() - sum(blobs)

    @cached_property
    def _own_key(self) -> Identity:
        return self.key()

    def _read(self, kind: type[Kind], name: str) -> Signed[Kind] | None:
        content = self._load(name)
        try:
            return None if content is None else verify(kind, content)
        except PeerError:
            if name not in self.damage:
                self.damage.append(name)
            return None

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
    """Of a file, or of all in a folder. Links are not followed, and what vanishes meanwhile counts for nothing."""
    try:
        if not stat.S_ISDIR((status := path.lstat()).st_mode):
            return status.st_size
        return sum(_bytes_at(entry) for entry in path.iterdir() if entry.name not in besides)
    except (FileNotFoundError, PermissionError):  # such as the lost+found of a disk of its own
        return 0
