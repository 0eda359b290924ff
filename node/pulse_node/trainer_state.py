"""A trainer's own state: where each step's work has gone.

Every method runs on the compute thread, and leaves the tensors and the accounting consistent.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from pulse_node.outer_state import OuterState
from pulse_node.parts import TrainerParts
from pulse_node.self_check import SelfCheck
from pulse_swarm.config.learning_rate import scheduled_share
from pulse_swarm.envs.environment import Environment, Generate, play, play_and_reward
from pulse_swarm.envs.groups import Group, metrics_of, rewards_in
from pulse_swarm.envs.open_groups import OpenGroup, Source
from pulse_swarm.errors import CorruptStateError, DamageError, PeerError
from pulse_swarm.inference.engine import generate
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import ConfigRef, Manifest
from pulse_swarm.protocol.messages import Commit, Contribution, Evaluation, Snapshot
from pulse_swarm.protocol.reports import Credit, Report, merged_credits
from pulse_swarm.protocol.sent_log import SentLog
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.store.checkpoint import CheckpointMetadata, PendingSteps
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.train.backend import StepResult, train_step
from pulse_swarm.verify.rollouts import NO_AUDITS, AuditPlan

MAX_EXTRA_REPORTS = 1024
_UNSAVED_NOTE = "unsaved"  # 1 while the trainer has taken steps that its checkpoint lacks


class TrainerState:
    """Drives a trainer's parts through inner steps, contributions and commits, so that each step counts once."""

    def __init__(
        self,
        identity: Identity,
        run: Signed[Manifest],
        folder: StateFolder,
        parts: TrainerParts,
        clock: Callable[[], float],
        config: ConfigRef | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        """`config` and `manifest` are those that the parts were loaded for, by default the run's first."""
        self.parts, self.config, self.manifest = parts, config, manifest or run.body
        self.self_check = SelfCheck(parts.outer, parts.backend)
        self.shared = OuterState(run, folder.blobs, parts.outer, self.self_check)
        self._backend, self._outer = parts.backend, parts.outer
        self.is_unsaved = folder.note(_UNSAVED_NOTE) == "1"
        """Whether there are steps that the checkpoint lacks. At a start, those are lost."""
        self.sent_log = SentLog()
        self.pending = PendingSteps()
        self.extra_reports: deque[Report] = deque(maxlen=MAX_EXTRA_REPORTS)
        """For the next contribution's report. Any thread may add to it."""
        self.pace_seconds: float | None = None
        """How long a whole round's steps take at the rate of the latest ones."""
        self._identity = identity
        self._run = run
        self._full_steps = run.body.settings.swarm.inner_steps
        self._most_steps = run.body.settings.swarm.most_steps
        self._folder = folder
        self._blobs = folder.blobs
        self._clock = clock
        # Whether the master weights are ahead of the outer optimizer's origin by steps that the error buffer lacks.
        # Anything that moves one of the two must move the other as far, or else come after `_accumulate`.
        self._has_progress = False
        self._round, self._is_ahead = 1, False  # what the next step is for, and whether the round before is in flight
        self._training_seconds = 0.0  # of the latest step that had any signal

    def configure(self, config: ConfigRef | None, manifest: Manifest, environment: Environment) -> None:
        """Goes on under an amendment. The steps so far keep their effect. `open_round` must come before the next."""
        self._accumulate()
        self._backend.configure(manifest.settings.grpo)
        self.parts, self.config, self.manifest = replace(self.parts, environment=environment), config, manifest

    def open_round(self, chain: Chain, needs_theta: bool = False) -> None:
        """Brings the sent log and the error buffer in line with the chain, and makes the backend ready to step.

        Rebased steps stay in the master weights, unless those have to be `theta`, as for an evaluation.
        """
        if needs_theta or self._is_ahead or chain.orders.epoch > self.sent_log.epoch:
            self._accumulate()
            self._outer.set_in_flight(())
        if chain.orders.epoch > self.sent_log.epoch:
            self._outer.discard_unsent()
            self.sent_log, self.pending = self.sent_log.begin(chain.orders.epoch), PendingSteps()
            self._folder.set_record("ledger", self.sent_log)
        head = chain[self.shared.commit]
        waiting = (sent := self.sent_log.open_at(head)) and sent.body
        is_usable = not waiting or (waiting.config == self.config and all(s in self._blobs for s in waiting.shards))
        sent_log, moved = self.sent_log.reconcile(chain, head, withdraw=not is_usable)
        for entry in moved:
            with suppress(DamageError):  # nobody else has the local copies, so that work is lost
                rate = self.shared.rate_of(entry.contribution.body.config)
                self._outer.add_back(list(map(self._blobs.read, entry.local_copies)), 1 if entry.returned else -1, rate)
                if entry.returned:
                    self.pending = self.pending.plus_returned(entry.contribution.body, self._full_steps)
        self.sent_log, self.pending = sent_log, self.pending.carried_over(head.round)
        self._round, self._is_ahead = head.round + 1, False
        if not self._has_progress:
            self._backend.start_from(self._outer.origin, head.round * self._full_steps)

    def sample(self, groups: Sequence[OpenGroup], source: Source) -> None:
        """Samples groups to their ends, from the master weights."""
        with self._generating() as generate:
            play(self.parts.environment, groups, generate, source)

    def evaluate(self) -> list[Group]:
        """Samples and rewards the held-out prompts."""
        self.self_check.check_shared()  # a false score could become the run's best
        environment, steps = self.parts.environment, self._backend.steps
        with self._generating() as generate:
            return play_and_reward(environment, environment.held_out, environment.held_out_job(), generate, steps)

    def step(self, groups: Sequence[Group], began: float, plan: AuditPlan = NO_AUDITS) -> StepResult:
        """Takes an inner step, unless the audit fails. `began` is when the wait for these groups started."""
        ready = self._clock()
        self._note_unsaved(True)
        # Extra steps stay at the end of their round's part of the schedule.
        settings, number = self.manifest.settings, min(self._backend.steps + 1, self._round * self._full_steps)
        outer, share = self._outer, scheduled_share(settings, number)
        result = train_step(
            self._backend, groups, plan, outer.weights_at, self._clock, schedule=share, reference=outer.base_weights
        )
        if result.verdict.fault:
            self.self_check.check_shared()  # before a peer is blamed
            return result
        self._has_progress = True
        if result.is_skipped or not self._backend.is_sane():
            self.self_check.check_all(is_suspect=True)
        done = self._clock()
        finishers = [each for each in plan.groups.values() if each.is_last]
        staleness = sum(each.staleness for each in finishers) / len(groups)
        figures = {"loss": result.loss.value, "learning_rate": share * settings.grpo.learning_rate}
        report = Report(
            metrics=metrics_of(
                groups, **figures, **result.update._asdict(), **result.loss.metrics, staleness=staleness
            ),
            sampling_seconds=ready - began,
            training_seconds=done - ready,
            overlapped_seconds=(done - began) * self._is_ahead,
            credits=merged_credits(
                Credit(peer=each.sampler, fate="accepted", samples=each.job.samples) for each in finishers
            ),
        )
        # A step without signal computes next to nothing. Taken at its own time, it would make other trainers seem slow.
        if any(group.has_signal for group in groups):
            self._training_seconds = done - ready
        seconds = ready - began + max(done - ready, self._training_seconds)
        self.pending = self.pending.plus_step(seconds, rewards_in(groups), report, self._round)
        self.pace_seconds = self.pending.pace(self._full_steps)
        return replace(result, metrics=report.metrics)

    def contribute(self, evaluation: Evaluation | None) -> Signed[Contribution]:
        """Compresses the pseudo-gradient into a signed contribution, which is logged before it is announced."""
        self.self_check.check_all()
        pending, rate = self.pending, self.shared.rate_of(self.config)
        self._has_progress, steps = False, min(pending.steps, self._most_steps)
        shards, local_copies = zip(*self._outer.compress(self._backend.master, steps, rate), strict=True)
        try:
            stored, kept = (tuple(map(self._blobs.put, blobs)) for blobs in (shards, local_copies))
        except OSError:  # a full disk, say: what cannot be sent stays in the error buffer
            self._outer.add_back(local_copies, 1, rate)
            raise
        report = pending.report
        while self.extra_reports:
            report = report.plus(self.extra_reports.popleft())
        body = Contribution(
            run=self._run.id,
            parent=self.shared.commit,
            steps=steps,
            stale_steps=min(steps, pending.stale_steps),
            shards=stored,
            pace_seconds=pending.pace(self._full_steps),
            samples=pending.samples,
            mean_reward=pending.reward_sum / pending.samples,
            evaluation=evaluation,
            report=report,
            config=self.config,
        )
        contribution = sign(self._identity, body)
        self.sent_log, self.pending = self.sent_log.record(contribution, kept), PendingSteps()
        self._folder.set_record("ledger", self.sent_log)
        return contribution

    def go_ahead(self, contribution: Signed[Contribution]) -> None:
        """Starts the next round's steps from where this trainer's own contribution leads, before its commit."""
        self._accumulate()
        (entry,) = (entry for entry in self.sent_log.entries if entry.contribution == contribution)
        with suppress(DamageError):  # without its local copies, it starts from `theta`
            self._outer.set_in_flight(list(map(self._blobs.read, entry.local_copies)), self.shared.rate_of(self.config))
        self._round, self._is_ahead = self._round + 1, True
        self._backend.start_from(self._outer.origin, (self._round - 1) * self._full_steps)

    def adopt(self, commit: Signed[Commit]) -> None:
        """Takes the outer step of a verified commit, and rebases the steps that no contribution has yet."""
        self.shared.apply(commit, self._backend.shift if self._has_progress else None)
        self._is_ahead = False
        if commit.author == self._identity.peer_id:  # which may have no other check before it is final
            self.self_check.check_shared()

    def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        """Sets the shared state to a snapshot of `header`, or else to the base model. The error buffer stays."""
        self._accumulate()
        self.shared.jump(header, snapshot)

    def save(self) -> str:
        """Writes the checkpoint, and returns its commit. `open_round` must come before the next step."""
        self._accumulate()
        metadata = CheckpointMetadata(commit=self.shared.commit, sent_log=self.sent_log, pending=self.pending)
        self.parts.checkpoint.save(metadata, {**self._outer.state_dict(), **self._backend.state_dict()})
        self._note_unsaved(False)
        return self.shared.commit

    def restore(self) -> str:
        """Resumes from the checkpoint and the sent log, as far as they are whole. Returns the checkpoint's commit."""
        commit = self._run.id
        if self.parts.checkpoint.exists():
            try:
                metadata, tensors = self.parts.checkpoint.load()
            except DamageError:
                self._folder.damage.append(self._folder.checkpoint_file.name)
            else:
                self._outer.load_state_dict(tensors)
                self.self_check.resets.extend(self._backend.load_state_dict(tensors))
                commit, self.sent_log, self.pending = metadata.commit, metadata.sent_log, metadata.pending
        self.self_check.repair()
        latest = self._folder.record("ledger", SentLog)
        if latest and latest.recorded > self.sent_log.recorded:
            # What is visible of the saved error buffer went out with a later contribution: compress it, and drop that.
            rate = self.shared.rate_of(latest.entries[-1].contribution.body.config if latest.entries else self.config)
            self._outer.compress(self._outer.origin, self._most_steps, rate)
            self.sent_log, self.pending = latest, PendingSteps()
        return commit

    def resume_at(self, header: CommitHeader | None) -> bool:
        """Checks the restored state against its commit. If that fails, goes to the base model and returns False."""
        with suppress(PeerError):
            if header and header.commit:
                self.shared.settle_at(header)
                return True
        self.shared.start_over()
        return False

    @contextmanager
    def _generating(self) -> Iterator[Generate]:
        try:
            yield lambda jobs: self.self_check.sampling(lambda: generate(self.parts.engine, *jobs))
        finally:
            self.parts.engine.flush_prefix_cache()

    def _accumulate(self) -> None:
        """Moves the master weights' progress to the error buffer. If `theta` is corrupt, they are lost."""
        if self._has_progress:
            self._has_progress = False
            try:
                self.self_check.check_all()
            except CorruptStateError:
                self.pending = PendingSteps()
            else:
                self._outer.accumulate(self._backend.master)

    def _note_unsaved(self, is_unsaved: bool) -> None:
        if is_unsaved != self.is_unsaved:
            self._folder.set_note(_UNSAVED_NOTE, str(int(is_unsaved)))
            self.is_unsaved = is_unsaved
