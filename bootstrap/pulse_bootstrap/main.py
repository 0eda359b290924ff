"""The bootstrap's entry point: it joins the run, prints the invite, and mirrors the history until it is stopped."""

from collections.abc import Sequence
from typing import NoReturn

from pulse_bootstrap.admin_service import AdminService, RestartBarrier
from pulse_bootstrap.finaliser import Finaliser
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.service import start_monitoring
from pulse_swarm.net.address import Listener, NetworkConfig, PeerAddress
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Commit, Snapshot
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.admin import Organiser
from pulse_swarm.swarm.member import Member, join, own_address
from pulse_swarm.swarm.membership import Profile


class Mirror:
    """A bootstrap's `ChainReplica`. It holds no weights, so a move needs nothing but the stored blobs."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        pass

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        pass

    async def snapshot(self, header: CommitHeader) -> None:
        return None

    def blobs_in_use(self) -> tuple[BlobRef, ...]:
        return ()


async def run_bootstrap(
    profile: Profile,
    network_config: NetworkConfig,
    folder: StateFolder,
    events: EventLog,
    dashboard: Listener,
    trackers: Sequence[str],
) -> None:
    async with join(profile, network_config, folder, events) as member:
        admin_service = None
        if folder.has_key("organiser"):
            admin_service = start_admin_service(member)
        elif not network_config.entry_points:
            events.warn(f"{folder.path / 'organiser.key'} is missing: restore it, or nobody can be admitted or banned")
        elif not member.chain.orders.may_train(me := profile.identity.peer_id):
            events.warn(f"only nodes that name this bootstrap use it, until the organiser runs: pulse-swarm admit {me}")
        address = own_address(profile, member.transport)
        await start_monitoring(member, address, dashboard, trackers)
        if address:
            member.spawn(_keep_inviting(member, address, admin_service))
        await mirror(member)


def start_admin_service(member: Member) -> AdminService:
    """Builds the parts that only the organiser's bootstrap has, and runs them until the member leaves."""
    folder, chain_sync, control, organiser = member.folder, member.chain_sync, member.control, Organiser(member.folder)
    header_sync, membership, finality = member.header_sync, member.membership, member.finality
    barrier = RestartBarrier(folder, chain_sync, header_sync, membership, control, finality)
    finaliser = Finaliser(organiser, member.chain, chain_sync, header_sync, membership, finality, member.collector)
    service = AdminService(
        membership.me, organiser, barrier, finaliser, chain_sync, control, folder, member.events, member.changes
    )
    member.admission.decide_with(service.decide, organiser.is_invited)
    service.issue_posted()
    member.spawn(service.keep_running())
    return service


async def mirror(member: Member) -> NoReturn:
    """Fetches the run's files, and then the blobs of each round of the best history."""
    await member.fetcher.files("the base model", list(member.run.body.model_files.values()))
    if member.chain.orders.may_train(member.membership.me):
        manifest = member.chain.orders.manifest  # the garbage collector fetches a later one's files
        await member.fetcher.files(
            "the prompts", manifest.trainer_files, lambda: member.chain.orders.manifest != manifest
        )
    member.chain_sync.record_head(member.chain_sync.stored)
    while True:
        await member.chain_sync.catch_up(Mirror())
        member.events.waiting(_waiting_for(member))
        await member.changes.wait()


async def _keep_inviting(member: Member, address: PeerAddress, admin_service: AdminService | None) -> None:
    """Shows how to join, and again when that changes. The invite stays out of the event log."""
    endpoint = address.endpoint

    def terms() -> object:
        return admin_service and admin_service.invite, member.chain.orders.manifest.code_hash

    while True:
        member.events.emit(
            "inviting",
            {"invite": admin_service and admin_service.invite},
            address=str(address),
            local=endpoint.is_loopback,
            public=endpoint.is_public,
            access=member.chain.orders.access,
            code_hash=member.chain.orders.manifest.code_hash,
        )
        shown = terms()
        while shown == terms():
            await member.changes.wait()


def _waiting_for(member: Member) -> str:
    if member.chain_sync.finished:
        return "Ctrl-C: the run is over, and its model is still served"
    if member.control.blocked_on:
        return member.control.blocked_on
    files = member.chain.orders.manifest.trainer_files if member.admission.decide else ()
    if not all(blob in member.folder.blobs for blob in files):
        return "the run's data or reward code, which is lost here. `pulse-swarm amend` puts it back"
    if not member.membership.live("trainer"):
        return "a trainer to join"
    return f"round {member.chain_sync.head.round + 1}"
