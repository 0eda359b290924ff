"""The read-only HTTP routes."""

import json
import re
from collections.abc import Awaitable, Callable, Collection
from ipaddress import ip_address
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from blake3 import blake3
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from pulse_swarm.monitor.dashboard.connections import Connections
from pulse_swarm.monitor.dashboard.metrics import render_metrics
from pulse_swarm.monitor.dashboard.page import Page, View
from pulse_swarm.monitor.dashboard.scene import Json, Scene
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.protocol.methods import StateRequest
from pulse_swarm.protocol.wire import Message
from pulse_swarm.schema import first_problem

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


def application(
    look: Callable[[], Awaitable[Scene]], connections: Connections, host_names: Collection[str] = ()
) -> web.Application:
    """Returns the routes. They answer at localhost, at IP addresses and at `host_names`."""
    page, names = Page(), {_bare(name) for name in host_names}

    async def scene_for(request: web.Request) -> Scene:
        scene = await look()
        return scene if _is_from_this_machine(request) else scene.for_strangers()

    @web.middleware
    async def check_host(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Any web page could read a dashboard on loopback, by pointing its own site's name there."""
        if not (_ADDRESS.fullmatch(host := _bare(request.host)) or host in names):
            raise web.HTTPForbidden(
                text="The dashboard answers only at localhost, an IP address, or a name given with --dashboard-host."
            )
        return await handler(request)

    def in_turn(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            async with connections.turn(request):
                return await handler(request)

        return handle

    async def sections(request: web.Request) -> web.Response:
        """For the page alone. It names the sections that it has by their digests, and gets the others."""
        view, held = _query(View, request), request.query.get("have", "").split(".")
        found = page.sections(await scene_for(request), view)
        digests = {name: blake3(json.dumps([name, body]).encode()).hexdigest(6) for name, body in found.items()}
        changed = {name: body for name, body in found.items() if digests[name] not in held}
        return _json({"have": ".".join(digests.values()), "sections": changed})

    async def state(request: web.Request) -> web.Response:
        last = _query(StateRequest, request).last
        return _json(swarm_state(await scene_for(request), last))

    async def metrics(_: web.Request) -> web.Response:
        body = render_metrics(swarm_state(await look(), last=1))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    app = web.Application(middlewares=[check_host])
    files = {f"/static/{path.relative_to(_STATIC).as_posix()}": path for path in _STATIC.rglob("*") if path.is_file()}
    app.add_routes(web.get(route, _file(path)) for route, path in (files | {"/": _STATIC / "index.html"}).items())
    routes = {"/sections": sections, "/api/v1/state": state, "/metrics": metrics}
    app.add_routes(web.get(route, in_turn(handler)) for route, handler in routes.items())
    app.on_response_prepare.append(add_headers)
    return app


def _file(path: Path) -> Handler:
    """Serves a file from memory: asyncio cannot safely abort a connection in the middle of a sendfile."""
    body, kind = path.read_bytes(), _TYPES.get(path.suffix, "text/plain")

    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8")

    return handle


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
    """Whether the reader is on this machine or has a tunnel to it. One behind a reverse proxy is not."""
    is_proxied = any(header in request.headers for header in _PROXY_HEADERS)
    is_local = request.remote is not None and ip_address(request.remote).is_loopback
    return is_local and not is_proxied and _LOOPBACK.fullmatch(_bare(request.host)) is not None
