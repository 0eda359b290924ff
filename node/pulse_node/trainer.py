"""The trainer role: take inner steps, exchange them, adopt the commit, and go round again."""

import asyncio
from contextlib import closing
from statistics import fmean

from pulse_node.consent import NO_CONSENT, Consent
from pulse_node.engine import Engine
from pulse_node.exchange import Exchange
from pulse_node.feed import Feed
from pulse_node.keeper import Keeper
from pulse_node.learning import Learning
from pulse_node.reward_health import RewardHealth
from pulse_node.tuning import UNTUNED, Tuning
from pulse_node.witnessing import Witnessing
from pulse_swarm.changes import now, see_through
from pulse_swarm.errors import CorruptStateError, DiskLimitError, PeerError
from pulse_swarm.protocol.checks import check_round_message
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import Evaluation, HeldOutExamples
from pulse_swarm.protocol.methods import ROUND, Nothing, RoundPost
from pulse_swarm.protocol.reports import Report
from pulse_swarm.protocol.roster import MAX_PEERS
from pulse_swarm.recent import Recent
from pulse_swarm.rl.inspection import AuditError
from pulse_swarm.rl.samples import parts_in, rewards_in
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import StoppingError, Worker

HANDOVER_SECONDS = 120.0
REMINDER_ROUNDS = 10


async def train(
    member: Member,
    worker: Worker,
    kind: type[Learning] = Learning,
    tuning: Tuning = UNTUNED,
    consent: Consent = NO_CONSENT,
) -> None:
    await consent.obtain(member)
    model = await member.fetch_model()
    await member.fetcher.files("the prompts", [member.run.body.data])
    member.events.working("loading the model")
    learning = await worker.run(
        kind, member.run.body, member.folder, model, member.profile.device, worker.check_in, tuning, consent.variables
    )
    engine = Engine(member.profile.identity, member.run, member.folder, learning, asyncio.get_running_loop().time)
    keeper = Keeper(member, worker, engine)
    with closing(learning):
        start = await keeper.restore()
        try:
            await Trainer(member, worker, engine, keeper).run(start)
        except (asyncio.CancelledError, DiskLimitError):
            worker.stop_long_jobs()
            await see_through(keeper.save())
            raise


