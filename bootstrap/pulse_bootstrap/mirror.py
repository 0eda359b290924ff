"""A bootstrap holds no weights in memory: it mirrors the chain and its blobs for others to fetch."""

from typing import NoReturn

from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.member import Member


class Mirror:
    """To have a commit's blobs is to be there, so no move takes any work."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        pass

    async def jump(self, link: Link, snapshot: Snapshot | None) -> None:
        pass

    async def snapshot(self, link: Link) -> None:
        return None

    def blobs_in_use(self) -> tuple[BlobRef, ...]:
        return ()


async def mirror(member: Member) -> NoReturn:
    await member.fetcher.files("the base model", list(member.run.body.model_files.values()))
    if member.chain.orders.may_train(member.presence.me):
        await member.fetcher.files("the prompts", member.run.body.trainer_files)
    member.follower.arrive(member.follower.stored)
    while True:
        await member.follower.catch_up(Mirror())
        member.events.waiting(_awaited(member))
        await member.changes.wait()


def _awaited(member: Member) -> str:
    if member.follower.finished:
        return "Ctrl-C: the run is over, and its model is still served"
    if member.obedience.hold_up:
        return member.obedience.hold_up
    if not member.presence.live("trainer"):
        return "a trainer to join"
    return f"round {member.follower.head.round + 1}"
