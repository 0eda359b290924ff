"""Blobs over real libp2p."""

import asyncio
import random
from collections import Counter

import pytest

from pulse_swarm.errors import RefusedError, UnavailableError
from pulse_swarm.net.relay import RelayLimit
from pulse_swarm.net.transfer import BlobServer, Download, all_or_first_failure
from pulse_swarm.store.blobs import CHUNK_BYTES, Blobs, reference_to


@pytest.fixture
def start_holder(start_peer, tmp_path):
    async def start(*known, content=None, **options):
        peer = await start_peer(*known, **options)
        peer.folder, peer.damage, peer.received = tmp_path / peer.id, [], Counter()
        peer.folder.mkdir()
        peer.blobs = Blobs(peer.folder, peer.damage.append)
        peer.server = BlobServer(peer.blobs)
        await peer.server.serve(peer.network)
        if content is not None:
            peer.blobs.put(content)
        return peer

    return start


def content_of(size):
    content = random.Random(0).randbytes(size)
    return content, reference_to(content)


async def download(client, blob, holders, after_chunk=lambda: None, waits=0):
    def on_chunk(holder, size):
        client.received[holder] += size
        client.server.arrived.notify()
        after_chunk()

    await Download(client.network, blob, [holder.id for holder in holders], on_chunk, waits).into(client.blobs)


@pytest.mark.parametrize("size", [0, 10, CHUNK_BYTES, 5 * CHUNK_BYTES + 1])
async def test_a_blob_arrives_whole_despite_holders_that_lack_it_or_lie(start_holder, size):
    content, blob = content_of(size)
    liar, empty, good = [await start_holder(content=held) for held in (content, None, content)]
    liar.blobs.chunk = lambda blob, number: bytes(min(CHUNK_BYTES, size - number * CHUNK_BYTES))
    client = await start_holder(liar, empty, good)
    if size:
        with pytest.raises(UnavailableError):
            await download(client, blob, [liar, empty])
        assert blob not in client.blobs
    await download(client, blob, [liar, empty, good])
    assert client.blobs.read(blob) == content
    assert client.received.total() == size
    assert {who for who, _ in client.rejections} == ({liar.id} if size else set())
    assert [path.name for path in client.folder.iterdir()] == [blob.hash]


async def test_a_holder_whose_disk_has_rotted_drops_its_copy_and_serves_none_of_it(start_holder):
    content, blob = content_of(3 * CHUNK_BYTES)
    holder = await start_holder(content=content)
    holder.blobs.index(blob)
    holder.blobs.path(blob).write_bytes(content[:-1] + b"?")
    client = await start_holder(holder)
    with pytest.raises(RefusedError):
        await download(client, blob, [holder])
    assert (blob in holder.blobs, holder.damage, client.rejections) == (False, [f"blobs/{blob.hash}"], [])


async def test_a_download_that_is_stopped_in_a_write_stores_and_counts_that_chunk(start_holder):
    content, blob = content_of(10)
    holder = await start_holder(content=content)
    client = await start_holder(holder)
    put, loop = client.blobs.put, asyncio.get_running_loop()

    async def stop():
        downloading.cancel()

    def stop_and_put(data):
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        put(data)

    client.blobs.put = stop_and_put
    downloading = asyncio.create_task(download(client, blob, [holder]))
    with pytest.raises(asyncio.CancelledError):
        await downloading
    assert client.received == {holder.id: len(content)}
    assert client.blobs.read(blob) == content


async def test_ctrl_c_is_not_lost_when_a_fetch_fails_at_the_same_moment():
    async def fail():
        fetching.cancel()
        raise UnavailableError("the holder is stopping too")

    fetching = asyncio.create_task(all_or_first_failure([fail(), asyncio.sleep(60)]))
    with pytest.raises(asyncio.CancelledError):
        await fetching


async def test_chunks_come_from_several_holders_and_none_twice_when_they_die(start_holder):
    content, blob = content_of(40 * CHUNK_BYTES)
    first, second, last = [await start_holder(content=content) for _ in range(3)]
    client = await start_holder(first, second, last)
    doomed = {6 * CHUNK_BYTES: first, 16 * CHUNK_BYTES: second}

    def kill_one():
        if holder := doomed.pop(client.received.total(), None):
            holder.blobs.delete(blob.hash)  # or its next daemon would serve on
            holder.daemon.kill()

    with pytest.raises(UnavailableError):
        await download(client, blob, [first, second], kill_one)
    assert client.received.keys() == {first.id, second.id}
    client.blobs = Blobs(client.folder)  # as after a restart
    await download(client, blob, [last])
    assert client.blobs.read(blob) == content
    assert client.received.total() == len(content)


async def test_a_blob_is_passed_on_while_it_is_still_arriving(start_holder):
    content, blob = content_of(12 * CHUNK_BYTES)
    source = await start_holder(content=content)
    middle = await start_holder(source)
    end, passed_on = await start_holder(middle), asyncio.Event()
    expect = source.server._expect

    async def hold_back_the_last_chunk(peer, blob, chunk, wait):
        await (passed_on.wait() if chunk == 11 else expect(peer, blob, chunk, wait=wait))

    source.server._expect = hold_back_the_last_chunk
    await asyncio.gather(download(end, blob, [middle], passed_on.set, waits=10), download(middle, blob, [source]))
    assert end.blobs.read(blob) == content


@pytest.mark.parametrize("limit", [RelayLimit(bytes=128 << 10), RelayLimit(seconds=1)], ids=["bytes", "seconds"])
async def test_a_transfer_survives_a_relay_that_keeps_cutting_it(start_holder, limit):
    content, blob = content_of(3 * CHUNK_BYTES + 5)
    relay = await start_holder(role="bootstrap", limit=limit)
    holder, client = [await start_holder(relay, listen=None, content=held) for held in (content, None)]
    expect, asked = holder.server._expect, Counter()

    async def slowly_at_first(peer, blob, chunk, wait):
        asked[chunk] += 1
        await asyncio.sleep(2 if limit.seconds == 1 and chunk and asked[chunk] == 1 else 0)
        await expect(peer, blob, chunk, wait=wait)

    holder.server._expect = slowly_at_first
    await download(client, blob, [holder])
    assert client.blobs.read(blob) == content
    assert asked[1] > 1
