"""Checking the summed shards against the contributions, without fetching those. See docs/protocol.md."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pulse_node.compute_thread import ComputeThread
from pulse_node.trainer_state import TrainerState
from pulse_swarm.errors import PeerError, RefusedError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import BlobRef, ConfigRef
from pulse_swarm.protocol.messages import Attestation, Contribution
from pulse_swarm.protocol.methods import ATTEST, AttestationReply, AttestationRequest
from pulse_swarm.protocol.validation import check_attestation
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.store.blobs import Blobs

TIMEOUT_GRACE_PERIODS = 2


@dataclass(eq=False)
class Attestations:
    """Asks contributors for linear sketches of their shards, answers such requests, and traces a wrong sum."""

    identity: Identity
    transport: Transport
    blobs: Blobs
    exchange: ComputeThread
    state: TrainerState
    grace_seconds: float
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def serve(self) -> None:
        await self.transport.serve(ATTEST, self._on_request)

    async def ask(self, contribution: Signed[Contribution], challenge: str) -> Signed[Attestation]:
        """Gets a contributor's attestation. Raises `UnavailableError` without one, and `PeerError` for a wrong one."""
        request = AttestationRequest(contribution=contribution.id, challenge=challenge)
        if contribution.author == self.identity.peer_id:
            return (await self._on_request(contribution.author, request)).attestation
        method = replace(ATTEST, timeout_seconds=TIMEOUT_GRACE_PERIODS * self.grace_seconds)
        attestation = (await self.transport.call(contribution.author, method, request)).attestation
        check_attestation(attestation, contribution, challenge)
        return attestation

    async def trace(
        self,
        shard: int,
        owner: str,
        total: BlobRef,
        parts: Sequence[BlobRef],
        steps: tuple[int, ...],
        attestations: Sequence[Signed[Attestation]],
        config: ConfigRef | None,
    ) -> tuple[str, str] | None:
        """Returns who is to blame for a sum that does not match its attestations, and why. The parts are on disk."""
        try:
            if await self.exchange.run(self.state.shared.reduce, shard, parts, steps, config) != total:
                return owner, f"a wrong sum of shard {shard}"
        except BadShardError as error:
            return attestations[error.position].author, str(error)
        for part, its_steps, attestation in zip(parts, steps, attestations, strict=True):
            try:
                await self.exchange.run(self.state.shared.check_part, shard, part, its_steps, attestation.body, config)
            except PeerError:
                return attestation.author, f"a false attestation of its part of shard {shard}"
        return None

    async def _on_request(self, _peer: str, request: AttestationRequest) -> AttestationReply:
        """Sketches a contribution. It avoids the exchange thread, which is busy with the outer step just then."""
        entry = next(
            (entry for entry in self.state.sent_log.entries if entry.contribution.id == request.contribution), None
        )
        if entry is None:
            raise RefusedError("that contribution is not here")
        async with self._turn:
            sketches = await asyncio.to_thread(
                self.state.parts.outer.sketches, map(self.blobs.read, entry.local_copies), request.challenge
            )
        attestation = Attestation(contribution=request.contribution, challenge=request.challenge, sketches=sketches)
        return AttestationReply(attestation=sign(self.identity, attestation))
