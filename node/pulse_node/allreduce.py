"""The all-reduce of one round: runs its state machine against the network, the disk and the clock.

Each shard's owner fetches all trainers' parts of it and sums them (reduce-scatter). Then every trainer fetches the
sums (all-gather).
"""

import asyncio
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from pulse_node.attestations import Attestations
from pulse_node.compute_thread import ComputeThread
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import CorruptStateError, DamageError, PeerError, UnavailableError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Attestation, Contribution, authors, stale_steps_in, steps_in
from pulse_swarm.protocol.methods import ROUND, RoundPost
from pulse_swarm.protocol.reports import crediting
from pulse_swarm.protocol.round_events import (
    AllGather,
    Event,
    Peers,
    Prefetch,
    Previewed,
    Publish,
    Reduce,
    Reduced,
    Send,
    Source,
)
from pulse_swarm.protocol.rounds import Round
from pulse_swarm.protocol.validation import challenge_of, needs_attestations
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.retry import retry
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.fetching import Fetcher
from pulse_swarm.swarm.member import Spawn
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.verify.audit_policy import BARRED_SECONDS

TICK_SECONDS = 0.5
STARVED_ROUNDS = 8
# A trainer that is further behind than this is not merely slow, and no round waits for it.
MAX_LAG_ROUNDS = 32


