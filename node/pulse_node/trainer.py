"""The trainer role: take inner steps, all-reduce the pseudo-gradient, apply the commit, and begin the next round."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from cachetools import FIFOCache

from pulse_node.allreduce import AllReduce
from pulse_node.attestations import Attestations
from pulse_node.compute_thread import ComputeThread
from pulse_node.configuration import Amender, fetch_config
from pulse_node.consent import NO_CONSENT, Consent
from pulse_node.evaluation import Evaluator
from pulse_node.group_reporter import GroupReporter
from pulse_node.inner_loop import InnerLoop
from pulse_node.parts import Loader
from pulse_node.reward_health import RewardHealth
from pulse_node.rollout_scheduler import RolloutScheduler
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import now, run_uncancelled
from pulse_swarm.errors import DamageError, DiskLimitError, PeerError, UserError
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Commit, Evaluation, Snapshot
from pulse_swarm.protocol.methods import ROUND, Nothing, RoundPost
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.validation import check_round_message
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.member import Member

HANDOVER_SECONDS = 120.0
REMINDER_ROUNDS = 10
# Saving every round would wear out a volunteer's SSD. A crash loses the error buffer and Adam's progress since the
# last save, but no commit.
SAVE_SECONDS = 600.0
SAVED_PARAMETERS_PER_SECOND = 400_000  # at most, on average: about 400 GB a day


async def train(
    member: Member, compute: ComputeThread, exchange: ComputeThread, loader: Loader, consent: Consent = NO_CONSENT
) -> None:
    """Runs the trainer role until the run is over. When it is stopped, it saves a checkpoint first.

    Inner steps run on the `compute` thread, and the all-reduce's arithmetic on the `exchange` thread.
    """
    config, manifest = await fetch_config(member, consent)
    model = await member.fetch_model()
    member.events.working("loading the model")
    parts = await compute.run(loader.load_trainer, manifest, member.folder, model)
    if plan := parts.plan:
        member.events.emit("memory", **loader.describe(plan))
    clock = asyncio.get_running_loop().time
    state = TrainerState(member.profile.identity, member.run, member.folder, parts, clock, config, manifest)
    with ExitStack() as stack:
        stack.callback(lambda: state.parts.environment.close())  # an amendment replaces it
        trainer = Trainer(member, compute, exchange, state, Amender(member, compute, loader, consent, model))
        start = await trainer.restore()
        try:
            await trainer.run(start)
        except (asyncio.CancelledError, DiskLimitError):
            compute.stop_long_jobs()
            await run_uncancelled(trainer.save())
            raise


class Trainer:
    """The trainer's loop. It is also the `ChainReplica` through which `ChainSync` moves its state along the chain."""

    def __init__(
        self, member: Member, compute: ComputeThread, exchange: ComputeThread, state: TrainerState, amender: Amender
    ) -> None:
        self._amender = amender
        self._member, self._compute, self._exchange, self._state = member, compute, exchange, state
        self._chain_sync, self._membership, self._events = member.chain_sync, member.membership, member.events
        sync, membership, events = member.chain_sync, member.membership, member.events
        identity, transport, changes, spawn = member.profile.identity, member.transport, member.changes, member.spawn
        health, grace = RewardHealth(events, membership), member.settings.swarm.grace_seconds
        self._scheduler = RolloutScheduler(
            sync, membership, transport, events, changes, spawn, member.random, compute, state, health
        )
        self._evaluator = Evaluator(
            sync, membership, member.examples, member.folder, events, changes, compute, state, health
        )
        reporter = GroupReporter(member.samples, membership, spawn)
        self._inner_loop = InnerLoop(
            sync, membership, events, changes, spawn, compute, state, self._scheduler, self._evaluator, reporter
        )
        self._attestations = Attestations(identity, transport, member.folder.blobs, exchange, state, grace)
        self._new_all_reduce = partial(
            AllReduce, identity, sync, membership, transport, member.fetcher, events, changes, spawn, exchange, state
        )
        self._barred = FIFOCache[str, float](MAX_PEERS)
        self._all_reduce: AllReduce | None = None
        self._arrived_at: float | None = None  # when the commit that ended the last round was here
        self._saved_at = now()
        self._save_seconds = max(SAVE_SECONDS, member.run.body.parameters / SAVED_PARAMETERS_PER_SECOND)
        self._reminded: int | None = None  # the round at which it last said that the organiser is out of reach

    async def run(self, start: CommitHeader) -> None:
        member, chain_sync = self._member, self._chain_sync
        await member.transport.serve(ROUND, self._on_post)
        await self._attestations.serve()
        await self._wait_for_latest_round()
        self._membership.update(evaluation=member.folder.record("score", Evaluation))  # perhaps no commit has it yet
        chain_sync.record_head(start)
        try:
            await self._follow_chain()
        finally:
            self._inner_loop.cancel()

    async def _follow_chain(self) -> None:
        member, chain_sync = self._member, self._chain_sync
        while True:
            await chain_sync.catch_up(self)
            await self._inner_loop.stop()
            self._inner_loop.report_resets()
            if chain_sync.is_behind():
                continue
            if failure := self._state.self_check.failure:
                await chain_sync.resync(self, failure)
            elif self._is_amended():
                await self._amend()
            elif chain_sync.finished:
                if await self._finish():
                    return
            elif blocked_on := member.control.blocked_on:
                self._events.waiting(blocked_on)
                await member.changes.wait()
            else:
                await self._run_round()

    async def restore(self) -> CommitHeader:
        """Resumes from the checkpoint, if there is one, and returns the commit that the state is then at."""
        chain, has_checkpoint = self._member.chain, self._state.parts.checkpoint.exists()
        if has_checkpoint:
            self._events.working("loading its saved state")
        commit = await self._compute.run(self._state.restore)
        try:
            header = self._member.folder.load_history(chain, commit)
        except DamageError:
            header = None
        if self._state.is_unsaved:
            self._events.emit("unsaved", saved_round=header.round if header and has_checkpoint else None)
        return header if await self._compute.run(self._state.resume_at, header) and header else chain.root

    async def save(self) -> None:
        self._events.working("saving its state")
        self._saved_at = now()
        commit = await self._compute.run(self._state.save)  # past the head, if a stop came during an outer step
        self._events.emit("saved", round=self._member.chain[commit].round)

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        if not is_checked or commit.body.outcome.patch not in self._member.folder.blobs:  # verifying stores it
            await self._exchange.run(self._state.shared.verify, commit.body)
        await self._inner_loop.stop()
        await self._compute.run(self._state.adopt, commit)

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        await self._inner_loop.stop()
        await self._compute.run(self._state.jump, header, snapshot)

    async def snapshot(self, header: CommitHeader) -> Snapshot:
        self._events.working(f"storing a snapshot of round {header.round}")
        return await self._exchange.run(self._state.shared.snapshot)

    def blobs_in_use(self) -> Iterator[BlobRef]:
        for entry in self._state.sent_log.entries:
            yield from (*entry.contribution.body.shards, *entry.local_copies)

    async def _wait_for_latest_round(self) -> None:
        """Waits a while for the last round's trainers. After a power cut, only one of them may have the next round."""
        member, membership, last = self._member, self._membership, self._chain_sync.stored

        def is_ready() -> bool:
            has_moved_on = self._chain_sync.target().work > last.work or last.round >= member.settings.rounds
            absent = [p for p in last.contributors if p != membership.me and p not in membership.live("trainer")]
            if absent and not has_moved_on:
                self._events.waiting(f"{membership.names(absent)} to come back, who may have a later round")
                return False
            if unknown := member.header_sync.unknown_heads():
                self._events.waiting(f"the run's history from {membership.names(sorted(unknown))}")
            return not unknown

        await member.changes.until(is_ready, member.settings.swarm.grace_seconds)

    def _is_amended(self) -> bool:
        return self._state.config != self._member.chain.orders.config

    async def _amend(self) -> None:
        await self._scheduler.drain()
        await self._evaluator.finish()
        try:
            await self._amender.apply(self._state)
        except UserError:  # no consent, or code that does not load here
            await self.save()
            raise

    async def _run_round(self) -> None:
        # Nothing is awaited between arriving at a head and this, so peers that hear of it find the round open.
        self._warn_if_organiser_is_offline()
        self._all_reduce = self._new_all_reduce(self._attestations, self._barred, self._arrived_at)
        with closing(self._all_reduce) as all_reduce:
            reducing = self._member.spawn(all_reduce.run())
            self._inner_loop.start(all_reduce, self._open_round)  # it goes on until a commit has been verified
            try:
                await self._chain_sync.until_able_to_move(unless=all_reduce.is_overruled)
            finally:
                reducing.cancel()
        self._arrived_at = None if all_reduce.is_overruled() else now()

    async def _open_round(self) -> None:
        if now() - self._saved_at >= self._save_seconds:
            await self.save()
        head = self._chain_sync.head
        is_scored = self._evaluator.is_due(head)
        await self._compute.run(self._state.open_round, self._member.chain, is_scored)
        self._membership.update(pace_seconds=self._state.pace_seconds)
        if is_scored:  # shielded, as the others may close the round meanwhile
            await asyncio.shield(self._member.spawn(self._evaluator.evaluate(head)))

    async def _finish(self) -> bool:
        """Stays until the others have the last round, and it is final. Returns False if this node has to move again."""
        member, chain_sync = self._member, self._chain_sync
        await self._open_round()
        await self.save()

        def is_over() -> bool:
            return chain_sync.finished and not chain_sync.is_behind() and not self._state.self_check.failure

        def is_done() -> bool:
            live = self._membership.live()
            behind = [peer for peer, status in live.items() if status.head not in (None, chain_sync.head.position)]
            if behind := behind or member.control.unaware_of_stop():
                self._events.waiting(f"{self._membership.names(behind)} to fetch the last round")
            elif member.finality.is_pending():
                self._events.waiting("the organiser's bootstrap to declare the last round final")
            return not (behind or member.finality.is_pending()) or not is_over()

        await member.changes.until(is_done, HANDOVER_SECONDS)
        return is_over()

    def _warn_if_organiser_is_offline(self) -> None:
        """Says, now and then, that the rounds cannot become final while the organiser's bootstrap is out of reach."""
        chain, head = self._member.chain, self._chain_sync.head
        if self._member.finality.is_organiser_online or not chain.finality:
            self._reminded = None
        elif self._reminded is None or abs(head.round - self._reminded) >= REMINDER_ROUNDS:
            self._reminded = head.round
            self._events.warn(
                "this trainer has lost touch with the organiser's bootstrap. It goes on, but the rounds after "
                f"{chain.final.round} are not final, and may be undone"
            )

    async def _on_post(self, peer: str, post: RoundPost) -> Nothing:
        for message in post.messages():
            if message.author != peer:
                raise PeerError(f"a {type(message.body).__name__} of another peer, replayed")
            check_round_message(self._member.run, message)
            if self._all_reduce is not None and peer in self._membership.peer_table.records:
                self._all_reduce.handle(message)
        return Nothing()
