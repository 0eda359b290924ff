import asyncio
import random
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from pulse_swarm.errors import PeerError, UnavailableError, UserError
from pulse_swarm.net.daemon import watch_daemon
from pulse_swarm.net.transfer import Download, serve_blobs
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.methods import Bytes, Method, Nothing
from pulse_swarm.store.blobs import CHUNK_BYTES, Blobs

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
    await server.rpc.serve(ECHO, echo)
    return server, await start_peer(server)


async def test_a_handler_knows_who_calls(pair):
    server, client = pair
    assert await client.rpc.call(server.id, ECHO, Bytes(data=b"!")) == Bytes(data=client.id.encode() + b"!")


@pytest.mark.parametrize(
    ("request_", "reason"),
    [(Bytes(data=b"bad"), "that was bad"), (Bytes(data=bytes(200)), "limit"), (Nothing(), "data")],
)
async def test_a_bad_request_is_refused_and_reported(pair, request_, reason):
    server, client = pair
    with pytest.raises(UnavailableError):
        await client.rpc.call(server.id, ECHO, request_)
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
            await client.rpc.call(peer, method, Bytes(data=data))
    assert [who for who, _ in client.rejections] == [server.id]


async def test_an_address_with_another_peers_id_is_the_users_mistake(start_peer):
    server, client = await start_peer(), await start_peer()
    with pytest.raises(UserError, match="is not"):
        await client.rpc.dial(replace(await server.rpc.own_address(), peer_id=Identity.generate().peer_id))


async def test_the_daemon_stays_on_loopback_behind_a_private_socket_and_its_death_is_noticed(start_peer):
    peer = await start_peer()
    daemon = psutil.Process(peer.p2p._child.pid)
    assert "-natPortMap=0" in daemon.cmdline()
    assert {connection.laddr.ip for connection in daemon.net_connections()} == {"127.0.0.1"}
    assert Path(peer.p2p.daemon_listen_maddr["unix"]).parent.stat().st_mode & 0o077 == 0
    daemon.kill()
    with pytest.raises(UserError, match="daemon ended"):
        await watch_daemon(peer.p2p)


@pytest.mark.parametrize("size", [0, 10, CHUNK_BYTES, 5 * CHUNK_BYTES + 1])
async def test_a_blob_arrives_whole_despite_holders_that_lack_or_corrupt_it(start_peer, tmp_path, size):
    content, peers, stores = random.Random(0).randbytes(size), {}, {}
    for name in ("corrupt", "empty", "good", "client"):
        (tmp_path / name).mkdir()
        peers[name], stores[name] = await start_peer(*peers.values()), Blobs(tmp_path / name)
        await serve_blobs(peers[name].rpc, stores[name])
    blob, client, received = stores["good"].put(content), peers["client"], []
    stores["corrupt"].path(blob).write_bytes(bytes(size))
    bad_holders = [peers["corrupt"].id, peers["empty"].id]

    if size:
        with pytest.raises(UnavailableError):
            await Download(client.rpc, blob, bad_holders, received.append).into(stores["client"])
        assert list((tmp_path / "client").iterdir()) == []
    await Download(client.rpc, blob, [*bad_holders, peers["good"].id], received.append).into(stores["client"])
    assert stores["client"].read(blob) == content
    assert sum(received) == size
    assert {who for who, _ in client.rejections} == ({peers["corrupt"].id} if size else set())
