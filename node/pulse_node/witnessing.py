"""Checking the summed shards against the contributions, without fetching those. See docs/protocol.md."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from pulse_node.engine import Engine
from pulse_swarm.errors import PeerError, RefusedError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.protocol.checks import check_witness
from pulse_swarm.protocol.messages import BlobRef, Contribution, Witness
from pulse_swarm.protocol.methods import WITNESS, Testimony, WitnessRequest
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker

WITNESS_GRACES = 2


class Witnessing:
    def __init__(self, member: Member, worker: Worker, engine: Engine) -> None:
        self._member = member
        self._worker = worker
        self._engine = engine
        self._turn = asyncio.Lock()

    async def serve(self) -> None:
        await self._member.transport.serve(WITNESS, self._on_request)

    async def ask(self, contribution: Signed[Contribution], challenge: str) -> Signed[Witness]:
        """Raises `UnavailableError` without an answer, and `PeerError` for one that is beside the point."""
        member, request = self._member, WitnessRequest(contribution=contribution.id, challenge=challenge)
        if contribution.author == member.presence.me:
            return (await self._on_request(contribution.author, request)).witness
        method = replace(WITNESS, timeout_seconds=WITNESS_GRACES * member.settings.swarm.grace_seconds)
        witness = (await member.transport.call(contribution.author, method, request)).witness
        check_witness(witness, contribution, challenge)
        return witness

    async def trace(
        self, shard: int, owner: str, total: BlobRef, parts: Sequence[BlobRef], witnesses: Sequence[Signed[Witness]]
    ) -> tuple[str, str] | None:
        """Who is to blame for a sum that does not match its witnesses, and for what. The parts have been fetched."""
        try:
            if await self._worker.run(self._engine.reduce, shard, parts) != total:
                return owner, f"a wrong sum of shard {shard}"
        except BadShardError as error:
            return witnesses[error.position].author, str(error)
        for part, witness in zip(parts, witnesses, strict=True):
            try:
                await self._worker.run(self._engine.check_part, shard, part, witness.body)
            except PeerError:
                return witness.author, f"a false witness of its part of shard {shard}"
        return None

    async def _on_request(self, _peer: str, request: WitnessRequest) -> Testimony:
        """Not on the worker, which is busy with the outer step just then. Receipts can be read without the weights."""
        engine, blobs = self._engine, self._member.folder.blobs
        entry = next((entry for entry in engine.ledger.entries if entry.contribution.id == request.contribution), None)
        if entry is None:
            raise RefusedError("that contribution is not here")
        async with self._turn:
            marks = await asyncio.to_thread(engine.learning.marks, map(blobs.read, entry.receipts), request.challenge)
        witness = Witness(contribution=request.contribution, challenge=request.challenge, marks=marks)
        return Testimony(witness=sign(self._member.profile.identity, witness))
