"""The shared state's place in the chain, and a round's arithmetic on it: sums, their checks and the outer step."""

import threading
from collections.abc import Sequence

from pulse_node.self_check import SelfCheck
from pulse_swarm.errors import DamageError, PatchError, PeerError
from pulse_swarm.loco.outer_optimizer import OuterOptimizer, Shift
from pulse_swarm.loco.shards import blaming
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef, ConfigRef, Manifest
from pulse_swarm.protocol.messages import Attestation, Commit, Outcome, Snapshot, config_of, stale_steps_in, steps_in
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.blobs import Blobs

Sums = tuple[BlobRef, ...]
Steps = tuple[int, ...]
"""The inner steps of each contribution."""


class OuterState:
    """Reduces, checks and previews on the exchange thread, beside the inner steps, which only read `theta` too.

    What changes `theta` runs on the compute thread, between two steps, and waits for the exchange thread's job.
    """

    def __init__(self, run: Signed[Manifest], blobs: Blobs, outer: OuterOptimizer, self_check: SelfCheck) -> None:
        self.commit, self._weights_hash = run.id, run.body.weights_hash
        self._run, self._blobs, self._outer, self._self_check = run, blobs, outer, self_check
        self._lock = threading.RLock()
        self._previewed: dict[tuple[str, Sums, Steps, int, ConfigRef | None], Outcome] = {}
        self._checked: object = None  # the last sums that passed

    def rate_of(self, config: ConfigRef | None) -> float:
        """Returns the learning rate that shards under a config are read with."""
        return config.learning_rate if config else self._run.body.settings.grpo.learning_rate

    def reduce(self, shard: int, parts: Sequence[BlobRef], steps: Steps, config: ConfigRef | None = None) -> BlobRef:
        """Sums the trainers' parts of a shard, and stores the sum."""
        with self._lock, self._self_check.before_blaming():
            return self._blobs.put(self._outer.reduce(shard, map(self._blobs.read, parts), steps, self.rate_of(config)))

    def preview(self, sums: Sums, steps: Steps, stale_steps: int = 0, config: ConfigRef | None = None) -> Outcome:
        """Returns where these sums lead, and stores the patch, so that a trainer serves it without a download."""
        with self._lock, self._self_check.before_blaming():
            if (key := (self.commit, sums, steps, stale_steps, config)) not in self._previewed:
                totals, rate = map(self._blobs.read, sums), self.rate_of(config)
                preview = self._outer.preview(totals, steps, self._weights_hash, stale_steps, rate)
                hashes = {"weights_hash": preview.weights_hash, "state_hash": preview.state_hash}
                outcome = Outcome(**hashes, patch=self._blobs.put(preview.patch), changed=preview.changed)
                self._previewed = {key: outcome}
            return self._previewed[key]

    def check_part(
        self, shard: int, part: BlobRef, steps: int, attestation: Attestation, config: ConfigRef | None = None
    ) -> None:
        with self._lock, self._self_check.before_blaming():
            self._outer.check_sum(shard, self._blobs.read(part), [steps], [attestation], self.rate_of(config))

    def check_sums(
        self, sums: Sums, steps: Steps, attestations: tuple[Signed[Attestation], ...], config: ConfigRef | None = None
    ) -> None:
        with self._lock, self._self_check.before_blaming():
            if self._checked != (key := (self.commit, sums, steps, attestations, config)):
                bodies, rate = [each.body for each in attestations], self.rate_of(config)
                for shard, total in enumerate(sums):
                    with blaming(shard):
                        self._outer.check_sum(shard, self._blobs.read(total), steps, bodies, rate)
                self._checked = key

    def check_own_state(self) -> None:
        with self._lock:
            self._self_check.check_shared()

    def verify(self, commit: Commit) -> None:
        """Raises `PeerError` if a commit does not follow from its sums, or `CorruptStateError` if this node errs."""
        with self._lock:
            parts = commit.contributions
            self.check_sums(commit.sums, steps_in(parts), commit.attestations, config_of(parts))
            if self._problem_with(commit):
                self._self_check.check_shared()
                self._previewed = {}  # a bit may have flipped in scratch memory
                if problem := self._problem_with(commit):
                    raise PeerError(problem)

    def apply(self, commit: Signed[Commit], shift: Shift | None) -> None:
        """Takes the outer step of a verified commit."""
        sums = list(map(self._blobs.read, commit.body.sums))  # all of them first, as the step cannot stop halfway
        with self._lock, self._self_check.before_blaming():
            if self._self_check.failure:
                raise self._self_check.failure
            parts = commit.body.contributions
            self._outer.apply(sums, steps_in(parts), shift, stale_steps_in(parts), self.rate_of(config_of(parts)))
            self.commit, self._weights_hash = commit.id, commit.body.outcome.weights_hash
            self._self_check.expect(commit.body.outcome.state_hash)

    def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        """Goes to a snapshot of `header`, or else to the base model. If that raises, it is at the base model."""
        with self._lock:
            self._previewed, self._checked = {}, None
            try:
                self._outer.load_snapshot(self._blobs.mapped(snapshot.state) if snapshot and snapshot.state else None)
                self.settle_at(header)
            except (DamageError, PatchError, PeerError):
                self.start_over()
                raise

    def snapshot(self) -> Snapshot:
        with self._lock:
            weights, state = map(self._blobs.put_written, (self._outer.write_weights, self._outer.write_snapshot))
            self._self_check.check_shared()
            return Snapshot(commit=self.commit, weights=weights, state=state)

    def settle_at(self, header: CommitHeader) -> None:
        """Takes what has just been loaded to be at a commit. Raises `PeerError` if it lacks that commit's hashes."""
        outcome, outer = header.commit and header.commit.body.outcome, self._outer
        if outcome and (outer.weights_hash(), outer.state_hash()) != (outcome.weights_hash, outcome.state_hash):
            raise PeerError("it does not have the commit's hashes")
        self.commit, self._weights_hash = header.id, header.weights_hash
        self._self_check.replaced(outcome.state_hash if outcome else None)

    def start_over(self) -> None:
        self._outer.load_snapshot(None)
        self.commit, self._weights_hash = self._run.id, self._run.body.weights_hash
        self._self_check.replaced(None)

    def _problem_with(self, commit: Commit) -> str | None:
        parts = commit.contributions
        ours, theirs = (
            self.preview(commit.sums, steps_in(parts), stale_steps_in(parts), config_of(parts)),
            commit.outcome,
        )
        if (ours.weights_hash, ours.state_hash) != (theirs.weights_hash, theirs.state_hash):
            return "its hashes differ from those that this trainer computed"
        if ours.patch != theirs.patch:  # rollout nodes would be left behind for good
            return "its patch is not the one that leads to its weights"
        return None if theirs.changed == ours.changed else "its count of changed weights is wrong"
