"""A broadcast tree for each new patch, so that no node has to upload it more than twice.

Nodes that want the patch ask one peer, the root, for their parents. The root serves the first two itself, sends the
next two to the first, and so on down a binary tree. Chunks are passed on as they arrive.
"""

from contextlib import suppress

from cachetools import FIFOCache

from pulse_swarm.errors import UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Commit
from pulse_swarm.protocol.methods import JOIN_TREE, TreeParent, TreeParents, TreeRequest
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.membership import Membership

FAN_OUT = 2
MAX_TREES = 32


class BroadcastTree:
    """Joins the trees of other roots, and builds those whose root is this node."""

    def __init__(self, transport: Transport, membership: Membership) -> None:
        self._transport = transport
        self._membership = membership
        self._trees = FIFOCache[BlobRef, list[TreeParent]](MAX_TREES)

    async def serve(self) -> None:
        await self._transport.serve(JOIN_TREE, self._on_join)

    async def join(self, commit: Signed[Commit]) -> list[str]:
        """Returns this node's ancestors in the tree of a commit's patch, from its parent to the root, if it has one."""
        if (root := self._root(commit.author)) is None:
            return []
        request = TreeRequest(patch=commit.body.outcome.patch, addresses=self._transport.addresses)
        with suppress(UnavailableError):
            parents = (await self._transport.call(root, JOIN_TREE, request)).parents
            for parent in parents:
                self._transport.locate(parent.peer, "rollout", parent.addresses)
            return [*(parent.peer for parent in parents), root]
        return []

    def _root(self, proposer: str) -> str | None:
        """Returns a bootstrap if there is one, since every node is connected to it and it has the best uplink."""
        bootstraps = [peer for peer, status in self._membership.live("bootstrap").items() if status.head]
        if self._membership.own.role == "bootstrap":
            return min((peer for peer in bootstraps if peer < self._membership.me), default=None)
        trainers = self._membership.live("trainer")
        return min(bootstraps, default=proposer if proposer in trainers else min(trainers, default=None))

    async def _on_join(self, peer: str, request: TreeRequest) -> TreeParents:
        nodes = self._trees.setdefault(request.patch, [])
        position = next((number for number, node in enumerate(nodes) if node.peer == peer), len(nodes))
        if position == len(nodes) < MAX_PEERS:
            nodes.append(TreeParent(peer=peer, addresses=request.addresses))
        parents = []
        while (position := position // FAN_OUT - 1) >= 0:
            parents.append(nodes[position])
        return TreeParents(parents=tuple(parents))
