"""A bootstrap's life: join, invite, and serve until it is stopped."""

import json
import socket

from pulse_bootstrap.mirror import mirror
from pulse_bootstrap.office import Office
from pulse_swarm.dashboard.server import serve_dashboard
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import PeerAddress, Reach
from pulse_swarm.protocol.methods import STATE, Bytes, Nothing
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.joining import join, own_address
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.presence import Profile


async def host(profile: Profile, reach: Reach, folder: StateFolder, events: EventLog, dashboard: socket.socket) -> None:
    async with join(profile, reach, folder, events) as member:
        office = Office(member) if folder.has_key("organiser") else None
        if office:
            member.spawn(office.keep_looking())
        elif not reach.entry_points:
            events.warn(f"{folder.path / 'organiser.key'} is missing: restore it, or nobody can be admitted or banned")
        elif not member.chain.orders.may_train(me := profile.identity.peer_id):
            events.warn(f"only nodes that name this bootstrap use it, until the organiser runs: pulse-swarm admit {me}")
        read_state = await serve_dashboard(member, dashboard)

        async def on_state(_peer: str, _request: Nothing) -> Bytes:
            return Bytes(data=json.dumps(read_state()).encode())

        await member.transport.serve(STATE, on_state)
        if address := own_address(profile, member.transport):
            member.spawn(_keep_inviting(member, address, office))
        await mirror(member)


async def _keep_inviting(member: Member, address: PeerAddress, office: Office | None) -> None:
    """The invite is for the terminal alone, and stays out of the event log."""
    chain, endpoint = member.chain, address.endpoint
    access = "open" if chain.orders.is_open else "private" if chain.orders.is_private else "approval"
    while True:
        member.events.emit(
            "inviting",
            {"invite": office and office.invite},
            address=str(address),
            local=endpoint.is_loopback,
            public=endpoint.is_public,
            access=access,
            code_hash=member.run.body.code_hash,
        )
        shown = office and office.invite
        while shown == (office and office.invite):
            await member.changes.wait()
