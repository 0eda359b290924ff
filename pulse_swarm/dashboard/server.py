"""The read-only HTTP server."""

import asyncio
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from pulse_swarm.dashboard.metrics import render_metrics
from pulse_swarm.dashboard.state import Json, swarm_state
from pulse_swarm.errors import UnavailableError
from pulse_swarm.protocol.methods import CENSUS, CensusRequest
from pulse_swarm.protocol.roster import Roster, Sighting
from pulse_swarm.swarm.member import Member

CENSUS_SECONDS = 1.0

_STATIC = Path(__file__).with_name("static")
_PLAIN_HOST = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def serve_dashboard(member: Member, listener: socket.socket) -> Callable[[], Json]:
    """Serves until the member leaves. Returns the function that gives the current state."""
    hearsay = Roster()

    def read_state() -> Json:
        now, own = time.monotonic(), member.presence.status()
        sightings = [*hearsay.sightings.values(), *member.presence.roster.sightings.values(), Sighting(own, now)]
        sightings.sort(key=lambda seen: (seen.status.body.serial, seen.heard))
        peers = {seen.status.author: seen for seen in sightings}
        state = swarm_state(member.run.body, member.chain, member.follower.head, peers, now)
        return state | {"state": member.chain.orders.state, "rejected": member.events.rejections}

    runner = web.AppRunner(_application(read_state, member.settings.private), access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    member.spawn(_hold_open(runner))
    if member.profile.role != "bootstrap":  # everyone greets the entry points, so they know first hand
        member.spawn(_keep_asking(member, hearsay))
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    member.events.emit("dashboard", url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    return read_state


def _application(read_state: Callable[[], Json], is_private: bool) -> web.Application:
    async def page(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_STATIC / "index.html")

    async def state(_: web.Request) -> web.Response:
        return web.json_response(read_state())

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=render_metrics(read_state()), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    application = web.Application(middlewares=[_by_address_only] * is_private)
    application.add_routes(
        [
            web.get("/", page),
            web.get("/api/v1/state", state),
            web.get("/metrics", metrics),
            web.static("/static", _STATIC),
        ]
    )
    application.on_response_prepare.append(add_headers)
    return application


@web.middleware
async def _by_address_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Any web page could read a dashboard on loopback, by pointing its own site's name there."""
    if not _PLAIN_HOST.fullmatch(request.host):
        raise web.HTTPForbidden(text="The dashboard of a private run answers only at localhost or an IP address.")
    return await handler(request)


async def _hold_open(runner: web.AppRunner) -> None:
    try:
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


async def _keep_asking(member: Member, hearsay: Roster) -> None:
    """A node meets only some of the swarm, and learns of the rest from the entry points."""
    while True:
        for entry_point in list(member.presence.live("bootstrap")):
            with suppress(UnavailableError):
                for heard in (await member.transport.call(entry_point, CENSUS, CensusRequest())).peers:
                    if heard.status.body.run == member.run.id:
                        hearsay.note(heard.status, time.monotonic() - heard.seconds_ago)
        await asyncio.sleep(CENSUS_SECONDS)
