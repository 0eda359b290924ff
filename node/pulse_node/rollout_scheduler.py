"""A trainer's supply of rewarded samples: requested ahead from rollout nodes, or sampled by the trainer itself."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from statistics import median_low

from cachetools import FIFOCache

from pulse_node.compute_thread import ComputeThread, StoppingError
from pulse_node.reward_health import RewardHealth
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import Condition, now
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import Share
from pulse_swarm.envs.groups import Group, rewards_in
from pulse_swarm.errors import UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.methods import SampleRequest, Samples, sampling_of
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.reports import crediting
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.member import Spawn
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.train.backend import StepResult
from pulse_swarm.verify.audit_policy import AuditPolicy
from pulse_swarm.verify.rollouts import AuditPlan, problem_with_form

REST_AFTER_FAILURE_SECONDS = 10.0
OVERDUE_DELIVERIES = 2
TIMED_DELIVERIES = 16

STALE = "the weights had moved on before its turn came"


@dataclass(frozen=True)
class Batch:
    """The groups of one inner step, and who sampled them."""

    groups: list[Group]
    sampler: str
    plan: AuditPlan | None = None
    """A trainer does not audit its own samples."""

    @property
    def samples(self) -> int:
        return sum(len(group.completions) for group in self.groups)


@dataclass(frozen=True)
class _RolloutResult:
    commit: str
    groups: list[Group]


@dataclass(frozen=True)
class _RolloutRequest:
    peer: str
    job: SamplingJob
    reply: asyncio.Task[_RolloutResult | None]
    sent: float


@dataclass(eq=False)
class RolloutScheduler:
    """Keeps one batch requested from each rollout node: enough to overlap, and no further off-policy than that."""

    chain_sync: ChainSync
    membership: Membership
    transport: Transport
    events: EventLog
    changes: Condition
    spawn: Spawn
    random: Random
    compute: ComputeThread
    state: TrainerState
    health: RewardHealth

    def __post_init__(self) -> None:
        self.is_sampling = False
        """Whether the trainer is sampling for itself just now."""
        self._chain, self._parts = self.chain_sync.chain, self.state.parts
        self._settings = self._chain.run.body.settings
        self._audit_policy = AuditPolicy(self._settings.swarm.audit_tolerance, self.random)
        self._requests: list[_RolloutRequest] = []
        self._resting: dict[str, float] = {}
        self._faults = FIFOCache[str, str](MAX_PEERS)
        self._delivery_seconds: deque[float] = deque(maxlen=TIMED_DELIVERIES)
        self._drawn = 0
        self._rewarding = asyncio.Lock()

    async def next_batch(self, steps_left: int) -> Batch | None:
        """Returns a batch, or None if the trainer sampled for itself and no completion got a reward.

        `steps_left` counts the steps still to come in this round, this batch's included.
        """
        deadline = now() + self._patience()  # however many requests fail one after another
        while True:
            self.request_ahead(steps_left)
            for request in self._requests:
                if request.reply.done() and (result := request.reply.result()):
                    self._requests.remove(request)
                    self.request_ahead(steps_left - 1)
                    staleness = self.chain_sync.head.round - self._chain[result.commit].round
                    plan = self._audit_policy.draw_plan(request.peer, request.job, staleness)
                    return Batch(result.groups, request.peer, plan)
            until = min(deadline, max(map(self._overdue_at, self._requests), default=now()))
            if now() >= until or self.health.is_failing:  # only its own samples can show whose fault that is
                return await self._sample()
            self.events.waiting(f"samples from {self.membership.names(sorted({r.peer for r in self._requests}))}")
            await self.changes.wait(until - now())

    def record(self, batch: Batch, result: StepResult) -> None:
        """Credits a batch's sampler with a passed audit, or bars it for a failed one."""
        if result.verdict.fault:
            self._reject(batch.sampler, batch.samples, result.verdict.fault)
        elif batch.plan:
            self._audit_policy.passed(batch.sampler, batch.plan, result.loss.screened, result.verdict)

    def request_ahead(self, steps_left: int) -> None:
        """Drops requests that are of no more use, and sends new ones for the steps that their samples can serve."""
        head, rules, is_proven = self.chain_sync.head, self._settings.swarm, self._audit_policy.is_proven
        for request in [request for request in self._requests if self._is_lost(request)]:
            self._drop(request)

        later_rounds = min(rules.max_staleness, self._settings.rounds - head.round - 1)
        self._resting = {peer: until for peer, until in self._resting.items() if until > now()}
        samplers, busy = self._samplers(), {request.peer for request in self._requests}
        expected = [r for r in self._requests if r.peer in samplers and (is_proven(r.peer) or not self._is_overdue(r))]
        idle = [peer for peer in samplers if peer not in busy]
        self.random.shuffle(idle)
        places = self._audit_policy.newcomer_requests(now()) - sum(not is_proven(peer) for peer in busy)
        newcomers = [peer for peer in idle if not is_proven(peer)][: max(0, places)]
        shortfall = steps_left + later_rounds * rules.inner_steps - len(expected)
        for peer in [peer for peer in idle if is_proven(peer) or peer in newcomers][: max(0, shortfall)]:
            rows, job = self._draw()
            reply = self.spawn(self._ask(peer, rows, SampleRequest(run=self._chain.run.id, round=head.round, job=job)))
            reply.add_done_callback(lambda _: self.changes.notify())
            self._requests.append(_RolloutRequest(peer, job, reply, now()))

    def _reject(self, peer: str, samples: int, reason: str) -> None:
        """Bars a peer. What else it has delivered is dropped too."""
        self._audit_policy.caught(peer, now())
        self.transport.reject(peer, reason)
        self._faults[peer] = reason
        self.state.extra_reports.append(crediting(peer, "rejected", samples, reason))

    def _drop(self, request: _RolloutRequest) -> None:
        self._requests.remove(request)
        if request.reply.cancel() or not request.reply.result():
            return
        if self._is_shut_out(request.peer):
            reason = self._faults.get(request.peer, "the organiser has banned it")
            self.state.extra_reports.append(crediting(request.peer, "rejected", request.job.samples, reason))
        else:
            self.state.extra_reports.append(crediting(request.peer, "stale", request.job.samples, STALE))

    async def _sample(self) -> Batch | None:
        (rows, job), me = self._draw(), self.membership.me
        self.events.working("sampling for itself: no rollout node is ready")
        self.is_sampling = True
        try:
            groups = await self._reward(me, rows, job, await self.compute.run(self.state.sample, job))
        finally:
            self.is_sampling = False
        if groups is None:
            await asyncio.sleep(self.health.pause_after_failure())
            return None
        return Batch(groups, me)

    async def _reward(
        self, sampler: str, rows: list[Row], job: SamplingJob, completions: Sequence[Completion]
    ) -> list[Group] | None:
        """Rewards a batch off the compute thread, to overlap with training. Returns None if nothing got a reward."""
        parts = self._parts
        try:
            async with self._rewarding:  # or batches that wait their turn would use up the threads
                groups = await asyncio.to_thread(parts.environment.reward, rows, job, completions, parts.backend.steps)
        except StoppingError:
            return None
        self.health.note(groups, sampler)
        return groups if rewards_in(groups) else None

    def _patience(self) -> float:
        return OVERDUE_DELIVERIES * median_low(self._delivery_seconds or [0.0]) + self._settings.swarm.grace_seconds

    def _overdue_at(self, request: _RolloutRequest) -> float:
        """Returns when the trainer stops waiting for a rollout node that hangs or is slow. The request stays open."""
        is_awaited = self._audit_policy.is_proven(request.peer) or not self._audit_policy.is_wary(now())
        return request.sent + is_awaited * self._patience()

    def _is_overdue(self, request: _RolloutRequest) -> bool:
        return not request.reply.done() and now() >= self._overdue_at(request)

    def _samplers(self) -> list[str]:
        """Returns the rollout nodes that are at the head, or about to be."""
        return [
            peer
            for peer, status in self.membership.live("rollout").items()
            if status.head
            and peer not in self._resting
            and not self._audit_policy.is_barred(peer, now())
            and self._is_recent(status.head.commit, rounds=2)
        ]

    def _is_recent(self, commit: str, rounds: int) -> bool:
        chain, head = self._chain, self.chain_sync.head
        return commit in chain and chain[commit].round >= head.round - rounds and chain.leads_to(commit, head)

    def _is_shut_out(self, peer: str) -> bool:
        return self._audit_policy.is_barred(peer, now()) or peer in self._chain.orders.banned

    def _is_lost(self, request: _RolloutRequest) -> bool:
        if self._is_shut_out(request.peer):
            return True
        if not request.reply.done():
            status = self.membership.live("rollout").get(request.peer)
            return status is None or status.head is None  # gone, or started afresh
        result = request.reply.result()  # one from older weights than are kept could not be audited
        return result is None or not self._is_recent(result.commit, self._parts.outer.rounds_kept)

    def _draw(self) -> tuple[list[Row], SamplingJob]:
        me, environment = self.membership.me, self._parts.environment
        trainers = sorted([me, *self.membership.live("trainer")])
        # Keeping pace with the round number stops a restarted trainer from beginning at the first prompts again.
        self._drawn = max(self._drawn, self.chain_sync.head.round * self._settings.swarm.inner_steps) + 1
        rows = environment.draw(Share(trainers.index(me), len(trainers)), self._drawn - 1)
        return rows, environment.training_job(rows, seed=self.random.getrandbits(63))

    async def _ask(self, peer: str, rows: list[Row], request: SampleRequest) -> _RolloutResult | None:
        began = now()
        with suppress(UnavailableError):
            samples = await self.transport.call(peer, sampling_of(request.job), request)
            if problem := self._problem_with(request, samples):
                self._reject(peer, request.job.samples, f"samples with {problem}")
                return None
            if groups := await self._reward(peer, rows, request.job, samples.completions):
                self._delivery_seconds.append(now() - began)
                return _RolloutResult(samples.commit, groups)
        # No reply, or no reward. The second is most likely the run's fault, but the text has not been audited.
        self._audit_policy.failed(peer, now())
        self._resting[peer] = now() + REST_AFTER_FAILURE_SECONDS
        return None

    def _problem_with(self, request: SampleRequest, samples: Samples) -> str | None:
        if samples.commit in self._chain and self._chain[samples.commit].round < request.round:
            return "older weights than were asked for"
        engine, completions = self._parts.engine, samples.completions
        problem = problem_with_form(request.job, completions, engine.stop_tokens)
        return problem or engine.problem_with([completion.tokens for completion in completions], 0)
