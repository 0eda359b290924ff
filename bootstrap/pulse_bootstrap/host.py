"""A bootstrap's life: join, invite, and serve until it is stopped."""

import json
from collections.abc import Sequence

from pulse_bootstrap.mirror import mirror
from pulse_bootstrap.office import Office
from pulse_swarm.dashboard.lookout import Lookout
from pulse_swarm.dashboard.server import serve_dashboard
from pulse_swarm.dashboard.state import swarm_state
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import Listener, PeerAddress, Reach
from pulse_swarm.protocol.methods import STATE, Bytes, StateRequest
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.joining import join, own_address
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.presence import Profile
from pulse_swarm.trackers.tracking import report_to


async def host(
    profile: Profile,
    reach: Reach,
    folder: StateFolder,
    events: EventLog,
    dashboard: Listener,
    trackers: Sequence[str],
) -> None:
    async with join(profile, reach, folder, events) as member:
        office = Office(member) if folder.has_key("organiser") else None
        if office:
            member.spawn(office.keep_looking())
        elif not reach.entry_points:
            events.warn(f"{folder.path / 'organiser.key'} is missing: restore it, or nobody can be admitted or banned")
        elif not member.chain.orders.may_train(me := profile.identity.peer_id):
            events.warn(f"only nodes that name this bootstrap use it, until the organiser runs: pulse-swarm admit {me}")
        address = own_address(profile, member.transport)
        lookout = Lookout(member, address)
        report_to(trackers, member, lookout)
        await serve_dashboard(member, lookout, dashboard)

        async def on_state(peer: str, request: StateRequest) -> Bytes:
            scene = await lookout.look()
            scene = scene if member.chain.orders.may_train(peer) else scene.for_strangers()
            return Bytes(data=json.dumps(swarm_state(scene, request.last)).encode())

        await member.transport.serve(STATE, on_state)
        if address:
            member.spawn(_keep_inviting(member, address, office))
        await mirror(member)


async def _keep_inviting(member: Member, address: PeerAddress, office: Office | None) -> None:
    """The invite is for the terminal alone, and stays out of the event log."""
    endpoint = address.endpoint
    while True:
        member.events.emit(
            "inviting",
            {"invite": office and office.invite},
            address=str(address),
            local=endpoint.is_loopback,
            public=endpoint.is_public,
            access=member.chain.orders.access,
            code_hash=member.run.body.code_hash,
        )
        shown = office and office.invite
        while shown == (office and office.invite):
            await member.changes.wait()
