"""A process's state folder, and the signed messages in it: its run's manifest, commits, orders and its own records."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pulse_swarm.errors import DamageError, PeerError, UserError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Commit, Finality, Order
from pulse_swarm.protocol.wire import Kind, Signable, Signed, sign, verify
from pulse_swarm.store.files import FolderFiles


class StateFolder(FolderFiles):
    """All that a process stores. Writes are atomic, and a name is written after what it names: readers take no lock."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._unreadable_orders: set[str] = set()

    def record(self, name: str, kind: type[Kind]) -> Kind | None:
        signed = self._read(kind, name)
        return signed.body if signed else None

    def set_record(self, name: str, record: Signable) -> None:
        """Stores a record signed with the folder's key, which gives it a version and shows any damage."""
        self._store(name, sign(self._own_key, record).raw)

    def run(self) -> Signed[Manifest] | None:
        return self._read(Manifest, "manifest")

    def pin(self, run: Signed[Manifest]) -> None:
        """Ties the folder to the first run that it meets. Raises `UserError` for any other."""
        if (pinned := self.run()) is None:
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
        """Returns the stored orders. One that is damaged is reported once and skipped, until a peer supplies it."""
        known, found = self._unreadable_orders.union(order.id for order in besides), []
        for name in (name for name in self._names_in("orders") if name not in known):
            order = self._read(Order, f"orders/{name}")
            if order and (order.author, order.body.run) == (run.author, run.id):
                found.append(order)
            else:
                self._unreadable_orders.add(name)
        return found

    def count_orders(self) -> int:
        return len(self._names_in("orders"))

    def post(self, order: Signed[Order]) -> None:
        """Leaves an order in the outbox, for the bootstrap to number and send out."""
        self._store(f"outbox/{order.id}", order.raw)

    def outbox(self) -> list[Signed[Order]]:
        """Returns the orders that the bootstrap has yet to send out, oldest first."""
        return sorted(self._read_all(Order, "outbox"), key=lambda order: order.body.number)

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
        chain.set_orders(chain.orders.merged(self.outbox()))
        return self._load_head(chain)

    def salvage_head(self, chain: Chain) -> CommitHeader:
        """Returns the best commit that this folder holds, for its process. After damage it uses what is left."""
        try:
            return self._load_head(chain)
        except DamageError:
            self.damage.append("head")
        commits = list(self._read_all(Commit, "commits"))
        for commit in sorted(commits, key=lambda commit: commit.body.round):
            with suppress(PeerError):
                chain.add(commit)
        self._load_finality(chain)
        return chain.choose(commit.id for commit in commits)

    def _load_head(self, chain: Chain) -> CommitHeader:
        chain.set_orders(chain.orders.merged(self.orders(chain.run)))
        with suppress(DamageError):
            self.load_history(chain, chain.orders.anchor or chain.root.id)
        self._load_finality(chain)
        return chain.choose([self.load_history(chain, self.note("head") or chain.root.id).id])

    def _load_finality(self, chain: Chain) -> None:
        if finality := self.finality():
            with suppress(DamageError):
                self.load_history(chain, finality.body.position.commit)
            if chain.can_finalise(finality):
                chain.finalise(finality)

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

    def _read_all(self, kind: type[Kind], folder: str) -> Iterator[Signed[Kind]]:
        return filter(None, (self._read(kind, f"{folder}/{name}") for name in self._names_in(folder)))
