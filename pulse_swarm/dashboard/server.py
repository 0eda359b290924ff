"""Serving the dashboard for as long as a member is in its run."""

import asyncio

from aiohttp import web

from pulse_swarm.dashboard.lookout import Lookout
from pulse_swarm.dashboard.routes import application
from pulse_swarm.net.address import Listener
from pulse_swarm.swarm.member import Member


async def serve_dashboard(member: Member, lookout: Lookout, listener: Listener) -> None:
    app = application(lookout.look, listener.host_names)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener.socket).start()
    member.spawn(_hold_open(runner))
    host, port = listener.socket.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    member.events.emit("dashboard", url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")


async def _hold_open(runner: web.AppRunner) -> None:
    try:
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