class Trainer:
    def __init__(self, member: Member, worker: Worker, engine: Engine, keeper: Keeper) -> None:
        self._member = member
        self._worker = worker
        self._engine = engine
        self._keeper = keeper
        self._reward_health = RewardHealth(member.events, member.presence)
        self._feed = Feed(member, worker, engine, self._reward_health)
        self._witnessing = Witnessing(member, worker, engine)
        self._barred = Recent[str, float](MAX_PEERS)
        self._exchange: Exchange | None = None
        self._scored: str | None = None  # the last commit
        self._reminded: int | None = None  # the round at which it last said that the organiser is out of reach

    async def run(self, start: Link) -> None:
        member, follower = self._member, self._member.follower
        await member.transport.serve(ROUND, self._on_post)
        await self._witnessing.serve()
        await self._get_bearings()
        member.presence.update(evaluation=member.folder.record("score", Evaluation))  # perhaps no commit has it yet
        follower.arrive(start)
        while True:
            await follower.catch_up(self._keeper)
            self._report_resets()
            if failure := self._engine.self_check.failure:
                await follower.resync(self._keeper, failure)
            elif follower.finished:
                if await self._hand_over():
                    return
            elif hold_up := member.obedience.hold_up:
                member.events.waiting(hold_up)
                await member.changes.wait()
            else:
                await self._play_round()

    async def _get_bearings(self) -> None:
        """After a power cut, one of the last round's trainers may be the only one to have the round after it."""
        member, follower = self._member, self._member.follower
        last, me = follower.stored, member.profile.identity.peer_id

        def is_ready() -> bool:
            has_moved_on = follower.target().work > last.work or last.round >= member.settings.rounds
            absent = [peer for peer in last.contributors if peer != me and peer not in member.presence.live("trainer")]
            if absent and not has_moved_on:
                member.events.waiting(f"{member.presence.names(absent)} to come back, who may have a later round")
                return False
            if unknown := member.history.unknown_heads():
                member.events.waiting(f"the run's history from {member.presence.names(sorted(unknown))}")
            return not unknown

        await member.changes.until(is_ready, member.settings.swarm.grace_seconds)

    async def _play_round(self) -> None:
        # Nothing is awaited between arriving at a head and this, so peers that hear of it find the round open.
        self._remind_of_organiser()
        self._exchange = Exchange(self._member, self._worker, self._engine, self._witnessing, self._barred)
        with closing(self._exchange) as exchange:
            ticking, learning = self._member.spawn(exchange.run()), self._member.spawn(self._learn(exchange))
            try:
                await self._member.follower.until_able_to_move(unless=exchange.is_overruled)
                if self._feed.is_sampling:  # a trainer that takes longer to sample than a round lasts would never step
                    exchange.close()
                    await learning
            finally:
                ticking.cancel()
                learning.cancel()

    def _remind_of_organiser(self) -> None:
        """Says, now and then, that the rounds cannot become final while the organiser's bootstrap is out of reach."""
        member, head = self._member, self._member.follower.head
        if member.finality.is_organiser_online or not member.chain.finality:
            self._reminded = None
        elif self._reminded is None or abs(head.round - self._reminded) >= REMINDER_ROUNDS:
            self._reminded = head.round
            member.events.warn(
                "this trainer has lost touch with the organiser's bootstrap. It goes on, but the rounds after "
                f"{member.chain.final.round} are not final, and may be undone"
            )

    def _report_resets(self) -> None:
        while resets := self._engine.self_check.resets:
            round_number = self._member.follower.head.round
            self._member.events.emit("corrupt", what=resets.popleft(), round=round_number, remedy="reset")

    async def _learn(self, exchange: Exchange) -> None:
        try:
            await self._contribute(exchange)
        except CorruptStateError:
            self._member.changes.notify()

    async def _contribute(self, exchange: Exchange) -> None:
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
                    if exchange.is_closed:
                        return
            member.events.working(f"round {member.follower.head.round + 1}: packing its update")
            contribution = await self._worker.run(engine.contribute, self._unreported_score())
        exchange.announce(contribution)

    async def _open_round(self) -> None:
        member, head = self._member, self._member.follower.head
        await self._worker.run(self._engine.open_round, member.chain)
        member.presence.update(pace_seconds=self._engine.pace_seconds)
        if self._should_evaluate(head):
            await asyncio.shield(member.spawn(self._evaluate(head)))  # the others may close the round meanwhile

    async def _evaluate(self, head: Link) -> None:
        member, began = self._member, now()
        member.events.working(f"scoring round {head.round} on held-out prompts")
        try:
            evaluation, groups = await self._worker.run(self._engine.evaluate, head)
        except (StoppingError, CorruptStateError):
            member.changes.notify()
            return
        self._scored = head.id
        self._reward_health.report(groups, member.presence.me, held_out=True)
        if evaluation:
            member.events.emit("eval", **evaluation.model_dump())
            member.examples.add(HeldOutExamples(commit=head.id, examples=evaluation.examples))
            score = evaluation.model_copy(update={"examples": ()})
            member.folder.set_record("score", score)
            member.presence.scores.add(score)
            member.presence.announce(evaluation=score)
            self._engine.remarks.append(Report(scoring_seconds=now() - began))

    def _unreported_score(self) -> Evaluation | None:
        """It goes with every contribution until a commit has it."""
        latest, head = self._member.presence.own.evaluation, self._member.follower.head
        is_new = latest and latest.round > head.scoreboard.latest_round
        return latest if latest and is_new and self._member.chain.leads_to(latest.commit, head) else None

    def _should_evaluate(self, head: Link) -> bool:
        """Everyone scores the first and last rounds, when there is nothing else to do. The proposer scores others."""
        settings = self._member.settings
        if not settings.task.held_out or self._scored == head.id:
            return False
        if head.commit is None or self._member.follower.finished:
            return True
        return (
            head.round % settings.task.eval_every == 0 and head.commit.author == self._member.profile.identity.peer_id
        )

    def _is_out_of_time(self, exchange: Exchange) -> bool:
        """Whether one more step would leave too little time to announce in."""
        tally = self._engine.tally
        limit = exchange.machine.last_step_by(self._engine.pace_seconds or 0.0)
        return limit is not None and tally.steps > 0 and now() + tally.seconds / tally.steps > limit

    async def _step(self, full_steps: int) -> None:
        events, number = self._member.events, self._member.follower.head.round + 1
        began, done = now(), self._engine.tally.steps
        if (batch := await self._feed.take(full_steps - done)) is None:
            return
        events.working(f"round {number}: training", done, full_steps)
        inspection, helper = batch.inspection, batch.sampler if batch.inspection else None
        try:
            loss = await self._worker.run(self._engine.step, batch.groups, began, inspection, helper)
        except AuditError as error:
            self._feed.reject(batch.sampler, batch.samples, str(error))
            return
        self._feed.accept(batch)
        self._report_resets()
        skipped_steps = self._member.presence.own.skipped_steps + 1 if loss.is_skipped else 0
        self._member.presence.update(pace_seconds=self._engine.pace_seconds, skipped_steps=skipped_steps)
        events.emit(
            "step",
            round=number,
            step=done + 1,
            reward=fmean(rewards_in(batch.groups)),
            rewards={name: fmean(rewards) for name, rewards in parts_in(batch.groups).items()},
            loss=loss.value,
            ratio=loss.mean_ratio,
            skipped=loss.is_skipped,
            samples=batch.samples,
            sampler=batch.sampler,
            staleness=inspection.staleness if inspection else 0,
            audited=len(inspection.cleared) if inspection else 0,
            audit_seconds=inspection.seconds if inspection else 0.0,
            seconds=now() - began,
        )

    async def _hand_over(self) -> bool:
        """Stays until the others have the last round, and it is final. Returns False if this node has to move again."""
        member, follower = self._member, self._member.follower
        await self._open_round()
        await self._keeper.save()

        def is_over() -> bool:
            return follower.finished and not follower.is_behind() and not self._engine.self_check.failure

        def is_done() -> bool:
            live = member.presence.live()
            behind = [peer for peer, status in live.items() if status.head not in (None, follower.head.position)]
            if behind := behind or member.obedience.stragglers():
                member.events.waiting(f"{member.presence.names(behind)} to fetch the last round")
            elif member.finality.is_pending():
                member.events.waiting("the organiser's bootstrap to declare the last round final")
            return not (behind or member.finality.is_pending()) or not is_over()

        await member.changes.until(is_done, HANDOVER_SECONDS)
        return is_over()

    async def _on_post(self, peer: str, post: RoundPost) -> Nothing:
        for message in post.messages():
            if message.author != peer:
                raise PeerError(f"a {type(message.body).__name__} of another peer, replayed")
            check_round_message(self._member.run, message)
            if self._exchange is not None and peer in self._member.presence.roster.sightings:
                self._exchange.handle(message)
        return Nothing()
