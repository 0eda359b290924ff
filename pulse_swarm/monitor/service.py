"""Starts a member's dashboard and trackers. No other module of `monitor` sees the `Member`."""

import json
from collections.abc import Sequence

from pulse_swarm.monitor.dashboard.collector import Collector, PeerTablePoller
from pulse_swarm.monitor.dashboard.connections import ConnectionLimits
from pulse_swarm.monitor.dashboard.server import Dashboard
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.monitor.trackers.tracking import TrackerLogger
from pulse_swarm.net.address import Listener, PeerAddress
from pulse_swarm.protocol.methods import STATE, Bytes, StateRequest
from pulse_swarm.swarm.member import Member


async def start_monitoring(
    member: Member, join_address: PeerAddress | None, listener: Listener | None, trackers: Sequence[str]
) -> Dashboard | None:
    """Starts the dashboard and trackers that the user asked for. A bootstrap also answers `pulse-swarm status`."""
    if not listener and not trackers:
        return None
    membership, folder, events = member.membership, member.folder, member.events
    poller = PeerTablePoller(member.chain, membership, member.transport)
    address = str(join_address) if join_address else None
    collector = Collector(
        member.chain_sync,
        membership,
        poller,
        member.admission,
        member.examples,
        member.samples.log,
        folder,
        events,
        address,
    )

    async def on_state(peer: str, request: StateRequest) -> Bytes:
        view = await collector.collect()
        view = view if member.access.is_insider(peer) else view.redacted()
        return Bytes(data=json.dumps(swarm_state(view, request.last)).encode())

    member.spawn(poller.keep_polling())
    for name in dict.fromkeys(map(str, trackers)):
        logger = TrackerLogger(name, collector.series, collector.update_series, membership.me, folder, events)
        member.spawn(logger.keep_logging())
    if member.profile.role == "bootstrap":
        await member.transport.serve(STATE, on_state)
    if not listener:
        return None
    dashboard = Dashboard(collector.collect, listener.host_names, ConnectionLimits())
    member.spawn(dashboard.serve(listener.socket))
    host, port = listener.socket.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    events.emit("dashboard", url=f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    return dashboard
