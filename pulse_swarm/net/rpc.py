"""RPC over libp2p: one request and one reply on a stream, held to their method's limits."""

import asyncio
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import base58
from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings.datastructures import StreamInfo

from pulse_swarm.condition import now
from pulse_swarm.errors import CutOffError, PeerError, RefusedError, UnavailableError
from pulse_swarm.net.bandwidth import Meter, Uplink
from pulse_swarm.net.dialer import Dialer
from pulse_swarm.net.frames import STALL_SECONDS, CutShortError, StallError, read_frame, write_frame
from pulse_swarm.net.hivemind_patches import LINK_ERRORS, asking_daemon
from pulse_swarm.net.transport import Handler, Transport
from pulse_swarm.protocol.identity import PEER_ID_PATTERN
from pulse_swarm.protocol.methods import DESCRIBE, PROTOCOL_VERSION, Method, Reply, Request
from pulse_swarm.protocol.rate_limits import Rates, RequestLimits
from pulse_swarm.protocol.wire import decode, encode

MAX_REFUSAL_CHARACTERS = 200
# Streams have no half-close, so a server waits for the caller to hang up. After a refusal, only for this long.
REFUSAL_SECONDS = 1.0
MAX_LINGERING_REFUSALS = 128

_OK, _REFUSED = b"\x00", b"\x01"
_UNSUPPORTED = "protocols not supported"  # the daemon's words
_OLDER_PEER = "it is still starting, or it has an older release of pulse-swarm, which its owner must upgrade"
_NEWER_PEER = "this run has a newer release of pulse-swarm: upgrade yours"


