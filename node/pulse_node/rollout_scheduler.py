"""A trainer's supply of rewarded batches: groups from any number of rollout nodes, or sampled by the trainer itself."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil
from random import Random

from pulse_node.compute_thread import ComputeThread, StoppingError
from pulse_node.load_balancer import LoadBalancer
from pulse_node.reward_health import RewardHealth
from pulse_node.rollout_pool import Rollout, RolloutPool
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import Condition, now
from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import Share
from pulse_swarm.envs.groups import Group, part_number, place_and_source, rewards_in
from pulse_swarm.envs.open_groups import Source
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.sampling import SamplingJob, joined
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.member import Spawn
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.train.backend import StepResult
from pulse_swarm.verify.audit_policy import AuditPolicy
from pulse_swarm.verify.rollouts import AuditPlan, RemoteGroup

# Groups are requested `max_staleness` rounds ahead, and this share of one more. A whole one would do for staleness,
# but nodes then work in large waves, which each round has to wait for. In the simulator that costs a tenth.
SPARE_ROUND_SHARE = 0.125


@dataclass(frozen=True)
class Batch:
    """The rewarded groups of one inner step."""

    rollouts: Sequence[Rollout]
    plan: AuditPlan
    """It leaves out the trainer's own groups, which are not audited."""

    @property
    def groups(self) -> list[Group]:
        return [each.group for each in self.rollouts if each.group]


def samples_by_peer(rollouts: Sequence[Rollout]) -> dict[str, int]:
    """Returns how many of the samples each peer made, the most first."""
    return dict(Counter(each.sampler for each in rollouts for _ in range(each.job.samples)).most_common())


