"""An HTTP server whose clients can hold only so many connections and so much memory, for only so long.

A connection carries one request. When a limit is reached, an old connection is closed and the new one is served, so
that clients who hold connections open cannot lock a reader out.
"""

import asyncio
import socket
from collections import Counter
from dataclasses import dataclass
from typing import NoReturn, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from pulse_swarm.condition import Condition, now

CHECKS_PER_TIMEOUT = 5
SEND_BUFFER_BYTES = 256 << 10  # the kernel's, which would otherwise grow to megabytes for a client that never reads
SHUTDOWN_SECONDS = 1.0
# After building an answer, the server leaves this share of the time that it took to the node's other work.
REST_SHARE, MAX_REST_SECONDS = 0.5, 0.5


@dataclass(frozen=True)
class ConnectionLimits:
    """How many connections, bytes and seconds the dashboard's clients may take."""

    connections: int = 128
    request_bytes: int = 32 << 10
    unsent_bytes: int = 16 << 20
    """The unread bytes of all answers together. The newest answer is sent even if it is larger."""
    stall_seconds: float = 10.0
    """The time that a client has to send its whole request, and then to read each next part of the answer."""
    connection_seconds: float = 300.0
    """The longest life of a connection, even if its client keeps reading."""


class Connections:
    """The open connections of one server, kept within its limits."""

    def __init__(self, limits: ConnectionLimits) -> None:
        self.limits = limits
        self._open: dict[_Connection, None] = {}
        self._waiting: dict[_Connection, str] = {}  # the route that each asks for
        self._is_answering = False
        self._changes = Condition()

    async def serve(self, app: web.Application, listening: socket.socket) -> NoReturn:
        """Serves `app` on a listening socket until it is cancelled, and then closes the socket."""
        app.on_response_prepare.append(_close_afterwards)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_SECONDS)
        await runner.setup()
        http = runner.server
        assert http is not None
        server = await asyncio.get_running_loop().create_server(lambda: _Connection(self, http()), sock=listening)
        try:
            await self._keep_closing_stalled()
        finally:
            server.close()
            await runner.cleanup()
            for connection in list(self._open):
                connection.abort()

    async def in_turn(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        """Runs `handler` for one request at a time, so that a flood cannot hold up the node's other work.

        The address with the fewest connections goes first, then the route with the shortest queue, then the newest.
        """
        if request.transport is None:
            raise asyncio.CancelledError
        connection = cast(_Connection, request.transport.get_protocol())
        self._waiting[connection] = request.path
        try:
            await self._changes.until(lambda: not self._is_answering and self._next() is connection)
        finally:
            del self._waiting[connection]
            self._changes.notify()
        self._is_answering, began = True, now()
        try:
            return await handler(request)
        finally:
            asyncio.get_running_loop().call_later(min(MAX_REST_SECONDS, REST_SHARE * (now() - began)), self._end_turn)

    def add(self, connection: "_Connection") -> None:
        if len(self._open) >= self.limits.connections:
            self._most_expendable(list(self._open)).abort()
        self._open[connection] = None

    def discard(self, connection: "_Connection") -> None:
        self._open.pop(connection, None)

    def make_room_for(self, writer: "_Connection") -> None:
        """Closes other connections that have unread answers, until the unsent bytes fit the limit."""
        while sum(each.unsent_bytes for each in self._open) > self.limits.unsent_bytes:
            if not (others := [each for each in self._open if each.unsent_bytes and each is not writer]):
                return
            self._most_expendable(others).abort()

    def _most_expendable(self, candidates: "list[_Connection]") -> "_Connection":
        """Returns the connection that has gone longest without reading, of the address that has the most."""
        counts = self._by_address()
        return min(candidates, key=lambda each: (-counts[each.address], each.poll_progress()))

    def _end_turn(self) -> None:
        self._is_answering = False
        self._changes.notify()

    def _next(self) -> "_Connection":
        counts, queues = self._by_address(), Counter(self._waiting.values())
        return min(reversed(self._waiting), key=lambda each: (counts[each.address], queues[self._waiting[each]]))

    def _by_address(self) -> Counter[str]:
        return Counter(each.address for each in self._open)

    async def _keep_closing_stalled(self) -> NoReturn:
        limits = self.limits
        while True:
            await asyncio.sleep(min(limits.stall_seconds, limits.connection_seconds) / CHECKS_PER_TIMEOUT)
            for each in list(self._open):
                if now() > min(each.poll_progress() + limits.stall_seconds, each.opened + limits.connection_seconds):
                    each.abort()


class _Connection(asyncio.Protocol):
    """Passes a transport's events on to aiohttp, and measures what the client sends and reads."""

    _transport: asyncio.Transport

    def __init__(self, connections: Connections, http: asyncio.Protocol) -> None:
        self._connections = connections
        self._http = http
        self.address = ""
        self.opened = self._progressed = now()
        self._received_bytes = self._last_unsent_bytes = 0

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def poll_progress(self) -> float:
        """Measures the unsent bytes, and returns when they last changed. Sending is no progress: it could trickle."""
        if self.unsent_bytes != self._last_unsent_bytes:
            self._last_unsent_bytes, self._progressed = self.unsent_bytes, now()
        return self._progressed

    def abort(self) -> None:
        self._connections.discard(self)
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.address = (transport.get_extra_info("peername") or [""])[0]
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        self._connections.add(self)
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes > self._connections.limits.request_bytes:
            self.abort()
        else:
            self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self.poll_progress()
        self._connections.make_room_for(self)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


async def _close_afterwards(_: web.Request, response: web.StreamResponse) -> None:
    response.force_close()
    response.headers["Connection"] = "close"
