"""Runs one round's state machine against the real network, disk and clock."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

from pulse_node.engine import Engine
from pulse_node.scrutiny import BARRED_SECONDS
from pulse_node.witnessing import Witnessing
from pulse_swarm.changes import now
from pulse_swarm.errors import CorruptStateError, DamageError, PeerError, UnavailableError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.protocol.checks import challenge_of, needs_witnesses
from pulse_swarm.protocol.messages import BlobRef, Contribution, Witness, authors, total_steps
from pulse_swarm.protocol.methods import ROUND, RoundPost
from pulse_swarm.protocol.reports import crediting
from pulse_swarm.protocol.round_io import (
    Event,
    Peers,
    Prefetch,
    Preview,
    Previewed,
    Publish,
    Reduce,
    Reduced,
    Send,
    Source,
)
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
    def __init__(
        self, member: Member, worker: Worker, engine: Engine, witnessing: Witnessing, barred: dict[str, float]
    ) -> None:
        """`barred` has the trainers that were caught cheating, and until when. It outlives the round."""
        orders = member.chain.orders
        self._terms = orders.terms
        self.machine = Round(member.profile.identity, member.run, member.follower.head, now(), orders.epoch)
        self._has_announced = False
        self._member = member
        self._worker = worker
        self._engine = engine
        self._witnessing = witnessing
        self._barred = barred
        self._jobs: list[tuple[str | None, asyncio.Task[object]]] = []  # with the plan that each is for, if any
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

    def is_overruled(self) -> bool:
        """Whether the round cannot go on as it was: on an order of the organiser, or since the weights are corrupt."""
        return self._member.chain.orders.terms != self._terms or self._engine.self_check.failure is not None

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
        barred = frozenset(peer for peer, until in self._barred.items() if until > now())
        gone = self._written_off | barred
        heads = {peer: status.head for peer, status in trainers if status.head and peer not in gone}
        paces = {peer: status.pace_seconds for peer, status in trainers if status.pace_seconds is not None}
        near = {peer for peer, head in heads.items() if 0 <= parent.round - head.round <= MAX_LAG_ROUNDS}
        return Peers(
            live=frozenset(heads),
            at_head=frozenset(peer for peer, head in heads.items() if head.commit == parent.id),
            paces=paces,
            starved=frozenset((near & paces.keys()) - self._fed),
            barred=barred,
        )

    def _dispatch(self, event: Event) -> None:
        if self.is_closed or self.is_overruled():
            return
        member = self._member
        for action in self.machine.handle(event, now()):
            match action:
                case Send():
                    member.spawn(self._send(action))
                case Prefetch():
                    self._jobs.append((None, member.spawn(self._prefetch(action))))
                case Reduce() | Preview():
                    for plan, job in self._jobs:
                        if plan not in (None, action.plan):
                            job.cancel()
                    self._jobs.append((action.plan, member.spawn(self._work(action))))
                case Publish():
                    member.follower.publish(action.commit)

    def _say_what_is_awaited(self) -> None:
        member = self._member
        if self._has_announced and not self.is_closed and not member.follower.is_behind():
            wait = self.machine.waiting_for()
            if wait.whom == (member.presence.me,):
                member.events.working(f"round {self.machine.parent.round + 1}: working out {wait.what}")
            else:
                source = f" from {member.presence.names(wait.whom)}" if wait.whom else ""
                member.events.waiting(f"{wait.what}{source}")
            member.presence.pulse.await_round(self.machine.parent.id, wait.whom)

    async def _send(self, action: Send) -> None:
        """If it fails, the machine sends it again."""
        with self._errand(action.peer, "send"):
            await self._member.transport.call(action.peer, ROUND, RoundPost.of(action.message))

    async def _prefetch(self, action: Prefetch) -> None:
        holder, blob = action.source
        with suppress(UnavailableError):
            await self._member.fetcher.shard(action.shard, blob, [holder])

    async def _work(self, action: Reduce | Preview) -> None:
        """If this fails for good, the plan stalls and the machine makes another."""
        try:
            if isinstance(action, Reduce):
                parts = await self._gather([(action.shard, part) for part in action.parts])
                total = await self._worker.run(self._engine.reduce, action.shard, parts)
                self.handle(Reduced(action.plan, action.shard, total))
            else:
                await self._preview(action)
        except BadShardError as error:
            sources = action.parts if isinstance(action, Reduce) else action.sums
            self._bar(sources[error.position][0], str(error))
        except DamageError:
            await self._work(action)
        except CorruptStateError:
            self._member.changes.notify()

    async def _preview(self, action: Preview) -> None:
        sums, parts = tuple(blob for _, blob in action.sums), action.contributions
        witnessed = parts if action.is_proposer and needs_witnesses(parts) else ()
        asking = [self._member.spawn(self._witness(part, challenge_of(sums))) for part in witnessed]
        self._jobs += [(action.plan, job) for job in asking]
        await self._gather(list(enumerate(action.sums)))
        outcome = await self._worker.run(self._engine.preview, sums, total_steps(parts))
        witnesses = tuple([witness for job in asking if (witness := await job)])
        if not action.is_proposer or len(witnesses) < len(witnessed):
            return
        try:
            await self._worker.run(self._engine.check_sums, sums, len(parts), witnesses)
        except BadShardError as error:
            if not witnesses:
                raise
            await self._trace(error.position, action, witnesses)
        else:
            await self._worker.run(self._engine.self_check.check_shared)  # or the commit's hashes would hide the fault
            self.handle(Previewed(action.plan, sums, outcome, witnesses))

    async def _witness(self, contribution: Signed[Contribution], challenge: str) -> Signed[Witness] | None:
        while True:
            try:
                with self._errand(contribution.author, "witness"):
                    return await self._witnessing.ask(contribution, challenge)
            except PeerError as error:
                self._bar(contribution.author, str(error))
                return None
            await asyncio.sleep(RETRY_SECONDS)

    async def _trace(self, shard: int, action: Preview, witnesses: Sequence[Signed[Witness]]) -> None:
        parts = await self._gather([(shard, (c.author, c.body.shards[shard])) for c in action.contributions])
        if blame := await self._witnessing.trace(shard, *action.sums[shard], parts, witnesses):
            self._bar(*blame)
        else:  # FP32 parts that cancel out, which takes some doing
            self._written_off.update(authors(action.contributions))

    def _bar(self, peer: str, reason: str) -> None:
        self._member.transport.reject(peer, reason)
        if peer != self._member.presence.me:
            self._barred[peer] = now() + BARRED_SECONDS
            self._engine.remarks.append(crediting(peer, "rejected", self.machine.samples_of(peer), reason))
            self.handle(self._look_around())

    async def _gather(self, wanted: Sequence[tuple[int, Source]]) -> tuple[BlobRef, ...]:
        async def fetch(shard: int, holder: str, blob: BlobRef) -> BlobRef:
            while True:
                with self._errand(holder, "fetch"):
                    await self._member.fetcher.shard(shard, blob, [holder])
                    return blob
                await asyncio.sleep(RETRY_SECONDS)

        return tuple(await asyncio.gather(*(fetch(shard, *source) for shard, source in wanted)))

    @contextmanager
    def _errand(self, peer: str, kind: str) -> Iterator[None]:
        """Swallows a failure. A trainer with which an errand keeps failing counts as gone for the rest of the round."""
        try:
            yield
        except UnavailableError:
            since = self._failing_since.setdefault((peer, kind), now())
            if now() - since >= self._member.settings.swarm.grace_seconds / 2:
                self._written_off.add(peer)
        else:
            self._failing_since.pop((peer, kind), None)
