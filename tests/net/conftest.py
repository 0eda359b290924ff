from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest

from pulse_swarm.net.address import LOOPBACK
from pulse_swarm.net.daemon import running_daemon
from pulse_swarm.net.directory import Directory
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.protocol.identity import Identity


@dataclass
class Peer:
    id: str
    identity: Identity
    p2p: object
    rpc: Rpc
    directory: Directory
    rejections: list


@pytest.fixture
async def start_peer():
    """Starts a real libp2p daemon on loopback, connected to the peers given."""
    async with AsyncExitStack() as stack:

        async def start(*known, stores=True):
            identity, rejections = Identity.generate(), []
            p2p = await stack.enter_async_context(running_daemon(identity, LOOPBACK, routes=stores))
            rpc = Rpc(p2p, lambda peer, reason: rejections.append((peer, reason)))
            directory = await Directory.start(p2p, identity, stores=stores)
            for other in known:
                await rpc.dial(await other.rpc.own_address())
                await directory.meet(other.id)
            return Peer(identity.peer_id, identity, p2p, rpc, directory, rejections)

        yield start
