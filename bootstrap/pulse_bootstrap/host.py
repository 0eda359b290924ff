"""An entry point at work. It holds no weights in memory: it mirrors the chain and its blobs for others to fetch."""

import json
import socket

from pulse_swarm.dashboard.server import serve_dashboard
from pulse_swarm.events import EventLog
from pulse_swarm.protocol.chain import Link
from pulse_swarm.protocol.messages import Commit
from pulse_swarm.protocol.methods import STATE, Bytes, Nothing
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.fetching import Fetcher
from pulse_swarm.swarm.member import Member, Reach, join
from pulse_swarm.swarm.presence import Profile


class Mirror:
    hashes_weights = False

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    async def advance(self, commit: Signed[Commit]) -> None:
        await self._fetcher.patch(commit.body)
        await self._fetcher.sums(commit.body)

    async def rewind(self, to: Link) -> Link:
        return to


async def host(reach: Reach, folder: StateFolder, events: EventLog, dashboard: socket.socket) -> None:
    identity = folder.key()
    name = f"bootstrap-{identity.peer_id[-6:]}" if reach.entry_points else "bootstrap"
    async with join(Profile(identity, "bootstrap", name), reach, folder, events) as member:
        read_state = await serve_dashboard(member, dashboard)

        async def on_state(_peer: str, _request: Nothing) -> Bytes:
            return Bytes(data=json.dumps(read_state()).encode())

        await member.rpc.serve(STATE, on_state)
        if member.address:
            events.emit("inviting", address=str(member.address), local=member.address.endpoint.is_loopback)
        await member.fetch_model()
        await member.fetcher.files("the prompts", [member.run.body.data])

        mirror, follower = Mirror(member.fetcher), member.follower
        follower.arrive(mirror, follower.stored)
        while True:
            await follower.catch_up(mirror)
            events.waiting(_awaited(member))
            await member.changes.wait()


def _awaited(member: Member) -> str:
    if member.follower.finished:
        return "Ctrl-C: the run is over, and its model is still served"
    if not member.presence.live("trainer"):
        return "a trainer to join"
    return f"round {member.follower.head.round + 1}"
