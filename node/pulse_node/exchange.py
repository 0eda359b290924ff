"""Runs one round's state machine against the real network, disk and clock."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from pulse_node.engine import Engine
from pulse_swarm.errors import UnavailableError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.protocol.messages import BlobRef
from pulse_swarm.protocol.methods import ROUND, RoundPost
from pulse_swarm.protocol.round_io import Event, Peers, Preview, Previewed, Publish, Reduce, Reduced, Send, Source
from pulse_swarm.protocol.rounds import Round
from pulse_swarm.swarm.fetching import RETRY_SECONDS
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker


class Exchange:
    def __init__(self, member: Member, worker: Worker, engine: Engine) -> None:
        self.machine = Round(member.profile.identity, member.run, member.follower.head, time.monotonic())
        self.announced = False
        """Whether this trainer has done its part, and so only waits."""
        self._member = member
        self._worker = worker
        self._engine = engine
        self._jobs: list[tuple[str, asyncio.Task[None]]] = []  # with the plan that each is for
        self._closed = False

    async def run(self) -> None:
        """Returns when there is a commit to adopt, whoever made it."""
        while not self._member.follower.is_behind():
            self.tick()
            await self._member.changes.wait()

    def close(self) -> None:
        self._closed = True
        for _, job in self._jobs:
            job.cancel()

    def tick(self) -> None:
        live = self._member.presence.live("trainer")
        at_head = {peer for peer, status in live.items() if status.head == self.machine.parent.position}
        self._dispatch(Peers(frozenset(live), frozenset(at_head)))

    def handle(self, event: Event) -> None:
        self.tick()  # the machine must not decide on an old view of who is there
        self._dispatch(event)

    def _dispatch(self, event: Event) -> None:
        if self._closed:
            return
        member = self._member
        for action in self.machine.handle(event, time.monotonic()):
            match action:
                case Send():
                    member.spawn(self._send(action))
                case Reduce() | Preview():
                    for plan, job in self._jobs:
                        if plan != action.plan:
                            job.cancel()
                    self._jobs.append((action.plan, member.spawn(self._work(action))))
                case Publish():
                    member.follower.publish(action.commit)
        if self.announced:
            wait = self.machine.waiting_for()
            source = f" from {member.presence.names(wait.whom)}" if wait.whom else ""
            member.events.waiting(f"{wait.what}{source}")

    async def _send(self, action: Send) -> None:
        with suppress(UnavailableError):  # the machine sends it again
            await self._member.rpc.call(action.peer, ROUND, RoundPost.of(action.message))

    async def _work(self, action: Reduce | Preview) -> None:
        """If this fails for good, the plan stalls and the machine makes another."""
        try:
            if isinstance(action, Reduce):
                parts = await self._gather([(action.shard, part) for part in action.parts])
                total = await self._worker.run(self._engine.reduce, action.shard, parts)
                self.handle(Reduced(action.plan, action.shard, total))
            else:
                sums = await self._gather(list(enumerate(action.sums)))
                outcome = await self._worker.run(self._engine.preview, sums, action.steps)
                self.handle(Previewed(action.plan, sums, outcome))
        except BadShardError as error:
            sources = action.parts if isinstance(action, Reduce) else action.sums
            self._member.rpc.reject(sources[error.position][0], str(error))

    async def _gather(self, wanted: Sequence[tuple[int, Source]]) -> tuple[BlobRef, ...]:
        async def fetch(shard: int, holder: str, blob: BlobRef) -> BlobRef:
            while True:
                try:
                    await self._member.fetcher.shard(shard, blob, holder)
                except UnavailableError:
                    await asyncio.sleep(RETRY_SECONDS)
                else:
                    return blob

        return tuple(await asyncio.gather(*(fetch(shard, *source) for shard, source in wanted)))
