"""Starting a member's dashboard and trackers."""

import json
from collections.abc import Sequence

from pulse_swarm.monitor.dashboard.collector import Collector
from pulse_swarm.monitor.dashboard.server import Dashboard, serve_dashboard
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.monitor.trackers.tracking import report_to
from pulse_swarm.net.address import Listener, PeerAddress
from pulse_swarm.protocol.methods import STATE, Bytes, StateRequest
from pulse_swarm.swarm.member import Member


async def start_monitoring(
    member: Member, join_address: PeerAddress | None, listener: Listener | None, trackers: Sequence[str]
) -> Dashboard | None:
    """Starts what the user has asked for. A bootstrap also answers `pulse-swarm status`."""
    if not listener and not trackers:
        return None
    collector = Collector(member, join_address)

    async def on_state(peer: str, request: StateRequest) -> Bytes:
        scene = await collector.look()
        scene = scene if member.chain.orders.may_train(peer) else scene.for_strangers()
        return Bytes(data=json.dumps(swarm_state(scene, request.last)).encode())

    report_to(trackers, member, collector)
    dashboard = await serve_dashboard(member, collector, listener) if listener else None
    if member.profile.role == "bootstrap":
        await member.transport.serve(STATE, on_state)
    return dashboard