@dataclass(eq=False)
class AllReduce:
    """Feeds events to one `Round`, and carries out its actions."""

    identity: Identity
    chain_sync: ChainSync
    membership: Membership
    transport: Transport
    fetcher: Fetcher
    events: EventLog
    changes: Condition
    spawn: Spawn
    exchange: ComputeThread
    state: TrainerState
    attestations: Attestations
    barred: MutableMapping[str, float]
    """The trainers that were caught cheating, and until when. It outlives the round."""
    began: float | None = None
    """When the parent commit arrived."""

    def __post_init__(self) -> None:
        self._chain = chain = self.chain_sync.chain
        self._conditions = chain.orders.round_conditions
        head, orders, self._config = self.chain_sync.head, chain.orders, chain.orders.config
        self.machine = Round(self.identity, chain.run, head, now(), orders.epoch, self.began, self._config)
        self._has_announced = self._is_idle = False
        self._jobs: list[tuple[str | None, asyncio.Task[object]]] = []  # with the plan that each is for, if any
        self.is_closed = False
        self._unreachable: set[str] = set()
        self._failing_since: dict[tuple[str, str], float] = {}
        latest = islice(self._chain.ancestry(self.chain_sync.head), STARVED_ROUNDS)
        self._recent_contributors = {peer for header in latest for peer in header.contributors}

    async def run(self) -> None:
        while True:
            self._dispatch(self._peers())
            self._report_wait()
            await self.changes.wait(TICK_SECONDS)

    def is_overruled(self) -> bool:
        """Whether the round cannot go on as it was: on an order of the organiser, or since the weights are corrupt."""
        return self._chain.orders.round_conditions != self._conditions or self.state.self_check.failure is not None

    def close(self) -> None:
        self.is_closed = True
        for _, job in self._jobs:
            job.cancel()

    def announce(self, contribution: Signed[Contribution]) -> None:
        """Announces this trainer's contribution."""
        self._has_announced = True
        self.handle(contribution)
        self._report_wait()

    def show_wait(self) -> None:
        """Shows what the round waits for as the trainer's activity, from now on: it has no step to take."""
        self._is_idle = True
        self._report_wait()

    def handle(self, event: Event) -> None:
        if (peers := self._peers()) != self.machine.peers:  # it must not decide on an old view of who is there
            self._dispatch(peers)
        self._dispatch(event)

    def _peers(self) -> Peers:
        """Returns the other trainers as they are now seen. One that has no head is still loading its model."""
        trainers, parent = self.membership.live("trainer").items(), self.machine.parent
        barred = frozenset(peer for peer, until in self.barred.items() if until > now())
        gone = self._unreachable | barred
        heads = {peer: status.head for peer, status in trainers if status.head and peer not in gone}
        paces = {peer: status.pace_seconds for peer, status in trainers if status.pace_seconds is not None}
        near = {peer for peer, head in heads.items() if 0 <= parent.round - head.round <= MAX_LAG_ROUNDS}
        return Peers(
            live=frozenset(heads),
            at_head=frozenset(peer for peer, head in heads.items() if head.commit == parent.id),
            paces=paces,
            starved=frozenset((near & paces.keys()) - self._recent_contributors),
            barred=barred,
        )

    def _dispatch(self, event: Event) -> None:
        if self.is_closed or self.is_overruled():
            return
        for action in self.machine.handle(event, now()):
            match action:
                case Send():
                    self.spawn(self._send(action))
                case Prefetch():
                    self._jobs.append((None, self.spawn(self._prefetch(action))))
                case Reduce() | AllGather():
                    for plan, job in self._jobs:
                        if plan not in (None, action.plan):
                            job.cancel()
                    self._jobs.append((action.plan, self.spawn(self._work(action))))
                case Publish():
                    self.chain_sync.publish(action.commit)

    def _report_wait(self) -> None:
        if self._has_announced and not self.is_closed and not self.chain_sync.is_behind():
            wait = self.machine.waiting_for()
            self.membership.meter.await_round(self.machine.parent.id, wait.whom)
            if not self._is_idle:
                return
            if wait.whom == (self.membership.me,):
                self.events.working(f"round {self.machine.parent.round + 1}: working out {wait.what}")
            else:
                source = f" from {self.membership.names(wait.whom)}" if wait.whom else ""
                self.events.waiting(f"{wait.what}{source}")

    async def _send(self, action: Send) -> None:
        """Sends a message. If that fails, the state machine sends it again."""
        with suppress(UnavailableError), self._tracking_failures(action.peer, "send"):
            await self.transport.call(action.peer, ROUND, RoundPost.of(action.message))

    async def _prefetch(self, action: Prefetch) -> None:
        holder, blob = action.source
        with suppress(UnavailableError):
            await self.fetcher.shard(action.shard, blob, [holder])

    async def _work(self, action: Reduce | AllGather) -> None:
        """Reduces a shard or previews the step. If that fails for good, the state machine makes another plan."""
        job = partial(self._reduce, action) if isinstance(action, Reduce) else partial(self._preview, action)
        try:
            await retry(job, on=DamageError, pause_seconds=0)  # a damaged blob is dropped, and so is fetched again
        except BadShardError as error:
            sources = action.parts if isinstance(action, Reduce) else action.sums
            self._bar(sources[error.position][0], str(error))
        except CorruptStateError:
            self.changes.notify()

    async def _reduce(self, action: Reduce) -> None:
        parts = await self._fetch_all([(action.shard, part) for part in action.parts])
        total = await self.exchange.run(self.state.shared.reduce, action.shard, parts, action.steps, self._config)
        self.handle(Reduced(action.plan, action.shard, total))

    async def _preview(self, action: AllGather) -> None:
        sums, parts = tuple(blob for _, blob in action.sums), action.contributions
        attesting = parts if action.is_proposer and needs_attestations(parts) else ()
        asking = [self.spawn(self._attestation(part, challenge_of(sums))) for part in attesting]
        self._jobs += [(action.plan, job) for job in asking]
        await self._fetch_all(list(enumerate(action.sums)))
        outcome = await self.exchange.run(
            self.state.shared.preview, sums, steps_in(parts), stale_steps_in(parts), self._config
        )
        attestations = tuple([attestation for job in asking if (attestation := await job)])
        if not action.is_proposer or len(attestations) < len(attesting):
            return
        try:
            await self.exchange.run(self.state.shared.check_sums, sums, steps_in(parts), attestations, self._config)
        except BadShardError as error:
            if not attestations:
                raise
            await self._trace(error.position, action, attestations)
        else:
            await self.exchange.run(self.state.shared.check_own_state)  # or the commit's hashes would hide the fault
            self.handle(Previewed(action.plan, sums, outcome, attestations))

    async def _attestation(self, contribution: Signed[Contribution], challenge: str) -> Signed[Attestation] | None:
        async def ask() -> Signed[Attestation]:
            with self._tracking_failures(contribution.author, "attest"):
                return await self.attestations.ask(contribution, challenge)

        try:
            return await retry(ask)
        except PeerError as error:
            self._bar(contribution.author, str(error))
            return None

    async def _trace(self, shard: int, action: AllGather, attestations: Sequence[Signed[Attestation]]) -> None:
        parts = await self._fetch_all([(shard, (c.author, c.body.shards[shard])) for c in action.contributions])
        if blame := await self.attestations.trace(
            shard, *action.sums[shard], parts, steps_in(action.contributions), attestations, self._config
        ):
            self._bar(*blame)
        else:  # FP32 parts that cancel out, which takes some doing
            self._unreachable.update(authors(action.contributions))

    def _bar(self, peer: str, reason: str) -> None:
        self.transport.reject(peer, reason)
        if peer != self.membership.me:
            self.barred[peer] = now() + BARRED_SECONDS
            self.state.extra_reports.append(crediting(peer, "rejected", self.machine.samples_of(peer), reason))
            self.handle(self._peers())

    async def _fetch_all(self, wanted: Sequence[tuple[int, Source]]) -> tuple[BlobRef, ...]:
        async def fetch(shard: int, holder: str, blob: BlobRef) -> BlobRef:
            with self._tracking_failures(holder, "fetch"):
                await self.fetcher.shard(shard, blob, [holder])
            return blob

        return tuple(await asyncio.gather(*(retry(partial(fetch, shard, *source)) for shard, source in wanted)))

    @contextmanager
    def _tracking_failures(self, peer: str, kind: str) -> Iterator[None]:
        """Counts a trainer as gone for the rest of the round if requests of one kind to it keep failing."""
        try:
            yield
        except UnavailableError:
            since = self._failing_since.setdefault((peer, kind), now())
            if now() - since >= self._chain.run.body.settings.swarm.grace_seconds / 2:
                self._unreachable.add(peer)
            raise
        else:
            self._failing_since.pop((peer, kind), None)
