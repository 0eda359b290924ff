"""Joining a run over libp2p."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from random import SystemRandom

from pulse_swarm.events import EventLog
from pulse_swarm.net.address import PeerAddress, Reach, endpoints_in, first_free
from pulse_swarm.net.network import open_network
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.member import Member, take_part
from pulse_swarm.swarm.presence import Profile


@asynccontextmanager
async def join(
    profile: Profile,
    reach: Reach,
    folder: StateFolder,
    events: EventLog,
    on_run: Callable[[Manifest], None] = lambda _: None,
) -> AsyncIterator[Member]:
    reach = replace(reach, listen=reach.listen and first_free(reach.listen, folder.last_port("port")))  # peers know it
    async with open_network(profile.identity, profile.role, reach, events) as network:
        address = own_address(profile, network)
        if address and not reach.announce:
            folder.set_note("port", str(address.endpoint.port))
        listening = {"peer_id": profile.identity.peer_id, "name": profile.name, "address": address and str(address)}
        if reach.entry_points:
            events.emit("listening", **listening)
        entry_points = list(dict.fromkeys(entry.peer_id for entry in reach.entry_points))
        async with take_part(profile, entry_points, network, folder, events, SystemRandom(), on_run) as member:
            if not reach.entry_points:  # others dial a run's first address as soon as they see it
                events.emit("listening", **listening)
            run, settings = member.run, member.settings
            events.emit("joined", run=run.id, name=settings.name, model=run.body.model_name, rounds=settings.rounds)
            yield member


def own_address(profile: Profile, transport: Transport) -> PeerAddress | None:
    """The one that others are most likely to reach."""
    endpoints = endpoints_in(transport.addresses)
    return PeerAddress(endpoints[0], profile.identity.peer_id) if endpoints else None
