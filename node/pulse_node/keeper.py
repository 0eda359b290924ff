"""Keeps a trainer's engine in step with the chain, and its state folder in step with the engine."""

import time

from pulse_node.engine import Engine
from pulse_swarm.protocol.chain import Link
from pulse_swarm.protocol.ledger import Ledger
from pulse_swarm.protocol.messages import Commit
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.checkpoint import Bookmark, load_checkpoint
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker

# Every round would wear out a volunteer's SSD. A crash loses the residual and Adam progress since, but no commit.
SAVE_SECONDS = 600.0
PRUNE_ROUNDS = 4


class Keeper:
    hashes_weights = True

    def __init__(self, member: Member, worker: Worker, engine: Engine) -> None:
        self._member = member
        self._worker = worker
        self._engine = engine
        self._saved: Bookmark | None = None
        self._saved_at = time.monotonic()

    async def advance(self, commit: Signed[Commit]) -> None:
        await self._member.fetcher.sums(commit.body)
        await self._worker.run(self._engine.verify, commit.body)
        await self._member.fetcher.patch(commit.body)  # here already, unless the proposer's release codes differently
        self._member.folder.save_commit(commit)  # before the engine moves, so that no checkpoint names a missing one
        await self._worker.run(self._engine.adopt, commit)

    async def rewind(self, to: Link) -> Link:
        chain, link, checkpoint = self._member.follower.chain, self._member.follower.chain.root, None
        if self._saved and chain.leads_to(self._saved.commit, to):
            link = chain[self._saved.commit]
            checkpoint = await self._worker.run(load_checkpoint, self._member.folder.checkpoint_file)
        await self._worker.run(self._engine.rewind, link, checkpoint)
        return link

    async def restore(self) -> Link:
        """Resumes from the checkpoint, if there is one, and returns where the engine then is."""
        folder, chain = self._member.folder, self._member.follower.chain
        if not folder.checkpoint_file.exists():
            return chain.root
        self._member.events.working("loading its saved state")
        checkpoint = await self._worker.run(load_checkpoint, folder.checkpoint_file)
        link = folder.load_history(chain, checkpoint.bookmark.commit)
        await self._worker.run(self._engine.restore, link, checkpoint)
        self._saved = checkpoint.bookmark
        return link

    async def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            await self.save()

    async def save(self) -> None:
        self._member.events.working("saving its state")
        await self._worker.run(self._save)
        self._member.events.emit("saved", round=self._member.follower.head.round)

    def prune(self) -> None:
        """Deletes contributions that neither the ledger nor its saved copy may need again. Call between rounds."""
        member = self._member
        if member.follower.head.round % PRUNE_ROUNDS:
            return
        wanted = {member.run.body.data, *member.run.body.model_files.values()}
        for commit in member.follower.chain.commits():
            wanted |= {commit.body.outcome.patch, *commit.body.sums}
        for ledger in (self._engine.ledger, self._saved.ledger if self._saved else Ledger()):
            wanted |= {blob for entry in ledger.entries for blob in (*entry.contribution.body.shards, *entry.receipts)}
        member.folder.blobs.keep_only(wanted)

    def _save(self) -> None:
        """One job, so that the bookmark matches the file even if the caller is cancelled."""
        self._saved, self._saved_at = self._engine.save(), time.monotonic()
