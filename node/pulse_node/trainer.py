"""The trainer role: take inner steps, exchange them, adopt the commit, and go round again."""

import asyncio
import time
from contextlib import closing
from statistics import fmean

from pulse_node.engine import Engine
from pulse_node.exchange import Exchange
from pulse_node.feed import Feed
from pulse_node.keeper import Keeper
from pulse_swarm.protocol.chain import Link
from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.protocol.methods import ROUND, Nothing, RoundPost
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import Worker

HISTORY_SECONDS = 30.0
HANDOVER_SECONDS = 120.0


async def train(member: Member, worker: Worker) -> None:
    model = await member.fetch_model()
    await member.fetcher.files("the prompts", [member.run.body.data])
    member.events.working("loading the model")
    engine = await worker.run(Engine, member.profile, member.run, member.folder, model, worker.check_in)
    keeper = Keeper(member, worker, engine)
    start = await keeper.restore()
    try:
        await Trainer(member, worker, engine, keeper).run(start)
    except asyncio.CancelledError:
        worker.stop_long_jobs()
        await keeper.save()
        raise


class Trainer:
    def __init__(self, member: Member, worker: Worker, engine: Engine, keeper: Keeper) -> None:
        self._member = member
        self._worker = worker
        self._engine = engine
        self._keeper = keeper
        self._feed = Feed(member, worker, engine)
        self._exchange: Exchange | None = None
        self._unreported: Evaluation | None = None

    async def run(self, start: Link) -> None:
        member, follower = self._member, self._member.follower
        await member.rpc.serve(ROUND, self._on_post)
        follower.arrive(self._keeper, start)
        await member.changes.until(follower.knows_every_head, HISTORY_SECONDS)
        while True:
            await follower.catch_up(self._keeper)
            if not follower.finished:
                await self._play_round()
            elif await self._hand_over():
                return

    async def _play_round(self) -> None:
        # Nothing is awaited between arriving at a head and this, so peers that hear of it find the round open.
        self._exchange = Exchange(self._member, self._worker, self._engine)
        with closing(self._exchange) as exchange:
            self._keeper.prune()
            learning = self._member.spawn(self._learn(exchange))
            try:
                await exchange.run()
            finally:
                learning.cancel()

    async def _learn(self, exchange: Exchange) -> None:
        member, engine = self._member, self._engine
        full_steps = member.settings.swarm.inner_steps
        self._feed.order_ahead(full_steps)
        await self._keeper.save_if_due()
        await self._open_round()
        contribution = engine.ledger.open_at(member.follower.head)  # announced before a restart
        if contribution is None:
            # Steps that missed the last round go out at once, or a slow trainer would miss every round.
            if not engine.tally.steps:
                while engine.tally.steps < full_steps and not self._is_out_of_time(exchange):
                    await self._step(full_steps)
            member.events.working(f"round {member.follower.head.round + 1}: packing its update")
            contribution = await self._worker.run(engine.contribute, self._unreported)
            self._unreported = None
        exchange.announced = True
        exchange.handle(contribution)

    async def _open_round(self) -> None:
        member, head = self._member, self._member.follower.head
        await self._worker.run(self._engine.open_round, *self._engine.ledger.reconcile(member.follower.chain, head))
        if self._should_evaluate(head):
            member.events.working(f"scoring round {head.round} on held-out prompts")
            evaluation = await self._worker.run(self._engine.evaluate, head)
            member.events.emit("eval", **evaluation.model_dump())
            member.presence.evaluation = self._unreported = evaluation
            member.changes.notify()

    def _should_evaluate(self, head: Link) -> bool:
        """Everyone scores the first and last rounds, when there is nothing else to do. The proposer scores others."""
        settings, latest = self._member.settings, self._member.presence.evaluation
        if not settings.task.held_out or (latest and latest.commit == head.id):
            return False
        if head.commit is None or head.round == settings.rounds:
            return True
        return (
            head.round % settings.task.eval_every == 0 and head.commit.author == self._member.profile.identity.peer_id
        )

    def _is_out_of_time(self, exchange: Exchange) -> bool:
        """Whether one more step would leave too little of the grace period to announce in."""
        deadline, tally = exchange.machine.deadline, self._engine.tally
        if deadline is None or not tally.steps:
            return False
        return time.monotonic() + tally.seconds / tally.steps > deadline - self._member.settings.swarm.grace_seconds / 2

    async def _step(self, full_steps: int) -> None:
        events, number = self._member.events, self._member.follower.head.round + 1
        began, done = time.monotonic(), self._engine.tally.steps
        batch = await self._feed.take(full_steps - done)
        events.working(f"round {number}: training", done, full_steps)
        loss = await self._worker.run(self._engine.step, batch.groups, began)
        events.emit(
            "step",
            round=number,
            step=done + 1,
            reward=fmean(reward for group in batch.groups for reward in group.rewards),
            loss=loss.value,
            ratio=loss.mean_ratio,
            sampler=batch.sampler,
            staleness=batch.staleness,
            seconds=time.monotonic() - began,
        )

    async def _hand_over(self) -> bool:
        """Stays until the others have the last round. Returns False if a better history turns up meanwhile."""
        member, follower = self._member, self._member.follower
        await self._open_round()
        await self._keeper.save()

        def is_done() -> bool:
            live = member.presence.live()
            behind = [peer for peer, status in live.items() if status.head not in (None, follower.head.position)]
            if behind:
                member.events.waiting(f"{member.presence.names(behind)} to fetch the last round")
            return not behind or follower.is_behind()

        await member.changes.until(is_done, HANDOVER_SECONDS)
        return not follower.is_behind()

    async def _on_post(self, _peer: str, post: RoundPost) -> Nothing:
        if self._exchange is not None:
            for message in post.messages():
                self._exchange.handle(message)
        return Nothing()
