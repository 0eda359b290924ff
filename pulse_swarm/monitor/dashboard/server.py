"""Serving the dashboard for as long as a member is in its run."""

import asyncio
from contextlib import AsyncExitStack
from math import inf

from pulse_swarm.condition import now
from pulse_swarm.monitor.dashboard.collector import Collector
from pulse_swarm.monitor.dashboard.connections import Connections, Limits
from pulse_swarm.monitor.dashboard.routes import application
from pulse_swarm.monitor.dashboard.scene import Scene
from pulse_swarm.net.address import Listener
from pulse_swarm.swarm.member import Member

LINGER_SECONDS = 3.0  # a page that is on screen polls several times within this
RECENT_READER_SECONDS = 10.0


class Dashboard:
    """Gives the routes their scenes, and remembers when somebody last asked for one."""

    def __init__(self, lookout: Collector) -> None:
        self._lookout = lookout
        self._last_read = -inf

    async def look(self) -> Scene:
        self._last_read = now()
        return await self._lookout.look()

    async def linger(self) -> None:
        """Waits for open pages to poll again, so that they show the run's end. Returns at once if nobody is looking."""
        if now() - self._last_read < RECENT_READER_SECONDS:
            await asyncio.sleep(LINGER_SECONDS)


async def serve_dashboard(member: Member, lookout: Collector, listener: Listener) -> Dashboard:
    dashboard, connections, server = Dashboard(lookout), Connections(Limits()), AsyncExitStack()
    app = application(dashboard.look, connections, listener.host_names)
    await server.enter_async_context(connections.serving(app, listener.socket))
    member.spawn(_hold_open(server))
    host, port = listener.socket.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    member.events.emit("dashboard", url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    return dashboard


async def _hold_open(server: AsyncExitStack) -> None:
    async with server:
        await asyncio.Event().wait()