@dataclass(eq=False)
class RolloutScheduler:
    """Makes each step's batch of the groups that have come, and requests others as far ahead as keeps the trainer busy.

    It never requests more than the steps of `max_staleness` rounds can use. And a round's last steps wait for groups
    that would be stale in the next, since those are the long ones: dropping them would bias training to short text.
    """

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
        self._chain = self.chain_sync.chain
        self._audit_policy = AuditPolicy(self._settings.swarm.audit_tolerance, self.random)
        self._balancer = LoadBalancer(self._settings.swarm.grace_seconds, self.random)
        self._prompts = self._draw_prompts()
        peers = self.chain_sync, self.membership, self.transport, self.spawn
        self._pool = RolloutPool(
            *peers, self.state, self._audit_policy, self._balancer, self._prompts, self._look_ahead
        )
        self._steps_left, self._steps_ahead, self._steps_with_spare = 0, 1, 0
        self._has_waited = self._has_waited_for_rewards = self._is_retrying = False
        self._rewarding = asyncio.Lock()
        self._rewarding_ahead: asyncio.Task[None] | None = None

    @property
    def _settings(self) -> Settings:
        return self.state.manifest.settings

    @property
    def _size(self) -> int:
        return self._settings.grpo.prompts_per_step

    async def drain(self) -> None:
        """Drops all groups, which an amendment has outdated, and waits for the reward functions to return."""
        await self._pool.clear()
        if self._rewarding_ahead:
            await self._rewarding_ahead

    def request_ahead(self, steps_left: int) -> None:
        """Drops what is of no more use, and requests groups for the round's `steps_left` and beyond."""
        self._steps_left = steps_left
        self._pool.prune()
        self._request_and_reward()

    async def next_batch(self, steps_left: int) -> Batch | None:
        """Returns a batch, or None if the trainer sampled for itself and no completion got a reward.

        `steps_left` counts the steps still to come in this round, this batch's included.
        """
        began, pool = now(), self._pool
        while True:
            self.request_ahead(steps_left)
            first, awaited = self._first_delivered(), pool.awaited()
            # However many requests fail one after another, the wait has one deadline.
            until = min(began + self._balancer.patience_seconds, max(map(pool.overdue_at, awaited), default=now()))
            if len(first) < self._size:
                if self.health.is_failing:  # only its own samples can show whose fault that is
                    return await self._top_up([], steps_left)
                if now() >= until:
                    return await self._top_up(first, steps_left)
            elif now() >= until or sum(map(self._expires_this_round, awaited)) <= (steps_left - 1) * self._size:
                if all(each.group for each in first):
                    return self._take(first, steps_left)
                self._has_waited_for_rewards = True
                self.events.waiting("the reward functions")
                await self.changes.wait()
                continue
            self._has_waited = True
            self.events.waiting(f"samples from {self.membership.names(sorted({each.sampler for each in awaited}))}")
            await self.changes.wait(min(until, *map(pool.overdue_at, awaited)) - now())

    def record(self, batch: Batch, result: StepResult) -> None:
        """Credits the samplers with a passed audit. After a failed one it bars the cheat, and keeps the rest."""
        self._is_retrying = result.verdict.fault is not None
        if fault := result.verdict.fault:
            failed = batch.rollouts[place_and_source(fault.group)[0]]
            self._pool.reject(failed, batch.plan.groups[fault.group].sampler, fault.reason)
            self._pool.put(each for each in batch.rollouts if each is not failed)
        else:
            self._audit_policy.passed(batch.plan, result.loss.screened, result.verdict)

    def _adapt_steps_ahead(self) -> None:
        """Looks further ahead if a step had to wait for samples, and less far after a round's steps with spare ones.

        Slow rewards need two steps: one to be rewarded, and one to be sampled meanwhile. More would only go stale.
        """
        rules = self._settings.swarm
        most = ceil(max(1, rules.max_staleness + SPARE_ROUND_SHARE) * rules.inner_steps)
        has_spare = not self._has_waited and len(self._pool.delivered) >= self._size
        self._steps_with_spare = self._steps_with_spare + 1 if has_spare else 0
        if self._has_waited:
            self._steps_ahead = min(self._steps_ahead + 1, most)
        elif self._steps_with_spare >= rules.inner_steps:
            self._steps_ahead, self._steps_with_spare = max(1, self._steps_ahead - 1), 0
        if self._has_waited_for_rewards:
            self._steps_ahead = max(self._steps_ahead, min(2, most))
        self._has_waited = self._has_waited_for_rewards = False

    def _look_ahead(self) -> None:
        self._request_and_reward()
        self.changes.notify()

    def _request_and_reward(self) -> None:
        """Keeps the rollout nodes and the reward functions at work, also while the trainer computes."""
        if self.state.config != self._chain.orders.config:
            return
        rules, head = self._settings.swarm, self.chain_sync.head
        later_rounds = min(rules.max_staleness, self._settings.rounds - head.round - 1)
        self._pool.fill(min(self._steps_ahead, self._steps_left + later_rounds * rules.inner_steps) * self._size)
        first = self._first_delivered()
        if len(first) == self._size and not all(each.group for each in first) and not self._rewarding_ahead:
            self._rewarding_ahead = self.spawn(self._reward_ahead(first))

    def _first_delivered(self) -> list[Rollout]:
        """Returns a batch's groups, or fewer. A retry takes no newcomer's, or new identities could fail every one."""

        def is_trusted(source: Source) -> bool:
            return source.sampler == self.membership.me or self._audit_policy.is_proven(source.sampler)

        usable = (each for each in self._pool.delivered if not self._is_retrying or all(map(is_trusted, each.sources)))
        return list(islice(usable, self._size))

    def _expires_this_round(self, rollout: Rollout) -> bool:
        return rollout.round + self._settings.swarm.max_staleness == self.chain_sync.head.round

    def _take(self, rollouts: Sequence[Rollout], steps_left: int) -> Batch:
        self._pool.remove(rollouts)
        self._adapt_steps_ahead()
        self.request_ahead(steps_left - 1)
        remote = {}
        for place, each in enumerate(rollouts):
            for number, source in enumerate(each.sources):
                if source.sampler != self.membership.me:
                    tier = each.tiers[source] = each.tiers.get(source) or self._audit_policy.draw_tier(source.sampler)
                    staleness, is_last = (
                        self.chain_sync.head.round - self._chain[source.commit].round,
                        source == each.sources[-1],
                    )
                    remote[part_number(place, number)] = RemoteGroup(source.sampler, each.job, staleness, tier, is_last)
        return Batch(rollouts, self._audit_policy.plan(remote))

    async def _top_up(self, delivered: Sequence[Rollout], steps_left: int) -> Batch | None:
        """Samples the groups that a batch lacks, from the trainer's own weights."""
        me, head = self.membership.me, self.chain_sync.head
        own = [self._pool.next_for(me) for _ in range(self._size - len(delivered))]
        self.events.working("sampling for itself: no rollout node is ready")
        self._pool.remove(delivered)
        self.is_sampling = True
        try:
            await self.compute.run(self.state.sample, [each.open_group for each in own], Source(me, head.id))
            is_rewarded = await self._reward([*delivered, *own])
        finally:
            self.is_sampling = False
        if is_rewarded:
            return self._take([*delivered, *own], steps_left)
        if not delivered:
            await asyncio.sleep(self.health.pause_after_failure())
        return None

    async def _reward_ahead(self, rollouts: Sequence[Rollout]) -> None:
        if not await self._reward(rollouts):
            self._pool.remove(rollouts)
        self._rewarding_ahead = None
        self._look_ahead()

    async def _reward(self, batch: Sequence[Rollout]) -> bool:
        """Rewards a batch's new groups in one call, off the compute thread. Returns whether anything has a reward."""
        async with self._rewarding:
            if new := [each for each in batch if not each.group]:
                rows, job = [each.row for each in new], joined([each.job for each in new])
                completions = [completion for each in new for completion in each.open_group.completions]
                step = self.state.parts.backend.steps
                try:
                    groups = await asyncio.to_thread(self.state.parts.environment.reward, rows, job, completions, step)
                except StoppingError:
                    return False
                for each, group in zip(new, groups, strict=True):
                    each.group = group
                self.health.note(groups, next(iter(samples_by_peer(new))))
        if rewards_in(each.group for each in batch if each.group):
            return True
        for peer in samples_by_peer(batch).keys() - {self.membership.me}:
            self._pool.rest(peer)  # it is most likely the run's fault, but their text has not been audited
        return False

    def _draw_prompts(self) -> Iterator[tuple[Row, SamplingJob]]:
        """Yields this trainer's rows without end, each with the job that samples its group."""
        me, drawn = self.membership.me, 0
        while True:
            trainers = sorted([me, *self.membership.live("trainer")])
            # Keeping pace with the round number stops a restarted trainer from beginning at the first prompts again.
            drawn = max(drawn, self.chain_sync.head.round * self._settings.swarm.inner_steps) + 1
            environment, config = self.state.parts.environment, self.state.config
            rows = environment.draw(Share(trainers.index(me), len(trainers)), drawn - 1)
            job = environment.training_job(rows, seed=self.random.getrandbits(63))
            for pair in zip(rows, job.split(), strict=True):
                if config == self.state.config:
                    yield pair
