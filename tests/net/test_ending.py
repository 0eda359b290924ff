"""Ctrl-C reaches a process and its daemon at once."""

import asyncio
import gc
from contextlib import suppress

from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net import daemon
from pulse_swarm.net.address import NetworkConfig
from pulse_swarm.net.network import open_network
from pulse_swarm.protocol.identity import Identity
from support.peers import PATIENCE_SECONDS, eventually


async def test_a_network_ends_though_its_cancellation_is_lost_in_clearing_up_a_dead_daemon(monkeypatch):
    stop, clearing_up = daemon._stop, asyncio.Event()

    async def swallowing(p2p):
        if not clearing_up.is_set():
            clearing_up.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        await stop(p2p)

    monkeypatch.setattr(daemon, "_stop", swallowing)
    async with (
        asyncio.timeout(PATIENCE_SECONDS),
        open_network(Identity.generate(), "rollout", NetworkConfig([], listen=None), EventLog(None)) as network,
    ):
        network._life.p2p._child.kill()
        await clearing_up.wait()
    assert network._life is None


async def test_a_daemon_that_dies_with_requests_unread_leaves_no_traceback(start_peer, caplog):
    peer = await start_peer()
    peer.daemon.suspend()
    with suppress(TimeoutError):
        async with asyncio.timeout(0.1):
            await peer.p2p._client.control.add_unary_handler("unread", None)
    peer.daemon.kill()
    await eventually(lambda: peer.events_of("warning"))
    await peer.gets_through(await start_peer(peer))
    gc.collect()
    assert "never retrieved" not in caplog.text
