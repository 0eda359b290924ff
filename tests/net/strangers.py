"""Loads that end inside the daemon of a peer that the test has started, where no handler of ours sees them."""

import asyncio
import resource
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress

import base58
from hivemind.p2p import PeerID
from hivemind.p2p.p2p_daemon import DEFAULT_MAX_MSG_SIZE
from hivemind.p2p.p2p_daemon_bindings.utils import read_unsigned_varint, write_unsigned_varint
from hivemind.utils.multiaddr import Multiaddr

from pulse_swarm.net.daemon import running_daemon
from pulse_swarm.net.hivemind_patches import LINK_ERRORS, asking_daemon
from pulse_swarm.net.relay import reserve
from pulse_swarm.protocol.identity import Identity
from support.peers import PATIENCE_SECONDS

HOP, STOP = "/libp2p/circuit/relay/0.2.0/hop", "/libp2p/circuit/relay/0.2.0/stop"
DHT_PING = "DHTProtocol.rpc_ping"
STOP_OK = b"\x04\x08\x01\x20\x64"  # a STATUS message that accepts a circuit
HOP_OK = b"\x28\x64"  # the status field of a relay's answer
CIRCUIT_BYTES = 64 << 10  # sent each way, so that the relay uses its buffers


class Stranger:
    """A bare daemon that is connected to `target`. Its streams stay open until it ends."""

    def __init__(self, p2p, target, streams):
        self.p2p, self.id, self._target, self._streams = p2p, str(p2p.peer_id), target, streams

    async def connect(self):
        await self.p2p._client.connect(
            PeerID.from_base58(self._target.peer_id), [Multiaddr(str(self._target.endpoint))]
        )

    async def reserve_and_reconnect(self):
        await reserve(self.p2p, self._target.peer_id)
        await self.p2p._client.disconnect(PeerID.from_base58(self._target.peer_id))
        await self.connect()

    async def is_connected(self):
        return bool(await self.p2p._client.list_peers())

    async def is_disconnected(self):
        return not await self.is_connected()

    async def wait_until_disconnected(self):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while await self.is_connected():
                await asyncio.sleep(0.02)

    async def leave_request_unfinished(self):
        """The target's daemon holds the 4 MiB while it waits for the last byte."""
        with suppress(*LINK_ERRORS):
            await self.connect()
            _, writer = await self._open(DHT_PING)
            await write_unsigned_varint(writer, DEFAULT_MAX_MSG_SIZE)
            writer.write(bytes(DEFAULT_MAX_MSG_SIZE - 1))
            await writer.drain()

    async def accept_circuits(self):
        async def echo(_, reader, writer):
            with closing(writer), suppress(*LINK_ERRORS, asyncio.CancelledError):
                await reader.readexactly(await read_unsigned_varint(reader))
                writer.write(STOP_OK)
                while data := await reader.read(CIRCUIT_BYTES):
                    writer.write(data)

        await self.p2p.add_binary_stream_handler(STOP, echo)
        await reserve(self.p2p, self._target.peer_id)

    async def open_circuit(self, other, size=CIRCUIT_BYTES):
        """To a stranger that accepts circuits. Returns whether the relay allowed it."""
        peer = _field(1, base58.b58decode(other.id))
        message = b"\x08\x01" + _field(2, peer)  # its type is CONNECT
        reader, writer = await self._open(HOP)
        writer.write(bytes([len(message)]) + message)
        if HOP_OK not in await reader.readexactly(await read_unsigned_varint(reader)):
            return False
        writer.write(bytes(size))
        await reader.readexactly(size)
        return True

    async def _open(self, protocol):
        opening = {"peer": base58.b58decode(self._target.peer_id), "proto": [protocol]}
        stream = asking_daemon(self.p2p, "STREAM_OPEN", streamOpen=opening)
        _, reader, writer = await self._streams.enter_async_context(stream)
        return reader, writer


@asynccontextmanager
async def stranger_at(target, identity=None):
    assert target.endpoint.is_loopback
    async with running_daemon(identity or Identity.generate(), None, routes=False) as p2p, AsyncExitStack() as streams:
        stranger = Stranger(p2p, target, streams)
        await stranger.connect()
        yield stranger


@contextmanager
def room_for_files(count):
    """Each end of a circuit is a socket of this process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + 1024), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data
