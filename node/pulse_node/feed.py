"""A trainer's supply of scored samples: ordered ahead from rollout nodes, or sampled by the trainer itself."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

from pulse_node.engine import Engine
from pulse_node.reward_health import RewardHealth
from pulse_node.scrutiny import Scrutiny
from pulse_swarm.changes import now
from pulse_swarm.data.rows import Row
from pulse_swarm.errors import UnavailableError
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.protocol.methods import SampleRequest, Samples, sampling_of
from pulse_swarm.protocol.reports import crediting
from pulse_swarm.protocol.roster import MAX_PEERS
from pulse_swarm.recent import Recent
from pulse_swarm.rl.inspection import Inspection
from pulse_swarm.rl.samples import Group, rewards_in
from pulse_swarm.rl.task import Share
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import StoppingError, Worker

REST_AFTER_FAILURE_SECONDS = 10.0
OVERDUE_DELIVERIES = 2
TIMED_DELIVERIES = 16

STALE = "the weights had moved on before its turn came"


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    sampler: str
    inspection: Inspection | None = None
    """A trainer does not inspect its own samples."""

    @property
    def samples(self) -> int:
        return sum(len(group.completions) for group in self.groups)


@dataclass(frozen=True)
class _Delivery:
    commit: str
    groups: list[Group]


@dataclass(frozen=True)
class _Order:
    peer: str
    job: SamplingJob
    reply: asyncio.Task[_Delivery | None]
    placed: float


class Feed:
    """Keeps one batch for each rollout node on order or in stock: enough to overlap, and as fresh as that allows."""

    def __init__(self, member: Member, worker: Worker, engine: Engine, health: RewardHealth) -> None:
        self.is_sampling = False
        """Whether the trainer is sampling for itself just now."""
        self._member = member
        self._worker = worker
        self._engine = engine
        self._learning = engine.learning
        self._health = health
        self._remark = engine.remarks.append  # for the samples that arrive and are not trained on
        self._scrutiny = Scrutiny(member.settings.swarm.audit_tolerance, member.random)
        self._orders: list[_Order] = []
        self._resting: dict[str, float] = {}
        self._faults = Recent[str, str](MAX_PEERS)
        self._delivery_seconds: deque[float] = deque(maxlen=TIMED_DELIVERIES)
        self._drawn = 0
        self._scoring = asyncio.Lock()

    async def take(self, steps_left: int) -> Batch | None:
        """`steps_left` counts the steps still to come in this round, the one that this batch is for included.

        Returns None if the trainer sampled for itself, and no completion could be scored.
        """
        member, last_call = self._member, now() + self._patience()  # however many orders fail one after another
        while True:
            self.order_ahead(steps_left)
            for order in self._orders:
                if order.reply.done() and (delivery := order.reply.result()):
                    self._orders.remove(order)
                    self.order_ahead(steps_left - 1)
                    return self._unpack(order, delivery)
            until = min(last_call, max(map(self._overdue_at, self._orders), default=now()))
            if now() >= until or self._health.is_failing:  # only its own samples can show whose fault that is
                return await self._sample()
            member.events.waiting(f"samples from {member.presence.names(sorted({o.peer for o in self._orders}))}")
            await member.changes.wait(until - now())

    def accept(self, batch: Batch) -> None:
        if batch.inspection:
            self._scrutiny.passed(batch.sampler, batch.inspection)

    def reject(self, peer: str, samples: int, reason: str) -> None:
        """What else the peer has delivered is dropped too."""
        self._scrutiny.caught(peer, now())
        self._member.transport.reject(peer, reason)
        self._faults[peer] = reason
        self._remark(crediting(peer, "rejected", samples, reason))

    def order_ahead(self, steps_left: int) -> None:
        member, rules, is_proven = self._member, self._member.settings.swarm, self._scrutiny.is_proven
        head = member.follower.head
        for order in [order for order in self._orders if self._is_lost(order)]:
            self._drop(order)

        later_rounds = min(rules.max_staleness, member.settings.rounds - head.round - 1)
        samplers, busy = self._samplers(), {order.peer for order in self._orders}
        expected = [o for o in self._orders if o.peer in samplers and (is_proven(o.peer) or not self._is_overdue(o))]
        idle = [peer for peer in samplers if peer not in busy]
        member.random.shuffle(idle)
        places = self._scrutiny.newcomer_orders(now()) - sum(not is_proven(peer) for peer in busy)
        newcomers = [peer for peer in idle if not is_proven(peer)][: max(0, places)]
        shortfall = steps_left + later_rounds * rules.inner_steps - len(expected)
        for peer in [peer for peer in idle if is_proven(peer) or peer in newcomers][: max(0, shortfall)]:
            rows, job = self._draw()
            reply = member.spawn(self._ask(peer, rows, SampleRequest(run=member.run.id, round=head.round, job=job)))
            reply.add_done_callback(lambda _: member.changes.notify())
            self._orders.append(_Order(peer, job, reply, now()))

    def _drop(self, order: _Order) -> None:
        self._orders.remove(order)
        if order.reply.cancel() or not order.reply.result():
            return
        if self._is_shut_out(order.peer):
            reason = self._faults.get(order.peer, "the organiser has banned it")
            self._remark(crediting(order.peer, "rejected", order.job.samples, reason))
        else:
            self._remark(crediting(order.peer, "stale", order.job.samples, STALE))

    def _unpack(self, order: _Order, delivery: _Delivery) -> Batch:
        groups = delivery.groups
        staleness = self._member.follower.head.round - self._member.chain[delivery.commit].round
        return Batch(groups, order.peer, self._scrutiny.inspection(order.peer, order.job, groups, staleness))

    async def _sample(self) -> Batch | None:
        (rows, job), me = self._draw(), self._member.presence.me
        self._member.events.working("sampling for itself: no rollout node is ready")
        self.is_sampling = True
        try:
            completions = await self._worker.run(self._engine.sample, job)
            groups = await self._score(me, rows, job, completions)
        finally:
            self.is_sampling = False
        if groups is None:
            await asyncio.sleep(self._health.pause_after_failure())
            return None
        return Batch(groups, me)

    async def _score(
        self, sampler: str, rows: list[Row], job: SamplingJob, completions: Sequence[Completion]
    ) -> list[Group] | None:
        """Rewards a batch off the worker, to overlap with training. Returns None if nothing got a reward."""
        try:
            async with self._scoring:  # or batches that wait their turn would use up the threads
                groups = await asyncio.to_thread(self._learning.score, rows, job, completions)
        except StoppingError:
            return None
        self._health.note(groups, sampler)
        return groups if rewards_in(groups) else None

    def _patience(self) -> float:
        usual = median_low(self._delivery_seconds or [0.0])
        return OVERDUE_DELIVERIES * usual + self._member.settings.swarm.grace_seconds

    def _overdue_at(self, order: _Order) -> float:
        """A rollout node that hangs, or is far slower than the rest, must not hold the trainer up. The order stands."""
        is_awaited = self._scrutiny.is_proven(order.peer) or not self._scrutiny.is_wary(now())
        return order.placed + is_awaited * self._patience()

    def _is_overdue(self, order: _Order) -> bool:
        return not order.reply.done() and now() >= self._overdue_at(order)

    def _samplers(self) -> list[str]:
        """Rollout nodes that are at the head, or about to be."""
        follower = self._member.follower
        self._resting = {peer: until for peer, until in self._resting.items() if until > now()}
        return [
            peer
            for peer, status in self._member.presence.live("rollout").items()
            if status.head
            and peer not in self._resting
            and not self._scrutiny.is_barred(peer, now())
            and self._is_recent(status.head.commit, follower.head.round - 2)
        ]

    def _is_recent(self, commit: str, oldest_round: int) -> bool:
        chain, head = self._member.chain, self._member.follower.head
        return commit in chain and chain[commit].round >= oldest_round and chain.leads_to(commit, head)

    def _is_shut_out(self, peer: str) -> bool:
        return self._scrutiny.is_barred(peer, now()) or peer in self._member.chain.orders.banned

    def _is_lost(self, order: _Order) -> bool:
        if self._is_shut_out(order.peer):
            return True
        if not order.reply.done():
            status = self._member.presence.live("rollout").get(order.peer)
            return status is None or status.head is None  # gone, or started afresh
        delivery = order.reply.result()
        oldest = self._member.follower.head.round - self._learning.rounds_kept  # older ones could not be audited
        return delivery is None or not self._is_recent(delivery.commit, oldest)

    def _draw(self) -> tuple[list[Row], SamplingJob]:
        member, task = self._member, self._learning.task
        me = member.profile.identity.peer_id
        trainers = sorted([me, *member.presence.live("trainer")])
        # Keeping pace with the round number stops a restarted trainer from beginning at the first prompts again.
        self._drawn = max(self._drawn, member.follower.head.round * member.settings.swarm.inner_steps) + 1
        rows = task.draw(Share(trainers.index(me), len(trainers)), self._drawn - 1)
        return rows, task.training_job(rows, seed=member.random.getrandbits(63))

    async def _ask(self, peer: str, rows: list[Row], request: SampleRequest) -> _Delivery | None:
        began = now()
        try:
            samples = await self._member.transport.call(peer, sampling_of(request.job), request)
        except UnavailableError:
            self._scrutiny.let_down_by(peer, now())
            self._resting[peer] = now() + REST_AFTER_FAILURE_SECONDS
            return None
        if problem := self._problem_with(request, samples):
            self.reject(peer, request.job.samples, f"samples with {problem}")
            return None
        if (groups := await self._score(peer, rows, request.job, samples.completions)) is None:
            self._scrutiny.let_down_by(peer, now())  # the fault is most likely the run's, but the text is unaudited
            self._resting[peer] = now() + REST_AFTER_FAILURE_SECONDS
            return None
        self._delivery_seconds.append(now() - began)
        return _Delivery(samples.commit, groups)

    def _problem_with(self, request: SampleRequest, samples: Samples) -> str | None:
        chain = self._member.chain
        if samples.commit in chain and chain[samples.commit].round < request.round:
            return "older weights than were asked for"
        return self._learning.problem_with(request.job, samples.completions)
