"""Keeps a trainer's engine in step with the chain, and its checkpoint in step with the engine."""

from collections.abc import Iterator

from pulse_node.engine import Engine
from pulse_swarm.changes import now
from pulse_swarm.errors import DamageError
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker

# Every round would wear out a volunteer's SSD. A crash loses the residual and Adam progress since, but no commit.
SAVE_SECONDS = 600.0


class Keeper:
    def __init__(self, member: Member, worker: Worker, engine: Engine) -> None:
        self._member = member
        self._worker = worker
        self._engine = engine
        self._saved_at = now()

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        if not is_checked or commit.body.outcome.patch not in self._member.folder.blobs:  # verifying stores it
            await self._worker.run(self._engine.verify, commit.body)
        await self._worker.run(self._engine.adopt, commit)

    async def jump(self, link: Link, snapshot: Snapshot | None) -> None:
        await self._worker.run(self._engine.jump, link, snapshot)

    async def snapshot(self, link: Link) -> Snapshot:
        self._member.events.working(f"storing a snapshot of round {link.round}")
        return await self._worker.run(self._engine.snapshot)

    def blobs_in_use(self) -> Iterator[BlobRef]:
        for entry in self._engine.ledger.entries:
            yield from (*entry.contribution.body.shards, *entry.receipts)

    async def restore(self) -> Link:
        """Resumes from the checkpoint, if there is one, and returns where the engine then is."""
        member = self._member
        if member.folder.checkpoint_file.exists():
            member.events.working("loading its saved state")
        commit = await self._worker.run(self._engine.restore)
        try:
            link = member.folder.load_history(member.chain, commit)
        except DamageError:
            link = None
        if self._engine.is_unsaved:
            member.events.emit(
                "unsaved", saved_round=link.round if link and member.folder.checkpoint_file.exists() else None
            )
        return link if await self._worker.run(self._engine.resume_at, link) and link else member.chain.root

    async def save_if_due(self) -> None:
        if now() - self._saved_at >= SAVE_SECONDS:
            await self.save()

    async def save(self) -> None:
        self._member.events.working("saving its state")
        self._saved_at = now()
        await self._worker.run(self._engine.save)
        self._member.events.emit("saved", round=self._member.follower.head.round)
