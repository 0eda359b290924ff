"""A trainer's tensors, and each operation on them. Every method runs on the worker's thread, and leaves them whole."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import torch

from pulse_swarm.errors import PeerError, UserError
from pulse_swarm.loco.residual import Residual
from pulse_swarm.loco.shards import sum_shards
from pulse_swarm.loco.shared import SharedState
from pulse_swarm.protocol.chain import Link
from pulse_swarm.protocol.ledger import Entry, Ledger
from pulse_swarm.protocol.messages import (
    BlobRef,
    Commit,
    Contribution,
    Evaluation,
    Example,
    Manifest,
    Outcome,
    total_steps,
)
from pulse_swarm.protocol.wire import Signed, sign
from pulse_swarm.rl.grpo import Loss
from pulse_swarm.rl.learner import Learner
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Completion, Group, SamplingJob
from pulse_swarm.rl.sampling import sample
from pulse_swarm.rl.task import Task
from pulse_swarm.run.data import parse_rows
from pulse_swarm.run.weights import load_base
from pulse_swarm.store.checkpoint import Bookmark, Checkpoint, Tally, damaged_checkpoint, save_checkpoint
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.presence import Profile

EXAMPLES_SHOWN = 4
# Training takes 20 bytes a parameter and the outer state 12 more. The rest is room for activations.
ROOMY_GPU_BYTES_PER_PARAMETER = 48


class Engine:
    def __init__(
        self, profile: Profile, run: Signed[Manifest], folder: StateFolder, model: Path, check_in: Callable[[], None]
    ) -> None:
        settings = run.body.settings
        self._identity = profile.identity
        self._run = run
        self._folder = folder
        self._blobs = folder.blobs
        self._check_in = check_in
        self.policy = Policy(model, torch.device(profile.device), trainable=True)
        home = _home_of_outer_state(self.policy.device, run.body.parameters)
        self._shared = SharedState(load_base(folder, run.body), settings, home)
        self._residual = Residual(self._shared.layout, settings, home)
        self._learner = Learner(self.policy, self._shared.layout, settings.grpo)
        rows = parse_rows(self._blobs.read(run.body.data), "the run's data")
        self.task = Task(model, rows, settings, self.policy.stop_tokens)
        prompts = [self.task.tokens(row) for row in rows]
        if problem := self.policy.problem_with(prompts, settings.grpo.max_completion_length):
            raise UserError(f"The run's data has {problem}. Its organiser must shorten the prompts or completions.")

        self.ledger = Ledger()
        self.tally = Tally()
        self._commit, self._weights_hash = run.id, run.body.weights_hash
        self._has_progress = False  # whether the learner is ahead of theta by something that the residual lacks
        self._previewed: dict[tuple[str, tuple[BlobRef, ...], int], Outcome] = {}

    def open_round(self, ledger: Ledger, moved: Sequence[Entry]) -> None:
        """Brings the residual in line with a reconciled ledger, and starts the learner from the shared weights."""
        self._bank_progress()
        for entry in moved:
            self._residual.add(map(self._blobs.read, entry.receipts), 1 if entry.returned else -1)
        self.ledger = ledger
        self._learner.start_from(self._shared.theta)

    def sample(self, job: SamplingJob) -> list[Completion]:
        return sample(self.policy, job, self._check_in)

    def step(self, groups: Sequence[Group], began: float) -> Loss:
        """`began` is when the trainer started to wait for these groups, on the monotonic clock."""
        loss = self._learner.step(groups, self._check_in)
        self._has_progress = True
        self.tally = self.tally.plus_step(time.monotonic() - began, [r for group in groups for r in group.rewards])
        return loss

    def evaluate(self, head: Link) -> Evaluation:
        rows, job = self.task.held_out, self.task.held_out_job()
        groups = self.task.score(rows, job, self.sample(job))
        spread = list(zip(rows, groups, strict=True))[:: max(1, len(rows) // EXAMPLES_SHOWN)][:EXAMPLES_SHOWN]
        examples = tuple(
            Example(prompt=row.prompt[:200], completion=self.task.text(g.completions[0])[:200], reward=g.rewards[0])
            for row, g in spread
        )
        score = fmean(reward for group in groups for reward in group.rewards)
        return Evaluation(round=head.round, commit=head.id, score=score, prompts=len(rows), examples=examples)

    def contribute(self, evaluation: Evaluation | None) -> Signed[Contribution]:
        tally, full_steps = self.tally, self._run.body.settings.swarm.inner_steps
        self._has_progress = False
        shards, receipts = zip(*self._residual.send(self._shared.theta, self._learner.master), strict=True)
        try:
            stored, kept = (tuple(map(self._blobs.put, blobs)) for blobs in (shards, receipts))
        except OSError:  # a full disk, say: what cannot be sent stays in the residual
            self._residual.add(receipts, 1)
            raise
        body = Contribution(
            run=self._run.id,
            parent=self._commit,
            steps=min(tally.steps, full_steps),
            shards=stored,
            pace_seconds=tally.seconds / tally.steps * full_steps,
            samples=tally.samples,
            mean_reward=tally.reward_sum / tally.samples,
            evaluation=evaluation,
        )
        contribution = sign(self._identity, body)
        self.ledger, self.tally = self.ledger.record(contribution, kept), Tally()
        return contribution

    def reduce(self, shard: int, parts: Sequence[BlobRef]) -> BlobRef:
        span, mode = self._shared.layout.shards[shard], self._run.body.settings.swarm.exchange
        return self._blobs.put(sum_shards(map(self._blobs.read, parts), self._shared.theta[span], mode))

    def preview(self, sums: tuple[BlobRef, ...], steps: int) -> Outcome:
        """Stores the patch too, so a trainer can serve it without ever downloading it."""
        key = (self._commit, sums, steps)
        if key not in self._previewed:
            preview = self._shared.preview(map(self._blobs.read, sums), steps, self._weights_hash)
            patch = self._blobs.put(preview.patch)
            self._previewed = {
                key: Outcome(weights_hash=preview.weights_hash, state_hash=preview.state_hash, patch=patch)
            }
        return self._previewed[key]

    def verify(self, commit: Commit) -> None:
        ours, theirs = self.preview(commit.sums, total_steps(commit.contributions)), commit.outcome
        if (ours.weights_hash, ours.state_hash) != (theirs.weights_hash, theirs.state_hash):
            raise PeerError("its hashes differ from those that this trainer computed")

    def adopt(self, commit: Signed[Commit]) -> None:
        """Takes the outer step of a verified commit."""
        self._bank_progress()
        self._shared.step(map(self._blobs.read, commit.body.sums), total_steps(commit.body.contributions))
        self._commit, self._weights_hash = commit.id, commit.body.outcome.weights_hash

    def rewind(self, link: Link, checkpoint: Checkpoint | None) -> None:
        """Sets the shared state to a checkpoint made at `link`, or else to the base model. The residual stays."""
        self._bank_progress()
        if checkpoint is None:
            self._shared.reset(self._shared.layout.flatten(load_base(self._folder, self._run.body)))
        else:
            self._shared.reset(checkpoint.theta, checkpoint.momentum)
        state_is_right = link.commit is None or self._shared.state_hash() == link.commit.body.outcome.state_hash
        if not state_is_right or self._shared.weights_hash() != link.weights_hash:
            raise damaged_checkpoint(self._folder.checkpoint_file)
        self._commit, self._weights_hash = link.id, link.weights_hash

    def restore(self, link: Link, checkpoint: Checkpoint) -> None:
        self.rewind(link, checkpoint)
        self._residual.values.copy_(checkpoint.residual)
        self._learner.restore_adam_state(checkpoint.adam)
        self.ledger, self.tally = checkpoint.bookmark.ledger, checkpoint.bookmark.tally

    def save(self) -> Bookmark:
        """Ends the round's training: the learner must be started again before another step."""
        self._bank_progress()
        bookmark = Bookmark(commit=self._commit, ledger=self.ledger, tally=self.tally)
        tensors = self._shared.theta, self._shared.momentum, self._residual.values, self._learner.adam_state()
        save_checkpoint(self._folder.checkpoint_file, Checkpoint(bookmark, *tensors))
        return bookmark

    def _bank_progress(self) -> None:
        if self._has_progress:
            self._residual.keep(self._shared.theta, self._learner.master)
            self._has_progress = False


def _home_of_outer_state(device: torch.device, parameters: int) -> torch.device:
    """A GPU that has no room to spare leaves `theta`, momentum and the residual in host memory. The bits are alike."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < ROOMY_GPU_BYTES_PER_PARAMETER * parameters:
        return torch.device("cpu")
    return device
