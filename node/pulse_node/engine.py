"""A trainer's books: which commit its tensors are at, and where each step's work has gone.

Every method runs on the worker's thread, and leaves tensors and books in step.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pulse_node.learning import Learning
from pulse_node.self_check import SelfCheck
from pulse_swarm.errors import CorruptStateError, DamageError, PatchError, PeerError
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.protocol.ledger import Ledger
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import (
    BlobRef,
    Commit,
    Contribution,
    Evaluation,
    Manifest,
    Outcome,
    Snapshot,
    Witness,
    total_steps,
)
from pulse_swarm.protocol.reports import Report, crediting
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.rl.grpo import Loss
from pulse_swarm.rl.inspection import Inspection
from pulse_swarm.rl.metrics import metrics_of
from pulse_swarm.rl.samples import Group, rewards_in
from pulse_swarm.store.checkpoint import Bookmark, Tally
from pulse_swarm.store.folder import StateFolder

MAX_REMARKS = 1024
_UNSAVED_NOTE = "unsaved"  # 1 while the trainer has taken steps that its checkpoint lacks


class Engine:
    def __init__(
        self,
        identity: Identity,
        run: Signed[Manifest],
        folder: StateFolder,
        learning: Learning,
        clock: Callable[[], float],
    ) -> None:
        self.learning = learning
        self.self_check = SelfCheck(learning)
        self.is_unsaved = folder.note(_UNSAVED_NOTE) == "1"
        """Whether there are steps that the checkpoint lacks. At a start, those are lost."""
        self.ledger = Ledger()
        self.tally = Tally()
        self.remarks: deque[Report] = deque(maxlen=MAX_REMARKS)
        """For the next contribution's report. Any thread may add to it."""
        self.pace_seconds: float | None = None
        """How long a whole round's steps take at the rate of the latest ones."""
        self._identity = identity
        self._run = run
        self._full_steps = run.body.settings.swarm.inner_steps
        self._folder = folder
        self._blobs = folder.blobs
        self._clock = clock
        self._commit, self._weights_hash = run.id, run.body.weights_hash
        self._has_progress = False  # whether the learner is ahead of theta by something that the residual lacks
        self._previewed: dict[tuple[str, tuple[BlobRef, ...], int], Outcome] = {}
        self._checked: object = None  # the last sums that passed
        self._learning_seconds = 0.0  # of the latest step that had any signal

    def open_round(self, chain: Chain) -> None:
        """Brings ledger and residual in line with the chain, and starts the learner from the shared weights."""
        self._bank_progress()
        if chain.orders.epoch > self.ledger.epoch:
            self.learning.forget()
            self.ledger, self.tally = self.ledger.begin(chain.orders.epoch), Tally()
            self._folder.set_record("ledger", self.ledger)
        head = chain[self._commit]
        waiting = self.ledger.open_at(head)
        cannot_serve = waiting is not None and not all(shard in self._blobs for shard in waiting.body.shards)
        ledger, moved = self.ledger.reconcile(chain, head, withdraw=cannot_serve)
        for entry in moved:
            with suppress(DamageError):  # nobody else has the receipts, so that work is lost
                self.learning.add(list(map(self._blobs.read, entry.receipts)), 1 if entry.returned else -1)
                if entry.returned:
                    self.tally = self.tally.plus_returned(entry.contribution.body, self._full_steps)
        self.ledger, self.tally = ledger, self.tally.carried_over()
        self.learning.start_round(head.round)

    def sample(self, job: SamplingJob) -> list[Completion]:
        return self.self_check.sampling(partial(self.learning.sample, job))

    def evaluate(self, head: Link) -> tuple[Evaluation | None, list[Group]]:
        self.self_check.check_shared()  # a false score could become the run's best
        return self.self_check.sampling(partial(self.learning.evaluate, head))

    def step(
        self, groups: Sequence[Group], began: float, inspection: Inspection | None = None, sampler: str | None = None
    ) -> Loss:
        """`began` is when the trainer started to wait for these groups, and `sampler` the peer that made them."""
        ready = self._clock()
        self._note_unsaved(True)
        with self.self_check.before_blaming():
            loss = self.learning.step(groups, inspection)
        self._has_progress = True
        if loss.is_skipped or not self.learning.is_sane():
            self.self_check.check_all()
            self.learning.reload()
        done, samples = self._clock(), sum(len(group.completions) for group in groups)
        report = Report(
            metrics=metrics_of(groups, loss=loss.value),
            sampling_seconds=ready - began,
            training_seconds=done - ready,
            credits=crediting(sampler, "accepted", samples).credits if sampler else (),
        )
        # A step without signal computes next to nothing. Taken at its own time, it would make other trainers seem slow.
        if any(group.has_signal for group in groups):
            self._learning_seconds = done - ready
        seconds = ready - began + max(done - ready, self._learning_seconds)
        self.tally = self.tally.plus_step(seconds, rewards_in(groups), report)
        self.pace_seconds = self.tally.pace(self._full_steps)
        return loss

    def contribute(self, evaluation: Evaluation | None) -> Signed[Contribution]:
        """The ledger is stored before anything is announced, so that no crash makes a trainer forget what it sent."""
        self.self_check.check_all()
        tally = self.tally
        self._has_progress = False
        shards, receipts = zip(*self.learning.send(), strict=True)
        try:
            stored, kept = (tuple(map(self._blobs.put, blobs)) for blobs in (shards, receipts))
        except OSError:  # a full disk, say: what cannot be sent stays in the residual
            self.learning.add(receipts, 1)
            raise
        report = tally.report
        while self.remarks:
            report = report.plus(self.remarks.popleft())
        body = Contribution(
            run=self._run.id,
            parent=self._commit,
            steps=min(tally.steps, self._full_steps),
            shards=stored,
            pace_seconds=tally.pace(self._full_steps),
            samples=tally.samples,
            mean_reward=tally.reward_sum / tally.samples,
            evaluation=evaluation,
            report=report,
        )
        contribution = sign(self._identity, body)
        self.ledger, self.tally = self.ledger.record(contribution, kept), Tally()
        self._folder.set_record("ledger", self.ledger)
        return contribution

    def reduce(self, shard: int, parts: Sequence[BlobRef]) -> BlobRef:
        with self.self_check.before_blaming():
            return self._blobs.put(self.learning.sum(shard, map(self._blobs.read, parts)))

    def preview(self, sums: tuple[BlobRef, ...], steps: int) -> Outcome:
        """Stores the patch too, so a trainer can serve it without ever downloading it."""
        key = (self._commit, sums, steps)
        if key not in self._previewed:
            with self.self_check.before_blaming():
                preview = self.learning.preview(map(self._blobs.read, sums), steps, self._weights_hash)
            patch = self._blobs.put(preview.patch)
            outcome = Outcome(
                weights_hash=preview.weights_hash, state_hash=preview.state_hash, patch=patch, changed=preview.changed
            )
            self._previewed = {key: outcome}
        return self._previewed[key]

    def check_part(self, shard: int, part: BlobRef, witness: Witness) -> None:
        with self.self_check.before_blaming():
            self.learning.check_sum(shard, self._blobs.read(part), 1, [witness])

    def check_sums(self, sums: tuple[BlobRef, ...], contributors: int, witnesses: tuple[Signed[Witness], ...]) -> None:
        if self._checked != (key := (self._commit, sums, contributors, witnesses)):
            for shard, total in enumerate(sums):
                try:
                    self.learning.check_sum(shard, self._blobs.read(total), contributors, [w.body for w in witnesses])
                except PeerError as error:
                    self.self_check.check_shared()
                    raise BadShardError(str(error), shard) from error
            self._checked = key

    def verify(self, commit: Commit) -> None:
        """Raises `PeerError` if a commit does not follow from its sums, or `CorruptStateError` if this node errs."""
        self.check_sums(commit.sums, len(commit.contributions), commit.witnesses)
        if self._problem_with(commit):
            self.self_check.check_shared()
            self._previewed = {}  # a bit may have flipped in scratch memory
            if problem := self._problem_with(commit):
                raise PeerError(problem)

    def adopt(self, commit: Signed[Commit]) -> None:
        """Takes the outer step of a verified commit."""
        sums = list(map(self._blobs.read, commit.body.sums))  # all of them first, as the step cannot stop halfway
        self._bank_progress()
        if self.self_check.failure:
            raise self.self_check.failure
        with self.self_check.before_blaming():
            self.learning.advance(sums, total_steps(commit.body.contributions))
        self._commit, self._weights_hash = commit.id, commit.body.outcome.weights_hash
        self.self_check.expect(commit.body.outcome.state_hash)
        if commit.author == self._identity.peer_id:  # which may have no other check before it is final
            self.self_check.check_shared()

    def jump(self, link: Link, snapshot: Snapshot | None) -> None:
        """Sets the shared state to a snapshot of `link`, or else to the base model. The residual stays."""
        self._bank_progress()
        self._previewed, self._checked = {}, None
        try:
            self.learning.reset(self._blobs.mapped(snapshot.state) if snapshot and snapshot.state else None)
            self._settle_at(link)
        except (DamageError, PatchError, PeerError):
            self._start_over()
            raise

    def snapshot(self) -> Snapshot:
        weights, state = map(self._blobs.put_written, (self.learning.write_weights, self.learning.write_state))
        self.self_check.check_shared()
        return Snapshot(commit=self._commit, weights=weights, state=state)

    def save(self) -> None:
        """Ends the round's training: the learner must be started again before another step."""
        self._bank_progress()
        self.learning.save(Bookmark(commit=self._commit, ledger=self.ledger, tally=self.tally))
        self._note_unsaved(False)

    def restore(self) -> str:
        """Resumes from the checkpoint and the ledger, as far as they are whole. Returns the commit that it names."""
        try:
            bookmark = self.learning.restore()
        except DamageError:
            self._folder.damage.append(self._folder.checkpoint_file.name)
            bookmark = None
        if bookmark:
            self.ledger, self.tally = bookmark.ledger, bookmark.tally
        self.self_check.resets.extend(self.learning.repair())
        latest = self._folder.record("ledger", Ledger)
        if latest and latest.recorded > self.ledger.recorded:
            # What the gate lets through of the saved residual went out with a later contribution, and must not again.
            self.learning.start_round()
            self.learning.send()
            self.ledger, self.tally = latest, Tally()
        return bookmark.commit if bookmark else self._run.id

    def resume_at(self, link: Link | None) -> bool:
        """Follows `restore`. Without the commit that the checkpoint names, it goes back to the base model."""
        with suppress(PeerError):
            if link and link.commit:
                self._settle_at(link)
                return True
        self._start_over()
        return False

    def _problem_with(self, commit: Commit) -> str | None:
        ours, theirs = self.preview(commit.sums, total_steps(commit.contributions)), commit.outcome
        if (ours.weights_hash, ours.state_hash) != (theirs.weights_hash, theirs.state_hash):
            return "its hashes differ from those that this trainer computed"
        if ours.patch != theirs.patch:  # rollout nodes would be left behind for good
            return "its patch is not the one that leads to its weights"
        return None if theirs.changed == ours.changed else "its count of changed weights is wrong"

    def _settle_at(self, link: Link) -> None:
        if link.commit and self.learning.hashes() != (link.weights_hash, link.commit.body.outcome.state_hash):
            raise PeerError("it does not have the commit's hashes")
        self._commit, self._weights_hash = link.id, link.weights_hash
        self.self_check.replaced(link.commit.body.outcome.state_hash if link.commit else None)

    def _start_over(self) -> None:
        self.learning.reset(None)
        self._commit, self._weights_hash = self._run.id, self._run.body.weights_hash
        self.self_check.replaced(None)

    def _bank_progress(self) -> None:
        """Adds the round's steps to the residual. They are measured from `theta`, so a corrupt one loses them."""
        if self._has_progress:
            self._has_progress = False
            try:
                self.self_check.check_all()
            except CorruptStateError:
                self.tally = Tally()
            else:
                self.learning.bank()

    def _note_unsaved(self, is_unsaved: bool) -> None:
        if is_unsaved != self.is_unsaved:
            self._folder.set_note(_UNSAVED_NOTE, str(int(is_unsaved)))
            self.is_unsaved = is_unsaved
