"""What one stranger can take from a daemon, and what happens then."""

import asyncio
import sys
from contextlib import AsyncExitStack

import psutil
import pytest

from net.strangers import room_for_files, stranger_at
from pulse_swarm.errors import UserError
from pulse_swarm.net import daemon_limits, relay, watchdog
from pulse_swarm.net.daemon import MAX_CONNECTIONS
from pulse_swarm.net.daemon_limits import MEMORY_VARIABLE, MIN_MEMORY_BYTES, MemoryLimit
from pulse_swarm.net.transport import AccessPolicy
from pulse_swarm.protocol.identity import Identity
from support.peers import PATIENCE_SECONDS, eventually

MAX_REQUESTS = 2 * MIN_MEMORY_BYTES // (4 << 20)  # twice what the daemon may hold


class Admitting(AccessPolicy):
    def __init__(self, *peers):
        self._peers = peers

    def knows(self, peer):
        return peer in self._peers


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setenv(MEMORY_VARIABLE, str(MIN_MEMORY_BYTES // 10**6))


async def load_until(condition, stranger):
    """Slowly enough that the watchdog sees every level, though the limit is small and the link is loopback."""
    for _ in range(MAX_REQUESTS):
        if await condition():
            return
        await stranger.leave_request_unfinished()
        await asyncio.sleep(watchdog.MEMORY_CHECK_SECONDS / 4)
    pytest.fail("the daemon held it all")


@pytest.mark.usefixtures("small_memory")
async def test_a_stranger_that_fills_the_daemon_is_disconnected_and_an_admitted_peer_is_not(start_peer):
    node = await start_peer()
    first, bystander = node.daemon, await start_peer(node, role="rollout")
    async with stranger_at(node.address) as admitted, stranger_at(node.address) as stranger:
        node.network.enforce(Admitting(admitted.id))
        await load_until(stranger.is_disconnected, stranger)  # a request that crosses a hang-up dials again
        async with asyncio.timeout(PATIENCE_SECONDS):
            while first.memory_info().rss >= MemoryLimit(MIN_MEMORY_BYTES).disconnect_bytes:
                await bystander.gets_through(node)  # Go collects garbage only when it allocates
                await asyncio.sleep(watchdog.MEMORY_CHECK_SECONDS)
        assert await admitted.is_connected()
    await bystander.gets_through(node)
    assert node.daemon == first
    assert "disconnecting the peers that are not admitted" in node.events_of("warning")[0]["text"]


@pytest.mark.slow
@pytest.mark.usefixtures("small_memory")
async def test_a_daemon_that_outgrows_its_memory_is_replaced_on_the_same_port(start_peer):
    node = await start_peer()
    first, address = node.daemon, node.address
    async with stranger_at(address) as admitted:
        node.network.enforce(Admitting(admitted.id))
        await load_until(lambda: asyncio.sleep(0, not first.is_running()), admitted)
    await eventually(lambda: any("took more than 200 MB" in event["text"] for event in node.events_of("warning")))
    await start_peer(node)
    assert node.address == address


@pytest.mark.slow
async def test_a_peer_with_too_many_connections_loses_them(start_peer, monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_CONNECTIONS_PER_PEER", 1)
    node, identity = await start_peer(), Identity.generate()
    async with AsyncExitStack() as stack:
        modest, *twins = [
            await stack.enter_async_context(stranger_at(node.address, key)) for key in (None, identity, identity)
        ]
        for twin in twins:
            await twin.wait_until_disconnected()
        assert await modest.is_connected()
    assert set(node.rejections) == {(identity.peer_id, "more than 1 connections")}


@pytest.mark.slow
async def test_a_relay_gives_a_peer_the_circuits_of_the_largest_run_and_no_more_than_its_limit(start_peer):
    bootstrap = await start_peer(role="bootstrap")
    async with AsyncExitStack() as stack:
        trainer, caller, late = [await stack.enter_async_context(stranger_at(bootstrap.address)) for _ in range(3)]
        stack.enter_context(room_for_files(2 * relay.MAX_CIRCUITS_PER_PEER))
        for peer in (trainer, late):
            await peer.accept_circuits()
        opened = [await caller.open_circuit(trainer, size=1) for _ in range(relay.MAX_CIRCUITS_PER_PEER)]
        assert sum(opened) == len(opened) >= 2 * 255 + 1000
        assert not await caller.open_circuit(late)
        assert not await late.open_circuit(trainer)
    assert not bootstrap.events_of("warning")


@pytest.mark.slow
async def test_a_stranger_that_keeps_reconnecting_does_not_use_up_the_reservations(start_peer):
    bootstrap = await start_peer(role="bootstrap")
    async with stranger_at(bootstrap.address) as stranger:
        for _ in range(MAX_CONNECTIONS + 1):
            await stranger.reserve_and_reconnect()
    newcomer = await start_peer(bootstrap, listen=None)
    assert await relay.reserve(newcomer.p2p, bootstrap.id) == relay.RelayLimit()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows another process's limits")
async def test_the_daemon_cannot_raise_its_limit_on_open_files(start_peer, monkeypatch):
    monkeypatch.setattr(daemon_limits, "MAX_OPEN_FILES", 500)
    assert (await start_peer()).daemon.rlimit(psutil.RLIMIT_NOFILE) == (500, 500)


@pytest.mark.parametrize("text", ["2GB", "199", "-1"])
def test_a_memory_limit_that_makes_no_sense_is_refused(text, monkeypatch):
    monkeypatch.setenv(MEMORY_VARIABLE, text)
    with pytest.raises(UserError, match=MEMORY_VARIABLE):
        MemoryLimit.from_environment()
