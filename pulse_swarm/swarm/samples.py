"""Passing training groups from trainers to the admitted bootstraps, and from those to admitted readers."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from pulse_swarm.errors import PeerError, RefusedError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.group_records import GroupFilter, GroupRecord
from pulse_swarm.protocol.methods import NOT_ADMITTED, POST_GROUP, READ_GROUPS, Groups, Nothing
from pulse_swarm.store.sample_log import SampleLog
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.membership import Membership


@dataclass(eq=False)
class SampleSharing:
    """Keeps the node's sample log. A group that does not arrive is not sent again."""

    log: SampleLog
    chain: Chain
    transport: Transport
    access: RunAccessPolicy
    membership: Membership

    async def serve(self) -> None:
        if self.membership.own.role == "bootstrap":
            await self.transport.serve(POST_GROUP, self._on_post)
            await self.transport.serve(READ_GROUPS, self._on_read)

    async def share(self, group: GroupRecord) -> None:
        async def send(peer: str) -> None:
            with suppress(UnavailableError):
                await self.transport.call(peer, POST_GROUP, group)

        self.log.add(group)
        # In an open run nobody is admitted, the organiser's bootstrap neither.
        orders, organiser = self.chain.orders, self.chain.finality and self.chain.finality.body.bootstrap
        bootstraps = self.membership.live("bootstrap")
        await asyncio.gather(*(send(peer) for peer in bootstraps if peer in orders.admitted or peer == organiser))

    async def _on_post(self, peer: str, group: GroupRecord) -> Nothing:
        if group.trainer != peer:
            raise PeerError("a training group of another trainer")
        self.log.add(group)
        return Nothing()

    async def _on_read(self, peer: str, wanted: GroupFilter) -> Groups:
        if not (self.access.is_insider(peer) or self.chain.orders.may_train(peer)):
            raise RefusedError(NOT_ADMITTED)
        return Groups(groups=wanted.pick(group for _, group in reversed(self.log.latest)))