@dataclass(eq=False)
class Rpc:
    """Calls and serves methods through one daemon."""

    p2p: P2P
    dialer: Dialer
    limits: RequestLimits
    owner: Transport
    uplink: Uplink | None
    meter: Meter

    def __post_init__(self) -> None:
        self._slots: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()
        self._own_rates = Rates()
        self._stranger_lock = asyncio.Lock()
        self._lingering = asyncio.Semaphore(MAX_LINGERING_REFUSALS)

    async def call(self, peer: str, method: Method[Request, Reply], request: Request) -> Reply:
        slot = self._slots.setdefault((peer, method.name), asyncio.Semaphore(method.at_once))
        try:
            async with asyncio.timeout(method.timeout_seconds) as timeout, slot:
                while not self._own_rates.try_acquire((peer, method.name), method.per_second / 2, now()):
                    await asyncio.sleep(1 / method.per_second)
                await self.dialer.connect(peer)
                opening = {"peer": base58.b58decode(peer), "proto": [path_of(method)]}
                async with asking_daemon(self.p2p, "STREAM_OPEN", streamOpen=opening) as (_, reader, writer):
                    await self._send(peer, writer, encode(request))
                    if method.is_open_ended:  # once a reply has begun, `read_frame` sees that it keeps coming
                        timeout.reschedule(None)
                    frame = await read_frame(reader, method.max_reply_bytes, method.stall_seconds)
            self.meter.count(peer, now(), received=len(frame))
            if frame.startswith(_REFUSED):
                raise RefusedError(frame[1:].decode(errors="replace")[:MAX_REFUSAL_CHARACTERS])
            return decode(method.reply, frame[1:] if frame.startswith(_OK) else b"")
        except LINK_ERRORS as error:
            self.dialer.mark_suspect(peer)
            if _UNSUPPORTED in str(error) and method.name == DESCRIBE.name:
                raise UnavailableError(_OLDER_PEER) from error
            kind = UnavailableError if isinstance(error, TimeoutError) else CutOffError
            raise kind(f"no reply to {method.name}") from error
        except PeerError as error:
            self.owner.reject(peer, str(error))
            raise UnavailableError(str(error)) from error

    async def serve(self, method: Method[Request, Reply], handler: Handler[Request, Reply]) -> None:
        async def on_stream(stream: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # Nothing awaits this task, and asyncio logs an error if it ends cancelled when the process stops.
            with ExitStack() as stack, suppress(*LINK_ERRORS, asyncio.CancelledError):
                stack.callback(writer.transport.abort)  # `close` would keep what a caller does not read for ever
                peer = str(stream.peer_id)
                try:
                    async with asyncio.timeout(method.timeout_seconds) as timeout:
                        patient = partial(_until_hang_up, handler, reader, timeout, method.timeout_seconds)
                        await self._answer(peer, method, patient if method.is_open_ended else handler, reader, writer)
                except (PeerError, UnavailableError) as error:
                    if isinstance(error, PeerError):
                        self.owner.reject(peer, str(error))
                    await self._refuse(str(error), reader, writer)

        await self.p2p.add_binary_stream_handler(path_of(method), on_stream)
        for older in range(1, PROTOCOL_VERSION) if method.callers == "anyone" else ():
            await self.p2p.add_binary_stream_handler(path_of(method, older), self._tell_to_upgrade)

    async def _tell_to_upgrade(self, _: StreamInfo, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with ExitStack() as stack, suppress(*LINK_ERRORS, asyncio.CancelledError):
            stack.callback(writer.transport.abort)
            await self._refuse(_NEWER_PEER, reader, writer)

    async def _answer(
        self,
        peer: str,
        method: Method[Request, Reply],
        handler: Handler[Request, Reply],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        access = self.owner.access
        if not re.fullmatch(PEER_ID_PATTERN, peer):
            raise PeerError("a peer whose key is not Ed25519")
        is_stranger = not access.knows(peer)
        with self.limits.stream(peer, method.name, method.per_second, now(), is_stranger=is_stranger) as hold:
            if reason := access.deny_reason(peer, method.callers):
                raise PeerError(f"a {method.name} request from {reason}")
            request = await _read_request(reader, method.max_request_bytes, hold)
            self.meter.count(peer, now(), received=len(request))
            if is_stranger:
                async with self._stranger_lock:  # one to a turn of the event loop, or a crowd would make each turn long
                    await asyncio.sleep(0)
            reply = _OK + encode(await handler(peer, decode(method.request, request)))
            hold(len(reply))
            if self.uplink and self.uplink.is_overloaded_by(len(reply)):
                raise RefusedError("too busy")
            await self._send(peer, writer, reply)
            await reader.read(1)

    async def _send(self, peer: str, writer: asyncio.StreamWriter, message: bytes) -> None:
        await write_frame(writer, message, self.uplink)
        self.meter.count(peer, now(), sent=len(message))

    async def _refuse(self, reason: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._lingering.locked():
            async with self._lingering, asyncio.timeout(REFUSAL_SECONDS):
                await write_frame(writer, _REFUSED + reason[:MAX_REFUSAL_CHARACTERS].encode(), self.uplink)
                while await reader.read(1 << 16):  # the request, if it was refused unread
                    pass


def path_of(method: Method[Request, Reply], version: int = PROTOCOL_VERSION) -> str:
    return f"/pulse-swarm/{version}/{method.name}"


async def _until_hang_up(
    handler: Handler[Request, Reply],
    reader: asyncio.StreamReader,
    timeout: asyncio.Timeout,
    seconds_to_reply: float,
    peer: str,
    request: Request,
) -> Reply:
    """Runs a handler with the timeout stopped. If the caller hangs up, it cancels the handler and raises `EOFError`."""
    timeout.reschedule(None)
    answer, hang_up = asyncio.ensure_future(handler(peer, request)), asyncio.create_task(_wait_for_hang_up(reader))
    try:
        await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        answer.cancel()
        hang_up.cancel()
        await asyncio.wait([answer, hang_up])  # a stream allows one reader at a time
    if answer.cancelled():
        raise EOFError
    timeout.reschedule(now() + seconds_to_reply)
    return answer.result()


async def _wait_for_hang_up(reader: asyncio.StreamReader) -> None:
    with suppress(*LINK_ERRORS):
        await reader.read(1)


async def _read_request(reader: asyncio.StreamReader, max_bytes: int, hold: Callable[[int], None]) -> bytes:
    """Reads a request. Unlike a reply, which a relay may cut, it is small: one that breaks off is the peer's fault."""
    try:
        return await read_frame(reader, max_bytes, STALL_SECONDS, hold)
    except (CutShortError, StallError):
        raise PeerError("a request that is cut short") from None
