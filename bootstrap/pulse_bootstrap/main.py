"""A bootstrap's life: join, invite, and serve until it is stopped."""

from collections.abc import Sequence
from typing import NoReturn

from pulse_bootstrap.admin_service import AdminService
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.service import start_monitoring
from pulse_swarm.net.address import Listener, NetworkConfig, PeerAddress
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.member import Member, join, own_address
from pulse_swarm.swarm.membership import Profile


async def host(
    profile: Profile,
    network_config: NetworkConfig,
    folder: StateFolder,
    events: EventLog,
    dashboard: Listener,
    trackers: Sequence[str],
) -> None:
    async with join(profile, network_config, folder, events) as member:
        admin_service = AdminService(member) if folder.has_key("organiser") else None
        if admin_service:
            member.spawn(admin_service.keep_looking())
        elif not network_config.entry_points:
            events.warn(f"{folder.path / 'organiser.key'} is missing: restore it, or nobody can be admitted or banned")
        elif not member.chain.orders.may_train(me := profile.identity.peer_id):
            events.warn(f"only nodes that name this bootstrap use it, until the organiser runs: pulse-swarm admit {me}")
        address = own_address(profile, member.transport)
        await start_monitoring(member, address, dashboard, trackers)
        if address:
            member.spawn(_keep_inviting(member, address, admin_service))
        await mirror(member)


async def _keep_inviting(member: Member, address: PeerAddress, admin_service: AdminService | None) -> None:
    """The invite is for the terminal alone, and stays out of the event log."""
    endpoint = address.endpoint
    while True:
        member.events.emit(
            "inviting",
            {"invite": admin_service and admin_service.invite},
            address=str(address),
            local=endpoint.is_loopback,
            public=endpoint.is_public,
            access=member.chain.orders.access,
            code_hash=member.run.body.code_hash,
        )
        shown = admin_service and admin_service.invite
        while shown == (admin_service and admin_service.invite):
            await member.changes.wait()


class Mirror:
    """To have a commit's blobs is to be there, so no move takes any work."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        pass

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        pass

    async def snapshot(self, header: CommitHeader) -> None:
        return None

    def blobs_in_use(self) -> tuple[BlobRef, ...]:
        return ()


async def mirror(member: Member) -> NoReturn:
    await member.fetcher.files("the base model", list(member.run.body.model_files.values()))
    if member.chain.orders.may_train(member.membership.me):
        await member.fetcher.files("the prompts", member.run.body.trainer_files)
    member.chain_sync.arrive(member.chain_sync.stored)
    while True:
        await member.chain_sync.catch_up(Mirror())
        member.events.waiting(_awaited(member))
        await member.changes.wait()


def _awaited(member: Member) -> str:
    if member.chain_sync.finished:
        return "Ctrl-C: the run is over, and its model is still served"
    if member.control.blocked_on:
        return member.control.blocked_on
    if not member.membership.live("trainer"):
        return "a trainer to join"
    return f"round {member.chain_sync.head.round + 1}"
