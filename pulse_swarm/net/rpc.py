"""One request and one reply over a libp2p stream, each framed by its length and held to its method's limits."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress

import base58
from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo

from pulse_swarm.errors import CutOffError, PeerError, RefusedError, UnavailableError
from pulse_swarm.net.dialer import Dialer
from pulse_swarm.net.remedies import LINK_ERRORS, asking_daemon
from pulse_swarm.net.transport import Handler
from pulse_swarm.protocol.methods import Method, Reply, Request
from pulse_swarm.protocol.wire import PROTOCOL_VERSION, decode, encode

MAX_REFUSAL_CHARACTERS = 200

_OK, _REFUSED = b"\x00", b"\x01"


class Rpc:
    def __init__(self, p2p: P2P, dialer: Dialer, on_reject: Callable[[str, str], None]) -> None:
        self._p2p = p2p
        self._dialer = dialer
        self._reject = on_reject

    async def call(self, peer: str, method: Method[Request, Reply], request: Request) -> Reply:
        try:
            async with asyncio.timeout(method.timeout_seconds):
                await self._dialer.connect(peer)
                opening = {"peer": base58.b58decode(peer), "proto": [_path(method)]}
                async with asking_daemon(self._p2p, "STREAM_OPEN", streamOpen=opening) as (_, reader, writer):
                    await _write_frame(writer, encode(request))
                    frame = await _read_frame(reader, method.max_reply_bytes, method.stall_seconds)
            if not frame.startswith(_OK):
                raise RefusedError(frame[1:].decode(errors="replace")[:MAX_REFUSAL_CHARACTERS])
            return decode(method.reply, frame[1:])
        except LINK_ERRORS as error:
            self._dialer.doubt(peer)
            kind = UnavailableError if isinstance(error, TimeoutError) else CutOffError
            raise kind(f"no reply to {method.name} (protocol version {PROTOCOL_VERSION})") from error
        except PeerError as error:
            self._reject(peer, str(error))
            raise UnavailableError(str(error)) from error

    async def serve(self, method: Method[Request, Reply], handler: Handler[Request, Reply]) -> None:
        async def answer(peer: str, reader: asyncio.StreamReader) -> bytes:
            try:
                request = decode(method.request, await _read_frame(reader, method.max_request_bytes))
                return _OK + encode(await handler(peer, request))
            except (PeerError, UnavailableError) as error:
                if isinstance(error, PeerError):
                    self._reject(peer, str(error))
                return _REFUSED + str(error).encode()

        async def on_stream(stream: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # Nothing awaits this task, and asyncio logs an error if it ends cancelled when the process stops.
            with closing(writer), suppress(*LINK_ERRORS, asyncio.CancelledError):
                async with asyncio.timeout(method.timeout_seconds):
                    await _write_frame(writer, await answer(str(stream.peer_id), reader))
                    await reader.read(1)  # streams have no half-close, so the caller hangs up first

        await self._p2p.add_binary_stream_handler(_path(method), on_stream)


def _path(method: Method[Request, Reply]) -> str:
    return f"/pulse-swarm/{PROTOCOL_VERSION}/{method.name}"


async def _write_frame(writer: asyncio.StreamWriter, payload: bytes) -> None:
    writer.write(len(payload).to_bytes(4, "big") + payload)
    await writer.drain()


async def _read_frame(reader: asyncio.StreamReader, max_bytes: int, stall_seconds: float | None = None) -> bytes:
    async with asyncio.timeout(stall_seconds):
        length = int.from_bytes(await reader.readexactly(4), "big")
    if length > max_bytes:
        raise PeerError(f"a message of {length} bytes where the limit is {max_bytes}")
    frame = bytearray()
    while len(frame) < length:
        async with asyncio.timeout(stall_seconds):
            more = await reader.read(length - len(frame))
        if not more:
            raise EOFError
        frame += more
    return bytes(frame)
