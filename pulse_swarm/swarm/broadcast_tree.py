"""Passing a new patch on from node to node, so that nobody has to upload it more than twice.

Those who want it line up at one peer, the usher. It serves the first two itself, sends the next two to the first, and
so on down a binary tree. Chunks are passed on as they arrive.
"""

from contextlib import suppress

from cachetools import FIFOCache

from pulse_swarm.errors import UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.messages import BlobRef, Commit
from pulse_swarm.protocol.methods import JOIN_TREE, TreeParent, TreeParents, TreeRequest
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.membership import Membership

FAN_OUT = 2
OPEN_LINES = 32


class BroadcastTree:
    def __init__(self, transport: Transport, membership: Membership) -> None:
        self._transport = transport
        self._membership = membership
        self._lines = FIFOCache[BlobRef, list[TreeParent]](OPEN_LINES)

    async def serve(self) -> None:
        await self._transport.serve(JOIN_TREE, self._on_place)

    async def suppliers(self, commit: Signed[Commit]) -> list[str]:
        """Whom to try for the commit's patch, in order. The list ends with the usher, or is empty without one."""
        if (usher := self._usher(commit.author)) is None:
            return []
        place = TreeRequest(patch=commit.body.outcome.patch, addresses=self._transport.addresses)
        with suppress(UnavailableError):
            ahead = (await self._transport.call(usher, JOIN_TREE, place)).suppliers
            for supplier in ahead:
                self._transport.locate(supplier.peer, "rollout", supplier.addresses)
            return [*(supplier.peer for supplier in ahead), usher]
        return []

    def _usher(self, proposer: str) -> str | None:
        """A bootstrap if there is one, since everyone is in touch with it and it has the best link."""
        bootstraps = [peer for peer, status in self._membership.live("bootstrap").items() if status.head]
        if self._membership.own.role == "bootstrap":
            return min((peer for peer in bootstraps if peer < self._membership.me), default=None)
        trainers = self._membership.live("trainer")
        return min(bootstraps, default=proposer if proposer in trainers else min(trainers, default=None))

    async def _on_place(self, peer: str, place: TreeRequest) -> TreeParents:
        line = self._lines.setdefault(place.patch, [])
        position = next((number for number, waiting in enumerate(line) if waiting.peer == peer), len(line))
        if position == len(line) < MAX_PEERS:
            line.append(TreeParent(peer=peer, addresses=place.addresses))
        ahead = []
        while (position := position // FAN_OUT - 1) >= 0:
            ahead.append(line[position])
        return TreeParents(suppliers=tuple(ahead))
