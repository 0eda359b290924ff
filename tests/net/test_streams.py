import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from hivemind.p2p import PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from pulse_swarm.errors import PeerError, UnavailableError, WrongPeerError
from pulse_swarm.net import rpc
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.methods import DESCRIBE, Bytes, Method, Nothing
from support.peers import eventually

ECHO = Method("echo", Bytes, Bytes, max_request_bytes=100)


async def echo(peer, request):
    if request.data == b"bad":
        raise PeerError("that was bad")
    if request.data == b"hang":
        await asyncio.Event().wait()
    return Bytes(data=peer.encode() + request.data)


@pytest.fixture
async def pair(start_peer):
    server = await start_peer()
    await server.network.serve(ECHO, echo)
    return server, await start_peer(server)


async def test_a_handler_knows_who_calls(pair):
    server, client = pair
    assert await client.network.call(server.id, ECHO, Bytes(data=b"!")) == Bytes(data=client.id.encode() + b"!")


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_an_open_ended_handler_outlasts_the_timeout_and_stops_when_its_caller_hangs_up(pair, hangs_up):
    (server, client), method = pair, Method("long", Nothing, Nothing, timeout_seconds=1.0, is_open_ended=True)
    began, may_end, ends = asyncio.Event(), asyncio.Event(), []

    async def work(_peer, request):
        began.set()
        try:
            await may_end.wait()
        finally:
            ends.append(may_end.is_set())
        return request

    await server.network.serve(method, work)
    call = asyncio.create_task(client.gets_through(server, method))
    await began.wait()
    if hangs_up:
        call.cancel()
    else:
        await asyncio.wait([call], timeout=1.5 * method.timeout_seconds)
        may_end.set()
        assert await call == Nothing()
    await eventually(lambda: ends)
    assert (ends, server.rejections) == ([not hangs_up], [])


async def test_a_node_of_another_version_is_told_to_upgrade(pair, monkeypatch):
    server, client = pair
    with pytest.raises(UnavailableError, match="older release of pulse-swarm, which its owner must upgrade"):
        await client.network.call(server.id, DESCRIBE, Nothing())
    await server.network.serve(DESCRIBE, echo)
    monkeypatch.setattr(rpc, "path_of", partial(rpc.path_of, version=1))
    with pytest.raises(UnavailableError, match="newer release of pulse-swarm: upgrade yours"):
        await client.network.call(server.id, DESCRIBE, Nothing())


@pytest.mark.parametrize(
    ("request_", "reason"),
    [(Bytes(data=b"bad"), "that was bad"), (Bytes(data=bytes(200)), "limit"), (Nothing(), "data")],
)
async def test_a_bad_request_is_refused_and_reported(pair, request_, reason):
    server, client = pair
    with pytest.raises(UnavailableError):
        await client.network.call(server.id, ECHO, request_)
    ((who, why),) = server.rejections
    assert who == client.id
    assert reason in why


async def test_silence_absence_and_an_oversized_reply_all_end_a_call(pair):
    server, client = pair
    for peer, method, data in [
        (server.id, replace(ECHO, timeout_seconds=0.2), b"hang"),
        (Identity.generate().peer_id, ECHO, b""),
        (server.id, replace(ECHO, name="unknown"), b""),
        (server.id, replace(ECHO, max_reply_bytes=10), b""),
    ]:
        with pytest.raises(UnavailableError):
            await client.network.call(peer, method, Bytes(data=data))
    assert [who for who, _ in client.rejections] == [server.id]


async def test_a_reply_that_stalls_or_a_hang_up_ends_a_call_that_may_take_long(pair):
    server, client = pair
    long = replace(ECHO, timeout_seconds=3600)
    with pytest.raises(UnavailableError):
        await client.network.call(server.id, replace(long, stall_seconds=0.2), Bytes(data=b"hang"))
    call = asyncio.create_task(client.network.call(server.id, long, Bytes(data=b"hang")))
    while not call.done():
        await client.network.hang_up(server.id)
        await asyncio.wait([call], timeout=0.1)
    assert isinstance(call.exception(), UnavailableError)
    assert await client.network.call(server.id, ECHO, Bytes(data=b""))


async def test_an_address_with_another_peers_id_is_told_apart(start_peer):
    server, client, other = await start_peer(), await start_peer(), Identity.generate().peer_id
    client.network.locate(other, "bootstrap", server.network.addresses)
    with pytest.raises(WrongPeerError, match="is not"):
        await client.network.call(other, ECHO, Bytes(data=b""))


async def test_the_daemon_stays_on_loopback_behind_a_private_socket(start_peer):
    peer = await start_peer()
    assert "-natPortMap=0" in peer.daemon.cmdline()
    assert {connection.laddr.ip for connection in peer.daemon.net_connections()} == {"127.0.0.1"}
    assert Path(peer.p2p.daemon_listen_maddr["unix"]).parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("harm", ["kill", "suspend"])
async def test_a_dead_or_frozen_daemon_is_replaced_at_the_same_address(pair, harm, monkeypatch):
    monkeypatch.setattr("pulse_swarm.net.network.DAEMON_ANSWER_SECONDS", 0.5)
    monkeypatch.setattr("pulse_swarm.net.daemon.STOP_SECONDS", 0.1)
    server, client = pair
    old, addresses = server.daemon, server.network.addresses
    getattr(old, harm)()
    await eventually(lambda: server.events_of("warning"))
    monkeypatch.undo()
    await client.gets_through(server, ECHO, Bytes(data=b""))
    assert (old.is_running(), server.network.addresses) == (False, addresses)


async def test_a_daemon_that_backs_off_from_a_bootstrap_that_is_back_is_replaced(pair, monkeypatch):
    monkeypatch.setattr("pulse_swarm.net.network.MAX_BACKOFF_SECONDS", 0)
    server, client = pair
    server.daemon.kill()
    async with asyncio.timeout(60):
        while True:  # as the DHT does, which dials without asking first
            try:
                await client.p2p._client.connect(
                    PeerID.from_base58(server.id), [Multiaddr(server.network.addresses[0])]
                )
            except ControlFailure as error:
                if "dial backoff" in str(error):
                    break
    await client.gets_through(server, ECHO, Bytes(data=b""))
    assert "will not dial" in client.events_of("warning")[0]["text"]
