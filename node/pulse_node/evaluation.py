"""A trainer's evaluation of committed rounds on the held-out prompts."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pulse_node.compute_thread import ComputeThread, StoppingError
from pulse_node.reward_health import RewardHealth
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import Condition, now
from pulse_swarm.envs.environment import Environment
from pulse_swarm.envs.groups import Group, metrics_of, rewards_in, without_nan
from pulse_swarm.errors import CorruptStateError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Evaluation, Example, HeldOutExamples
from pulse_swarm.protocol.reports import Report
from pulse_swarm.schema import MAX_LABEL
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.evaluations import ExampleStore
from pulse_swarm.swarm.membership import Membership

EXAMPLES_SHOWN = 4


@dataclass(eq=False)
class Evaluator:
    """Scores the rounds that fall to this trainer, and reports each score until a commit carries it."""

    chain_sync: ChainSync
    membership: Membership
    examples: ExampleStore
    folder: StateFolder
    events: EventLog
    changes: Condition
    compute: ComputeThread
    state: TrainerState
    health: RewardHealth
    _last_scored: str | None = None
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def is_due(self, head: CommitHeader) -> bool:
        """Returns whether this trainer scores a round: all do the first and last, and its proposer any other.

        After an amendment that changes what scores mean, the first round under it is scored, and no earlier one.
        """
        task = self.state.manifest.settings.task
        if not task.held_out or self._last_scored == head.id or head.scoring != self.state.manifest.scoring:
            return False
        if head.commit is None or self.chain_sync.finished:
            return True
        is_first = head.parent is not None and head.parent.scoring != head.scoring
        return (is_first or head.round % task.eval_every == 0) and head.commit.author == self.membership.me

    async def evaluate(self, head: CommitHeader) -> None:
        async with self._turn:
            await self._evaluate(head)

    async def finish(self) -> None:
        """Returns when no evaluation is under way."""
        await asyncio.sleep(0)  # one may have been spawned just now
        async with self._turn:
            pass

    async def _evaluate(self, head: CommitHeader) -> None:
        began = now()
        self.events.working(f"scoring round {head.round} on held-out prompts")
        try:
            groups = await self.compute.run(self.state.evaluate)
        except (StoppingError, CorruptStateError):
            self.changes.notify()
            return
        self._last_scored = head.id
        self.health.report(groups, self.membership.me, held_out=True)
        if rewards_in(groups):
            evaluation = summarise(self.state.parts.environment, head, groups)
            self.events.emit("eval", **evaluation.model_dump())
            self.examples.add(HeldOutExamples(commit=head.id, examples=evaluation.examples))
            score = evaluation.model_copy(update={"examples": ()})
            self.folder.set_record("score", score)
            self.membership.scores.add(score)
            self.membership.announce(evaluation=score)
            self.state.extra_reports.append(Report(scoring_seconds=now() - began))

    def uncommitted_score(self) -> Evaluation | None:
        """Returns this trainer's latest score if it is of the head's history, and no commit has it yet."""
        latest, head = self.membership.own.evaluation, self.chain_sync.head
        is_new = latest and latest.round > head.scoreboard.latest_round
        return latest if latest and is_new and self.chain_sync.chain.leads_to(latest.commit, head) else None


def summarise(environment: Environment, head: CommitHeader, groups: Sequence[Group]) -> Evaluation:
    """Returns the score of the held-out groups: the mean over the completions that have a reward."""
    pairs = list(zip(environment.held_out, groups, strict=True))
    examples = tuple(
        Example(
            prompt=row.question[:MAX_LABEL],
            completion=environment.reply(row, group.completions[0])[:MAX_LABEL],
            reward=reward,
        )
        for row, group in pairs[:: max(1, len(pairs) // EXAMPLES_SHOWN)][:EXAMPLES_SHOWN]
        for reward in without_nan(group.rewards[:1])
    )
    return Evaluation(
        round=head.round,
        commit=head.id,
        score=fmean(rewards_in(groups)),
        prompts=sum(bool(without_nan(group.rewards)) for group in groups),
        examples=examples,
        metrics=metrics_of(groups),
    )
