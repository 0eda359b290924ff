"""Runs one round's state machine against the real network, disk and clock."""

import asyncio
from collections.abc import Awaitable, Sequence
from itertools import islice

from pulse_node.engine import Engine
from pulse_swarm.changes import now
from pulse_swarm.errors import DamageError, UnavailableError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.protocol.messages import BlobRef, Contribution
from pulse_swarm.protocol.methods import ROUND, RoundPost
from pulse_swarm.protocol.round_io import Event, Peers, Preview, Previewed, Publish, Reduce, Reduced, Send, Source
from pulse_swarm.protocol.rounds import Round
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.fetching import RETRY_SECONDS
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker

TICK_SECONDS = 0.5
STARVED_ROUNDS = 8
# A trainer that is further behind than this is not merely slow, and no round waits for it.
MAX_LAG_ROUNDS = 32


class Exchange:
    def __init__(self, member: Member, worker: Worker, engine: Engine) -> None:
        self.machine = Round(member.profile.identity, member.run, member.follower.head, now())
        self._has_announced = False
        self._member = member
        self._worker = worker
        self._engine = engine
        self._jobs: list[tuple[str, asyncio.Task[None]]] = []  # with the plan that each is for
        self.is_closed = False
        self._written_off: set[str] = set()
        self._failing_since: dict[tuple[str, str], float] = {}
        latest = islice(member.chain.ancestry(member.follower.head), STARVED_ROUNDS)
        self._fed = {peer for link in latest for peer in link.contributors}

    async def run(self) -> None:
        while True:
            self._dispatch(self._look_around())
            self._say_what_is_awaited()
            await self._member.changes.wait(TICK_SECONDS)

    def close(self) -> None:
        self.is_closed = True
        for _, job in self._jobs:
            job.cancel()

    def announce(self, contribution: Signed[Contribution]) -> None:
        """This trainer has done its part, and from now on only waits."""
        self._has_announced = True
        self.handle(contribution)
        self._say_what_is_awaited()

    def handle(self, event: Event) -> None:
        if (peers := self._look_around()) != self.machine.peers:  # it must not decide on an old view of who is there
            self._dispatch(peers)
        self._dispatch(event)

    def _look_around(self) -> Peers:
        """A trainer that has no head is still loading its model."""
        trainers, parent = self._member.presence.live("trainer").items(), self.machine.parent
        heads = {peer: status.head for peer, status in trainers if status.head and peer not in self._written_off}
        paces = {peer: status.pace_seconds for peer, status in trainers if status.pace_seconds is not None}
        near = {peer for peer, head in heads.items() if 0 <= parent.round - head.round <= MAX_LAG_ROUNDS}
        return Peers(
            live=frozenset(heads),
            at_head=frozenset(peer for peer, head in heads.items() if head.commit == parent.id),
            paces=paces,
            starved=frozenset((near & paces.keys()) - self._fed),
        )

    def _dispatch(self, event: Event) -> None:
        if self.is_closed:
            return
        member = self._member
        for action in self.machine.handle(event, now()):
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

    def _say_what_is_awaited(self) -> None:
        member = self._member
        if self._has_announced and not self.is_closed and not member.follower.is_behind():
            wait = self.machine.waiting_for()
            source = f" from {member.presence.names(wait.whom)}" if wait.whom else ""
            member.events.waiting(f"{wait.what}{source}")

    async def _send(self, action: Send) -> None:
        """If it fails, the machine sends it again."""
        await self._try(
            action.peer, "send", self._member.transport.call(action.peer, ROUND, RoundPost.of(action.message))
        )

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
            self._member.transport.reject(sources[error.position][0], str(error))
        except DamageError:
            await self._work(action)

    async def _gather(self, wanted: Sequence[tuple[int, Source]]) -> tuple[BlobRef, ...]:
        async def fetch(shard: int, holder: str, blob: BlobRef) -> BlobRef:
            while not await self._try(holder, "fetch", self._member.fetcher.shard(shard, blob, [holder])):
                await asyncio.sleep(RETRY_SECONDS)
            return blob

        return tuple(await asyncio.gather(*(fetch(shard, *source) for shard, source in wanted)))

    async def _try(self, peer: str, errand: str, attempt: Awaitable[object]) -> bool:
        """A trainer that greets, but with which an errand keeps failing, counts as gone for the rest of the round."""
        try:
            await attempt
        except UnavailableError:
            since = self._failing_since.setdefault((peer, errand), now())
            if now() - since >= self._member.settings.swarm.grace_seconds / 2:
                self._written_off.add(peer)
            return False
        self._failing_since.pop((peer, errand), None)
        return True
