"""The DHT, and the repairs to hivemind that it rests on."""

import asyncio
import time
from uuid import uuid4

import pytest
from hivemind.dht import DHTID
from hivemind.p2p.p2p_daemon_bindings.utils import write_pbmsg
from hivemind.proto import p2pd_pb2
from hivemind.utils import MSGPackSerializer, timed_storage

from pulse_swarm.net import dht
from pulse_swarm.net.dht import _key
from pulse_swarm.net.hivemind_patches import dht_time, repair_timed_storage, set_dht_clock
from pulse_swarm.protocol.methods import Method, Nothing

PING = Method("ping", Nothing, Nothing)


class NotMessagePack(MSGPackSerializer):
    @classmethod
    def dumps(cls, value):
        return b"\xc1" if value == "junk" else super().dumps(value)


async def pong(_peer, _request):
    return Nothing()


async def test_a_node_that_knows_only_the_entry_point_finds_and_reaches_the_trainers(start_peer):
    entry = await start_peer()
    trainers = [await start_peer(entry) for _ in range(2)]
    for trainer in trainers:
        await trainer.network.serve(PING, pong)
        await trainer.network.advertise("run", "trainer")
    rollout = await start_peer(entry, role="rollout")
    assert await rollout.directory.look_up("run", "trainer") == {t.id: list(t.network.addresses) for t in trainers}
    assert await rollout.directory.look_up("other run", "trainer") == {}
    assert await rollout.network.call(trainers[1].id, PING, Nothing()) == Nothing()


async def test_records_that_are_not_the_writers_own_or_are_outsized_are_not_stored(start_peer):
    entry = await start_peer()
    other = await start_peer(entry, role="rollout")
    await entry.directory.advertise("run", "trainer")
    soon = time.time() + 600
    for value, expiry, subkey in [
        (1, soon, None),
        (1, soon, entry.id),
        ("x" * 999, soon, other.id),
        (1, 1e12, other.id),
    ]:
        assert not await other.directory._node.store(_key("run", "trainer"), value, expiry, subkey=subkey)
    assert await other.directory.look_up("run", "trainer") == {entry.id: []}


async def test_a_record_that_would_break_its_readers_search_is_refused(start_peer, monkeypatch):
    entry = await start_peer()
    other = await start_peer(entry)
    monkeypatch.setattr(other.directory._node.protocol, "serializer", NotMessagePack)
    monkeypatch.setattr(other.directory._node.protocol, "_validate_record", lambda *_: True)
    await other.directory._node.store(_key("run", "trainer"), "junk", time.time() + 600, subkey=other.id)
    assert len(entry.directory._node.protocol.storage) == 0


async def test_a_peer_has_only_so_many_records_and_a_key_only_so_many_peers(start_peer, monkeypatch):
    monkeypatch.setattr(dht, "MAX_RECORDS_PER_KEY", 1)
    entry = await start_peer()
    greedy, late = [await start_peer(entry, role="rollout") for _ in range(2)]
    for number in (*range(dht.MAX_RECORDS_PER_PEER + 1), 0):
        await greedy.network.advertise(f"run {number}", "trainer")
    await late.network.advertise("run 0", "trainer")
    assert len(entry.directory._node.protocol.storage) == dht.MAX_RECORDS_PER_PEER
    assert entry.rejections == [
        (greedy.id, "more than 4 DHT records"),
        (late.id, "a DHT record for which there is no room"),
    ]


async def test_a_peer_that_is_not_trusted_can_read_but_not_write_or_route_or_ask_for_much(start_peer):
    entry = await start_peer()
    await entry.network.advertise("run", "trainer")
    entry.network.access.trusts = lambda peer: False
    stranger = await start_peer(entry)
    await stranger.network.advertise("run", "trainer")
    assert list(await entry.network.look_up("run", "trainer")) == [entry.id]
    assert entry.id in await stranger.network.look_up("run", "trainer")
    assert not entry.directory._node.protocol.routing_table.peer_id_to_uid

    many = [DHTID.generate() for _ in range(dht.MAX_KEYS_PER_FIND + 1)]
    assert await stranger.directory._node.protocol.call_find(entry.p2p.peer_id, many) is None
    assert entry.rejections == [(stranger.id, "a DHT request above the limits")]


async def test_a_peer_whose_clock_is_ten_minutes_off_keeps_the_entry_points_time(start_peer, monkeypatch):
    entry = await start_peer()
    monkeypatch.setattr("hivemind.dht.protocol.get_dht_time", lambda: time.time() + 600)  # what its pings say
    late = await start_peer(entry)
    assert dht_time() == pytest.approx(time.time() + 600, abs=30)
    assert "10 min behind" in late.events_of("warning")[0]["text"]
    set_dht_clock(0)


def test_a_refused_older_record_does_not_take_the_newer_one_with_it(monkeypatch):
    repair_timed_storage()
    storage, now = timed_storage.TimedStorage(), time.time()
    assert storage.store("key", "newer", now + 100)
    assert not storage.store("key", "older", now + 10)
    monkeypatch.setattr(timed_storage, "get_dht_time", lambda: now + 50)
    assert storage.get("key").value == "newer"


async def test_a_reply_to_a_call_that_just_timed_out_does_not_kill_the_reader(start_peer):
    control, call = (await start_peer()).p2p._client.control, uuid4()
    timed_out = control._pending_calls[call] = asyncio.Future()
    timed_out.cancel()

    class Pipe(asyncio.StreamReader):
        write = asyncio.StreamReader.feed_data

        async def drain(self):
            pass

    pipe, reply = Pipe(), p2pd_pb2.CallUnaryResponse(response=b"late")
    await write_pbmsg(pipe, p2pd_pb2.PersistentConnectionResponse(callId=call.bytes, callUnaryResponse=reply))
    pipe.feed_eof()
    await control._read_from_persistent_conn(pipe)
    assert pipe.at_eof()


async def test_a_cancelled_call_leaves_no_handler_behind(start_peer):
    server = await start_peer()
    client, started = await start_peer(server), asyncio.Future()

    async def hang(_request, _peer):
        started.set_result(asyncio.current_task())
        await asyncio.Event().wait()

    await server.p2p._client.add_unary_handler("hang", hang)
    call = asyncio.create_task(client.p2p._client.call_unary_handler(server.p2p.peer_id, "hang", b""))
    handler = await started
    call.cancel()
    await asyncio.wait([handler])
    assert handler not in server.p2p._client.control._handler_tasks.values()
