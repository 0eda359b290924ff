"""A trainer's supply of scored samples: ordered ahead from rollout nodes, or sampled by the trainer itself."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass
from statistics import median_low

from pulse_node.learning import Learning
from pulse_swarm.changes import now
from pulse_swarm.errors import UnavailableError
from pulse_swarm.protocol.methods import SAMPLE, SampleRequest, Samples
from pulse_swarm.rl.samples import Group, SamplingJob
from pulse_swarm.rl.task import Share
from pulse_swarm.run.data import Row
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker

REST_AFTER_FAILURE_SECONDS = 10.0
OVERDUE_DELIVERIES = 2
TIMED_DELIVERIES = 16


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    sampler: str
    staleness: int


@dataclass(frozen=True)
class _Order:
    peer: str
    rows: list[Row]
    job: SamplingJob
    reply: asyncio.Task[Samples | None]
    placed: float


class Feed:
    """Keeps one batch for each rollout node on order or in stock: enough to overlap, and as fresh as that allows."""

    def __init__(self, member: Member, worker: Worker, learning: Learning) -> None:
        self.is_sampling = False
        """Whether the trainer is sampling for itself just now."""
        self._member = member
        self._worker = worker
        self._learning = learning
        self._orders: list[_Order] = []
        self._resting: dict[str, float] = {}
        self._delivery_seconds: deque[float] = deque(maxlen=TIMED_DELIVERIES)
        self._drawn = 0

    async def take(self, steps_left: int) -> Batch:
        """`steps_left` counts the steps still to come in this round, the one that this batch is for included."""
        member, task = self._member, self._learning.task
        while True:
            self.order_ahead(steps_left)
            if all(not order.reply.done() and now() >= self._overdue_at(order) for order in self._orders):
                rows, job = self._draw()
                member.events.working("sampling for itself: no rollout node is ready")
                self.is_sampling = True
                try:
                    completions = await self._worker.run(self._learning.sample, job)
                finally:
                    self.is_sampling = False
                return Batch(task.score(rows, job, completions), member.profile.identity.peer_id, 0)
            for order in self._orders:
                if order.reply.done() and (samples := order.reply.result()):
                    self._orders.remove(order)
                    self.order_ahead(steps_left - 1)
                    staleness = member.follower.head.round - member.chain[samples.commit].round
                    return Batch(task.score(order.rows, order.job, samples.completions), order.peer, staleness)
            member.events.waiting(f"samples from {member.presence.names(sorted({o.peer for o in self._orders}))}")
            await member.changes.wait(max(map(self._overdue_at, self._orders)) - now())

    def order_ahead(self, steps_left: int) -> None:
        member, rules = self._member, self._member.settings.swarm
        head = member.follower.head
        for order in [order for order in self._orders if self._is_lost(order)]:
            order.reply.cancel()
            self._orders.remove(order)

        later_rounds = min(rules.max_staleness, member.settings.rounds - head.round - 1)
        samplers = self._samplers()
        wanted = min(len(samplers), steps_left + later_rounds * rules.inner_steps)
        load = Counter(order.peer for order in self._orders)
        shortfall = wanted - sum(load[peer] for peer in samplers)
        for peer in sorted(samplers, key=lambda peer: (load[peer], member.random.getrandbits(32)))[: max(0, shortfall)]:
            rows, job = self._draw()
            request = SampleRequest(run=member.run.id, round=head.round, job=job)
            reply = member.spawn(self._ask(peer, request))
            reply.add_done_callback(lambda _: member.changes.notify())
            self._orders.append(_Order(peer, rows, job, reply, now()))

    def _overdue_at(self, order: _Order) -> float:
        """A rollout node that hangs, or is far slower than the rest, must not hold the trainer up. The order stands."""
        usual = median_low(self._delivery_seconds or [0.0])
        return order.placed + OVERDUE_DELIVERIES * usual + self._member.settings.swarm.grace_seconds

    def _samplers(self) -> list[str]:
        """Rollout nodes that are at the head, or about to be."""
        follower = self._member.follower
        self._resting = {peer: until for peer, until in self._resting.items() if until > now()}
        return [
            peer
            for peer, status in self._member.presence.live("rollout").items()
            if status.head
            and peer not in self._resting
            and self._is_recent(status.head.commit, follower.head.round - 2)
        ]

    def _is_recent(self, commit: str, oldest_round: int) -> bool:
        chain, head = self._member.chain, self._member.follower.head
        return commit in chain and chain[commit].round >= oldest_round and chain.leads_to(commit, head)

    def _is_lost(self, order: _Order) -> bool:
        if not order.reply.done():
            status = self._member.presence.live("rollout").get(order.peer)
            return status is None or status.head is None  # gone, or started afresh
        samples = order.reply.result()
        oldest = self._member.follower.head.round - self._member.settings.swarm.max_staleness
        return samples is None or not self._is_recent(samples.commit, oldest)

    def _draw(self) -> tuple[list[Row], SamplingJob]:
        member, task = self._member, self._learning.task
        me = member.profile.identity.peer_id
        trainers = sorted([me, *member.presence.live("trainer")])
        # Keeping pace with the round number stops a restarted trainer from beginning at the first prompts again.
        self._drawn = max(self._drawn, member.follower.head.round * member.settings.swarm.inner_steps) + 1
        rows = task.draw(Share(trainers.index(me), len(trainers)), self._drawn - 1)
        return rows, task.training_job(rows, seed=member.random.getrandbits(63))

    async def _ask(self, peer: str, request: SampleRequest) -> Samples | None:
        began = now()
        try:
            samples = await self._member.transport.call(peer, SAMPLE, request)
        except UnavailableError:
            pass
        else:
            problem = self._problem_with(request, samples)
            if problem is None:
                self._delivery_seconds.append(now() - began)
                return samples
            self._member.transport.reject(peer, f"samples with {problem}")
        self._resting[peer] = now() + REST_AFTER_FAILURE_SECONDS
        return None

    def _problem_with(self, request: SampleRequest, samples: Samples) -> str | None:
        job, chain = request.job, self._member.chain
        if len(samples.completions) != len(job.prompts) * job.samples_per_prompt:
            return "the wrong number of completions"
        if any(len(completion.tokens) > job.max_tokens for completion in samples.completions):
            return "too many tokens"
        if samples.commit in chain and chain[samples.commit].round < request.round:
            return "older weights than were asked for"
        return self._learning.problem_with([completion.tokens for completion in samples.completions], 0)
