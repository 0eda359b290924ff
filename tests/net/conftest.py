import asyncio

import pytest

from pulse_swarm.net.address import LOOPBACK, NetworkConfig
from support.peers import Peer, eventually


@pytest.fixture
async def start_peer():
    """Starts a peer that has the given ones as its entry points, and is connected to them."""
    lives = []

    async def start(*known, role="trainer", listen=LOOPBACK, limit=None):
        peer = Peer()
        lives.append(
            asyncio.create_task(peer.live(role, NetworkConfig([other.address for other in known], listen), limit))
        )
        await eventually(lambda: peer.network or (lives[-1].done() and lives[-1].result()))
        for other in known:
            await peer.gets_through(other)
        return peer

    yield start
    for life in lives:
        life.cancel()
    results = await asyncio.gather(*lives, return_exceptions=True)
    assert all(isinstance(result, asyncio.CancelledError) for result in results), results
