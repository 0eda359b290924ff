"""The read-only HTTP routes."""

import json
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from blake3 import blake3
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from pulse_swarm.dashboard.metrics import render_metrics
from pulse_swarm.dashboard.page import Page, View
from pulse_swarm.dashboard.scene import Json, Scene
from pulse_swarm.dashboard.state import swarm_state
from pulse_swarm.protocol.methods import StateRequest
from pulse_swarm.protocol.wire import Message
from pulse_swarm.schema import first_problem

_STATIC = Path(__file__).with_name("static")
_PLAIN_HOST = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:\d+)?", re.IGNORECASE)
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


def application(look: Callable[[], Awaitable[Scene]], *, is_private: bool) -> web.Application:
    page = Page()

    async def index(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_STATIC / "index.html")

    async def sections(request: web.Request) -> web.Response:
        """For the page alone. It names the sections that it has by their digests, and gets the others."""
        view, held = _query(View, request), request.query.get("have", "").split(".")
        found = page.sections(await look(), view)
        digests = {name: blake3(json.dumps([name, body]).encode()).hexdigest(6) for name, body in found.items()}
        changed = {name: body for name, body in found.items() if digests[name] not in held}
        return _json({"have": ".".join(digests.values()), "sections": changed})

    async def state(request: web.Request) -> web.Response:
        last = _query(StateRequest, request).last
        return _json(swarm_state(await look(), last))

    async def metrics(_: web.Request) -> web.Response:
        body = render_metrics(swarm_state(await look(), last=1))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    app = web.Application(middlewares=[_by_address_only] * is_private)
    routes = {"/": index, "/sections": sections, "/api/v1/state": state, "/metrics": metrics}
    app.add_routes([*(web.get(path, handler) for path, handler in routes.items()), web.static("/static", _STATIC)])
    app.on_response_prepare.append(add_headers)
    return app


def _query(kind: type[Message], request: web.Request) -> Message:
    try:
        return kind.model_validate(dict(request.query))
    except ValidationError as error:
        raise web.HTTPBadRequest(text=first_problem(error)) from None


def _json(body: Json) -> web.Response:
    response = web.json_response(text=json.dumps(body, separators=(",", ":")))
    response.enable_compression()
    return response


@web.middleware
async def _by_address_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Any web page could read a dashboard on loopback, by pointing its own site's name there."""
    if not _PLAIN_HOST.fullmatch(request.host):
        raise web.HTTPForbidden(text="The dashboard of a private run answers only at localhost or an IP address.")
    return await handler(request)
