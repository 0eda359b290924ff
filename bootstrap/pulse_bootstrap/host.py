"""A bootstrap's life: join, invite, and serve until it is stopped."""

import json
import socket

from pulse_bootstrap.mirror import mirror
from pulse_swarm.dashboard.server import serve_dashboard
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import Reach
from pulse_swarm.protocol.methods import STATE, Bytes, Nothing
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.joining import join, own_address
from pulse_swarm.swarm.presence import Profile


async def host(
    reach: Reach, folder: StateFolder, events: EventLog, dashboard: socket.socket, max_disk: int | None
) -> None:
    identity = folder.key()
    name = f"bootstrap-{identity.peer_id[-6:]}" if reach.entry_points else "bootstrap"
    profile = Profile(identity, "bootstrap", name, max_disk=max_disk)
    async with join(profile, reach, folder, events) as member:
        read_state = await serve_dashboard(member, dashboard)

        async def on_state(_peer: str, _request: Nothing) -> Bytes:
            return Bytes(data=json.dumps(read_state()).encode())

        await member.transport.serve(STATE, on_state)
        if address := own_address(profile, member.transport):
            endpoint = address.endpoint
            events.emit("inviting", address=str(address), local=endpoint.is_loopback, public=endpoint.is_public)
        await mirror(member)
