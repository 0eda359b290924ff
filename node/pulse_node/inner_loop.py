"""A trainer's inner steps: how many it takes for a round, and whether it goes on during the round's exchange."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import fmean

from pulse_node.allreduce import AllReduce
from pulse_node.compute_thread import ComputeThread
from pulse_node.evaluation import Evaluator
from pulse_node.group_reporter import GroupReporter
from pulse_node.rollout_scheduler import RolloutScheduler, samples_by_peer
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import Condition, now
from pulse_swarm.envs.groups import parts_in, rewards_in
from pulse_swarm.errors import CorruptStateError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.overlap import OverlapPolicy
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.member import Spawn
from pulse_swarm.swarm.membership import Membership

MAX_BOOTSTRAP_LAG_ROUNDS = 1


@dataclass(eq=False)
class InnerLoop:
    """Takes steps from one head to the next: those of the open round, and after announcing them, the next round's."""

    chain_sync: ChainSync
    membership: Membership
    events: EventLog
    changes: Condition
    spawn: Spawn
    compute: ComputeThread
    state: TrainerState
    scheduler: RolloutScheduler
    evaluator: Evaluator
    reporter: GroupReporter

    def __post_init__(self) -> None:
        self._rules = self.state.manifest.settings.swarm
        self._overlap = OverlapPolicy(self._rules.overlap_above)
        self._task: asyncio.Task[None] | None = None
        self._is_stepping = self._is_stopping = False
        self._steps_overlapped = 0  # during the last exchange

    def start(self, all_reduce: AllReduce, open_round: Callable[[], Awaitable[None]]) -> None:
        self._is_stopping = False
        self._task = self.spawn(self._run(all_reduce, open_round))

    async def stop(self) -> None:
        """Returns when no step is under way. One that has its batch, or samples it here, is finished first."""
        self._overlap.committed(now())
        self._is_stopping = True
        if self._task and (self._is_stepping or self.scheduler.is_sampling):
            await self._task
        self.cancel()
        self._tell_steps_left()

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    def report_resets(self) -> None:
        while resets := self.state.self_check.resets:
            self.events.emit("corrupt", what=resets.popleft(), round=self.chain_sync.head.round, remedy="reset")

    async def _run(self, all_reduce: AllReduce, open_round: Callable[[], Awaitable[None]]) -> None:
        state, head = self.state, self.chain_sync.head
        try:
            self.scheduler.request_ahead(self._steps_to_next_head())
            await open_round()
            contribution = state.sent_log.open_at(head)  # announced before a restart
            if contribution is None:
                while self._needs_step(all_reduce):
                    await self._step(head.round + 1, self._steps_to_next_head())
                if self._is_stopping or all_reduce.is_closed:
                    return
                self.events.working(f"round {head.round + 1}: packing its update")
                worked_seconds = state.pending.seconds
                contribution = await self.compute.run(state.contribute, self.evaluator.uncommitted_score())
                self._overlap.announced(now(), worked_seconds)
            all_reduce.announce(contribution)
            expected, self._steps_overlapped = self._steps_overlapped, 0
            is_last = head.round + 1 >= state.manifest.settings.rounds
            if self._overlap.pays and not is_last and all_reduce.machine.has_quorum:
                await self.compute.run(state.go_ahead, contribution)
                while not self._is_stopping and state.pending.steps < self._rules.most_steps:
                    await self._step(head.round + 2, max(1, expected - self._steps_overlapped))
                    self._steps_overlapped += 1
            all_reduce.show_wait()
        except CorruptStateError:
            self.changes.notify()

    def _needs_step(self, all_reduce: AllReduce) -> bool:
        """Returns whether to take one more step before announcing. Beyond a round's, it must keep nobody waiting."""
        pending, machine = self.state.pending, all_reduce.machine
        if self._is_stopping or not pending.steps:
            return not self._is_stopping
        if pending.meant_for <= machine.parent.round:  # they go out at once, or a slow trainer would miss every round
            return False
        done_by = now() + pending.seconds / pending.steps
        limit = machine.last_step_by(self.state.pace_seconds or 0.0)
        if (limit is not None and done_by > limit) or pending.steps >= self._rules.most_steps:
            return False
        records = self.membership.peer_table.records
        others = (records[peer].ready_at for peer in machine.awaited() if peer in records)
        is_early = pending.steps < self._rules.inner_steps or any(ready_at > done_by for ready_at in others)
        return is_early or self._outruns_its_link()

    def _outruns_its_link(self) -> bool:
        """Returns whether this trainer commits alone, which waits for no transfer, faster than any bootstrap copies."""
        head, bootstraps = self.chain_sync.head, self.membership.live("bootstrap").values()
        lags = [head.round - status.head.round for status in bootstraps if status.head]
        return list(head.contributors) == [self.membership.me] and min(lags, default=0) > MAX_BOOTSTRAP_LAG_ROUNDS

    def _steps_to_next_head(self) -> int:
        return max(1, self._rules.inner_steps - self.state.pending.steps) + self._steps_overlapped

    def _tell_steps_left(self) -> None:
        """Has the heartbeats say when this trainer will have a round's steps."""
        share_left = max(0.0, 1 - self.state.pending.steps / self._rules.inner_steps)
        self.membership.ready_at = now() + share_left * (self.state.pace_seconds or 0.0)

    async def _step(self, number: int, steps_left: int) -> None:
        """Takes a step for round `number`. `steps_left` counts those until the head moves, this one included."""
        began, done = now(), self.state.pending.steps
        self._tell_steps_left()
        if (batch := await self.scheduler.next_batch(steps_left)) is None:
            return
        self.events.working(f"round {number}: training", done, max(done + 1, self._rules.inner_steps))
        self._is_stepping = True
        try:
            result = await self.compute.run(self.state.step, batch.groups, began, batch.plan)
        finally:
            self._is_stepping = False
        self.scheduler.record(batch, result)
        if result.verdict.fault:
            return
        self.report_resets()
        skipped_steps = self.membership.own.skipped_steps + 1 if result.is_skipped else 0
        self.membership.update(pace_seconds=self.state.pace_seconds, skipped_steps=skipped_steps)
        self.reporter.note(number, batch.rollouts[0], self.state.parts.environment)
        samplers = samples_by_peer(batch.rollouts)
        self.events.emit(
            "step",
            round=number,
            step=done + 1,
            reward=fmean(rewards_in(batch.groups)),
            rewards={name: fmean(rewards) for name, rewards in parts_in(batch.groups).items()},
            loss=result.loss.value,
            ratio=result.loss.mean_ratio,
            learning_rate=result.metrics["learning_rate"],
            metrics=result.metrics,
            skipped=result.is_skipped,
            samples=sum(samplers.values()),
            sampler=next(iter(samplers)),
            samplers=samplers,
            staleness=max((each.staleness for each in batch.plan.groups.values()), default=0),
            overlapped=number > self.chain_sync.head.round + 1,
            audited=len(result.verdict.cleared),
            audit_seconds=result.audit_seconds,
            seconds=now() - began,
        )
