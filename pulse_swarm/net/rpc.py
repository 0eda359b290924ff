"""One request and one reply over a libp2p stream, each framed by its length and held to its method's limits."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from pulse_swarm.errors import PeerError, UnavailableError, UserError
from pulse_swarm.net.address import Endpoint, PeerAddress
from pulse_swarm.protocol.methods import Method, Reply, Request
from pulse_swarm.protocol.wire import PROTOCOL_VERSION, decode, encode

DIAL_SECONDS = 10.0
MAX_REFUSAL_CHARACTERS = 200

_OK, _REFUSED = b"\x00", b"\x01"
_LINK_ERRORS = (OSError, EOFError, ControlFailure, P2PDaemonError)  # TimeoutError is an OSError


class Rpc:
    def __init__(self, p2p: P2P, on_reject: Callable[[str, str], None]) -> None:
        self._p2p = p2p
        self.reject = on_reject
        """Reports that something from a peer was refused, and why."""

    async def own_address(self) -> PeerAddress | None:
        """The address that others are most likely to reach."""
        peer_id, listening = await self._p2p._client.identify()
        endpoints = [Endpoint.parse(str(address), "libp2p's address") for address in listening if "tcp" in address]
        best = min(endpoints, key=lambda endpoint: endpoint.is_loopback, default=None)
        return PeerAddress(best, str(peer_id)) if best else None

    async def dial(self, address: PeerAddress) -> None:
        """Connects to an entry point. Any other peer is then found by its id."""
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                await self._p2p._client.connect(PeerID.from_base58(address.peer_id), [Multiaddr(str(address.endpoint))])
        except _LINK_ERRORS as error:
            if "peer id mismatch" in str(error).lower():
                raise UserError(
                    f"The peer at {address.endpoint} is not {address.peer_id}. "
                    "Copy the address that pulse-bootstrap prints now: a new state folder has a new id."
                ) from None
            raise UnavailableError(f"{address.endpoint} does not answer") from error

    async def call(self, peer: str, method: Method[Request, Reply], request: Request) -> Reply:
        """Raises `UnavailableError` if there is no reply or a refusal. An invalid reply is reported, then the same."""
        try:
            async with asyncio.timeout(method.timeout_seconds):
                _, reader, writer = await self._p2p.call_binary_stream_handler(PeerID.from_base58(peer), _path(method))
                with closing(writer):
                    await _write_frame(writer, encode(request))
                    frame = await _read_frame(reader, method.max_reply_bytes)
            if not frame.startswith(_OK):
                raise UnavailableError(frame[1:].decode(errors="replace")[:MAX_REFUSAL_CHARACTERS])
            return decode(method.reply, frame[1:])
        except _LINK_ERRORS as error:
            raise UnavailableError(f"no reply to {method.name} (protocol version {PROTOCOL_VERSION})") from error
        except PeerError as error:
            self.reject(peer, str(error))
            raise UnavailableError(str(error)) from error

    async def serve(self, method: Method[Request, Reply], handler: Callable[[str, Request], Awaitable[Reply]]) -> None:
        """`handler` gets the caller's authenticated id. It refuses by raising `PeerError` or `UnavailableError`."""

        async def answer(peer: str, reader: asyncio.StreamReader) -> bytes:
            try:
                request = decode(method.request, await _read_frame(reader, method.max_request_bytes))
                return _OK + encode(await handler(peer, request))
            except (PeerError, UnavailableError) as error:
                if isinstance(error, PeerError):
                    self.reject(peer, str(error))
                return _REFUSED + str(error).encode()

        async def on_stream(stream: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # Nothing awaits this task, and asyncio logs an error if it ends cancelled when the process stops.
            with closing(writer), suppress(*_LINK_ERRORS, asyncio.CancelledError):
                async with asyncio.timeout(method.timeout_seconds):
                    await _write_frame(writer, await answer(str(stream.peer_id), reader))
                    await reader.read(1)  # streams have no half-close, so the caller hangs up first

        await self._p2p.add_binary_stream_handler(_path(method), on_stream)


def _path(method: Method[Request, Reply]) -> str:
    return f"/pulse-swarm/{PROTOCOL_VERSION}/{method.name}"


async def _write_frame(writer: asyncio.StreamWriter, payload: bytes) -> None:
    writer.write(len(payload).to_bytes(4, "big") + payload)
    await writer.drain()


async def _read_frame(reader: asyncio.StreamReader, max_bytes: int) -> bytes:
    length = int.from_bytes(await reader.readexactly(4), "big")
    if length > max_bytes:
        raise PeerError(f"a message of {length} bytes where the limit is {max_bytes}")
    return await reader.readexactly(length)
