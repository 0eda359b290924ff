"""Strangers on loopback flood a bootstrap that this script starts. Name the parts to run, or none for all of them.

run: many strangers send requests. Prints the bootstrap's memory, and the run's pace.
daemon: one stranger loads the libp2p daemon itself. Prints the daemon's memory.
relay: no flood. Prints the relay's throughput, which the daemon's limits must not spoil.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from net.strangers import room_for_files, stranger_at
from pulse_swarm.errors import UnavailableError
from pulse_swarm.model.tiny import write_tiny_model
from pulse_swarm.net.address import LOOPBACK, NetworkConfig, PeerAddress
from pulse_swarm.net.frames import write_frame
from pulse_swarm.net.hivemind_patches import LINK_ERRORS
from pulse_swarm.net.relay import reserve
from pulse_swarm.protocol import methods
from pulse_swarm.protocol.rate_limits import MAX_STREAMS
from pulse_swarm.protocol.wire import encode
from pulse_swarm.store.blobs import CHUNK_BYTES
from support.hostile import puppet_among, running
from support.peers import Peer, eventually
from support.processes import ENDLESS, Swarm

STRANGERS = 12
PHASE_SECONDS = 20
PHASES = 2
HOLD_SECONDS = 2
CIRCUITS = 4096
RESERVATIONS = 5000
UNFINISHED_REQUESTS = 350  # of 4 MiB each
LINKS = {"Loopback": None, "100 Mbit/s, 20 ms": (100e6 / 8, 0.02), "10 Mbit/s, 50 ms": (10e6 / 8, 0.05)}
TRANSFER_SECONDS = 4
TRANSFERS = 3
TRANSFER_STREAMS = 4
DOWNLOAD = methods.Method("download", methods.Nothing, methods.Bytes, max_reply_bytes=2 << 20, timeout_seconds=60)


async def pester(puppet, bootstrap, model):
    """Asks for large replies and never reads them, and sends what is costly to parse."""
    payloads = {
        methods.BLOB_CHUNK: encode(methods.ChunkRequest(blob=model, chunk=0)),
        methods.HEARTBEAT: b"\xdc\x3f\x00" + b"\x80" * 0x3F00,
    }
    while True:
        async with AsyncExitStack() as streams:
            for method, payload in [*payloads.items()] * (MAX_STREAMS + 8):
                with suppress(*LINK_ERRORS):
                    _, _, writer = await streams.enter_async_context(puppet.raw_stream(bootstrap.peer_id, method))
                    writer.transport.pause_reading()
                    await write_frame(writer, payload)
            await asyncio.sleep(HOLD_SECONDS)


async def watch(name, bootstrap, trainer):
    family, peaks = [psutil.Process(bootstrap.popen.pid), bootstrap.daemon], [0, 0]
    first, rejected = trainer.events("synced")[-1]["round"], bootstrap.state()["rejected"]
    end = time.monotonic() + PHASE_SECONDS
    while time.monotonic() < end:
        peaks = [max(peak, process.memory_info().rss) for peak, process in zip(peaks, family, strict=True)]
        await asyncio.sleep(0.1)
    state, last = bootstrap.state(), trainer.events("synced")[-1]["round"]
    gained = last - first, last - state["round"], state["rejected"] - rejected
    print("|", " | ".join(map(str, [name, *(peak // 10**6 for peak in peaks), *gained])), "|", flush=True)


async def flood(swarm):
    swarm.write_run(open=False, rounds=ENDLESS)
    bootstrap = swarm.bootstrap()
    trainer = swarm.node("trainer-1", bootstrap.address, "--invite", bootstrap.invite)
    trainer.reach(10)
    print(f"| {PHASE_SECONDS} s | Peak MB | Its daemon's | The trainer's rounds | Rounds behind | Rejected |")
    await watch("Before", bootstrap, trainer)
    async with AsyncExitStack() as strangers:
        for puppet in [await strangers.enter_async_context(puppet_among(bootstrap)) for _ in range(STRANGERS)]:
            await strangers.enter_async_context(
                running(pester(puppet, bootstrap, puppet.run.body.model_files["chat_template.jinja"]))
            )
        for number in range(PHASES):
            await watch(f"Flood {number + 1}", bootstrap, trainer)
    for number in range(PHASES):
        await watch(f"After {number + 1}", bootstrap, trainer)


def flood_run():
    with tempfile.TemporaryDirectory() as scratch, Swarm(Path(scratch), Path(scratch, "model")) as swarm:
        write_tiny_model(Path(scratch, "model"))
        comment = "{#" + random.randbytes(CHUNK_BYTES // 2).hex() + "#}"  # gives the tiny model a file of a whole chunk
        Path(scratch, "model", "chat_template.jinja").write_text(comment + "{{ messages[-1].content }}")
        asyncio.run(flood(swarm))


@asynccontextmanager
async def started(role, *known, listen=None):
    peer = Peer()
    async with running(peer.live(role, NetworkConfig(known, listen), None)):
        await eventually(lambda: peer.network)
        for address in known:
            await peer.gets_through(SimpleNamespace(id=address.peer_id))
        yield peer


async def hold_circuits(relay, stranger):
    async with stranger_at(relay.address) as other_end:
        await other_end.accept_circuits()
        opened = 0
        with room_for_files(2 * CIRCUITS), suppress(*LINK_ERRORS):
            while opened < CIRCUITS and await stranger.open_circuit(other_end):
                opened += 1
        return f"{opened} circuits"


async def hold_requests(_relay, stranger):
    for _ in range(UNFINISHED_REQUESTS):
        await stranger.leave_request_unfinished()
    return f"{UNFINISHED_REQUESTS} unfinished DHT requests"


async def reserve_repeatedly(relay, stranger):
    with suppress(UnavailableError):
        for _ in range(RESERVATIONS):
            await stranger.reserve_and_reconnect()
    async with stranger_at(relay.address) as newcomer:
        try:
            await reserve(newcomer.p2p, relay.id)
        except UnavailableError:
            return f"{RESERVATIONS} reservations, and a newcomer gets none"
    return f"{RESERVATIONS} reservations, and a newcomer still gets one"


async def load_daemon():
    print("| One stranger's load | The daemon's MB before | At the peak | Restarts |")
    for load in (hold_circuits, hold_requests, reserve_repeatedly):
        async with started("bootstrap", listen=LOOPBACK) as relay, stranger_at(relay.address) as stranger:
            sizes, daemons = [], set()
            async with running(sample_memory(relay, sizes, daemons)):
                name = await load(relay, stranger)
            print(f"| {name} | {sizes[0] // 10**6} | {max(sizes) // 10**6} | {len(daemons) - 1} |", flush=True)


async def sample_memory(peer, sizes, daemons):
    while True:
        with suppress(psutil.Error, AttributeError):  # between two daemons
            daemons.add(peer.daemon.pid)
            sizes.append(peer.daemon.memory_info().rss)
        await asyncio.sleep(0.02)


@asynccontextmanager
async def slow_link_to(address, bytes_per_second, delay_seconds):
    """Yields an address that leads to the same peer, with this rate and delay in each direction."""

    async def carry(reader, writer):
        loop, free_at = asyncio.get_running_loop(), 0.0
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                free_at = max(free_at, loop.time()) + len(data) / bytes_per_second
                loop.call_at(free_at + delay_seconds, lambda data=data: writer.is_closing() or writer.write(data))
                await asyncio.sleep(free_at - loop.time() - delay_seconds)

    async def join(reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(address.endpoint.host, address.endpoint.port)
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with await asyncio.start_server(join, LOOPBACK.host, 0) as server:
        yield PeerAddress(LOOPBACK.on_port(server.sockets[0].getsockname()[1]), address.peer_id)


async def download_rate(client, server):
    """In bytes a second."""
    start, sizes = time.monotonic(), []

    async def download():
        while time.monotonic() < start + TRANSFER_SECONDS:
            sizes.append(len((await client.network.call(server.id, DOWNLOAD, methods.Nothing())).data))

    await asyncio.gather(*(download() for _ in range(TRANSFER_STREAMS)))
    return sum(sizes) / (time.monotonic() - start)


async def time_relay():
    async def serve(_peer, _request):
        return methods.Bytes(data=bytes(1 << 20))

    print(f"| Each end's link to the relay | MB a second, the median of {TRANSFERS} |")
    for name, link in LINKS.items():
        async with AsyncExitStack() as stack:
            relay = await stack.enter_async_context(started("bootstrap", listen=LOOPBACK))
            address = await stack.enter_async_context(slow_link_to(relay.address, *link)) if link else relay.address
            client, server = [await stack.enter_async_context(started("rollout", address)) for _ in range(2)]
            await server.network.serve(DOWNLOAD, serve)
            await client.gets_through(server)
            assert client.is_relayed_to(server)
            rates = [await download_rate(client, server) for _ in range(TRANSFERS)]
            print(f"| {name} | {statistics.median(rates) / 1e6:.2f} |", flush=True)


if __name__ == "__main__":
    parts = {"run": flood_run, "daemon": lambda: asyncio.run(load_daemon()), "relay": lambda: asyncio.run(time_relay())}
    for part in sys.argv[1:] or parts:
        parts[part]()
