"""The dashboard's read-only HTTP routes: the page, /api/v1/state and /metrics."""

import asyncio
import json
import re
import socket
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from math import inf
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler
from blake3 import blake3
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from pulse_swarm.condition import now
from pulse_swarm.monitor.dashboard.connections import ConnectionLimits, Connections
from pulse_swarm.monitor.dashboard.metrics import render_metrics
from pulse_swarm.monitor.dashboard.page import PageQuery, page_sections
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.monitor.dashboard.timeseries import Json
from pulse_swarm.monitor.dashboard.view import SwarmView
from pulse_swarm.protocol.methods import StateRequest
from pulse_swarm.protocol.wire import Message
from pulse_swarm.schema import first_problem

LINGER_SECONDS = 3.0  # a page that is on screen polls several times within this
RECENT_READER_SECONDS = 10.0

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ADDRESS = re.compile(r"localhost|[0-9.]+|\[[0-9a-f:.]+\]")
_LOOPBACK = re.compile(r"localhost|127[0-9.]+|\[::1\]")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via")
_POLICY = [
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("default-src", "base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",  # so that no string can become markup, even by mistake
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@dataclass(eq=False)
class Dashboard:
    """Serves the views that `collect` returns. It answers at localhost, at IP addresses and at `host_names`."""

    collect: Callable[[], Awaitable[SwarmView]]
    host_names: Collection[str]
    limits: ConnectionLimits
    _last_read = -inf

    async def serve(self, listening: socket.socket) -> NoReturn:
        app, connections = web.Application(middlewares=[self._check_host]), Connections(self.limits)
        files = {f"/static/{path.relative_to(_STATIC)}": path for path in _STATIC.rglob("*") if path.is_file()}
        for route, path in (files | {"/": _STATIC / "index.html"}).items():
            app.router.add_get(route, partial(_file, path.read_bytes(), _TYPES.get(path.suffix, "text/plain")))
        routes = {"/sections": self._sections, "/api/v1/state": self._state, "/metrics": self._metrics}
        app.add_routes(web.get(route, partial(connections.in_turn, handler)) for route, handler in routes.items())
        app.on_response_prepare.append(_add_headers)
        await connections.serve(app, listening)

    async def linger(self) -> None:
        """Waits for open pages to poll again, so that they show the run's end. Returns at once if nobody is looking."""
        if now() - self._last_read < RECENT_READER_SECONDS:
            await asyncio.sleep(LINGER_SECONDS)

    @web.middleware
    async def _check_host(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses unknown host names, or any web page could read the dashboard by DNS rebinding."""
        if not (_ADDRESS.fullmatch(host := _bare(request.host)) or host in map(_bare, self.host_names)):
            raise web.HTTPForbidden(
                text="The dashboard answers only at localhost, an IP address, or a name given with --dashboard-host."
            )
        return await handler(request)

    async def _collect_for(self, request: web.Request) -> SwarmView:
        self._last_read = now()
        view = await self.collect()
        return view if _is_from_this_machine(request) else view.redacted()

    async def _sections(self, request: web.Request) -> web.Response:
        """Answers the page, which sends the digests of the sections that it has and gets the others."""
        query, held = _query(PageQuery, request), request.query.get("have", "").split(".")
        found = page_sections(await self._collect_for(request), query)
        digests = {name: blake3(json.dumps([name, body]).encode()).hexdigest(6) for name, body in found.items()}
        changed = {name: body for name, body in found.items() if digests[name] not in held}
        return _json({"have": ".".join(digests.values()), "sections": changed})

    async def _state(self, request: web.Request) -> web.Response:
        last = _query(StateRequest, request).last
        return _json(swarm_state(await self._collect_for(request), last))

    async def _metrics(self, request: web.Request) -> web.Response:
        body = render_metrics(swarm_state(await self._collect_for(request), last=1))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _file(body: bytes, kind: str, _: web.Request) -> web.Response:
    """Serves a file from memory: asyncio cannot safely abort a connection in the middle of a sendfile."""
    return web.Response(body=body, content_type=kind, charset="utf-8")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _query(kind: type[Message], request: web.Request) -> Message:
    try:
        return kind.model_validate(dict(request.query))
    except ValidationError as error:
        raise web.HTTPBadRequest(text=first_problem(error)) from None


def _json(body: Json) -> web.Response:
    response = web.json_response(text=json.dumps(body, separators=(",", ":")))
    response.enable_compression()
    return response


def _bare(host: str) -> str:
    """Returns a host without its port."""
    return re.sub(r"\.?(:\d+)?$", "", host.strip().lower(), count=1)


def _is_from_this_machine(request: web.Request) -> bool:
    """Returns whether the reader is on this machine or has a tunnel to it. One behind a reverse proxy is not."""
    is_proxied = any(header in request.headers for header in _PROXY_HEADERS)
    is_local = request.remote is not None and ip_address(request.remote).is_loopback
    return is_local and not is_proxied and _LOOPBACK.fullmatch(_bare(request.host)) is not None
