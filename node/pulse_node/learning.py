"""A trainer's model and tensors, and the arithmetic on them. It knows nothing of rounds or peers."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import IO

import torch
from torch import Tensor

from pulse_node.tuning import UNTUNED, Tuning
from pulse_swarm.data.rows import Row, parse_rows
from pulse_swarm.grading.grader import Grader
from pulse_swarm.loco import honesty
from pulse_swarm.loco.modes import gate_rule
from pulse_swarm.loco.residual import Residual, Sent, is_sane
from pulse_swarm.loco.shards import decode_shard, sum_shards
from pulse_swarm.loco.shared import Preview, SharedState
from pulse_swarm.loco.snapshot import read_state, write_state
from pulse_swarm.needs import Needs
from pulse_swarm.protocol.jobs import Completion, SamplingJob
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import Evaluation, Example, Manifest, Mark, Witness
from pulse_swarm.rl.grpo import Loss
from pulse_swarm.rl.inspection import Inspection, inspected_step, problem_with_form
from pulse_swarm.rl.learner import Learner
from pulse_swarm.rl.metrics import metrics_of
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import Group, rewards_in, scored
from pulse_swarm.rl.sampling import sample
from pulse_swarm.rl.task import Task
from pulse_swarm.run.weights import load_base, write_weights
from pulse_swarm.store.checkpoint import Bookmark, Checkpoint, load_checkpoint, save_checkpoint
from pulse_swarm.store.folder import CODE_FOLDER, StateFolder

EXAMPLES_SHOWN = 4


class Learning:
    def __init__(
        self,
        manifest: Manifest,
        folder: StateFolder,
        model: Path,
        device: str,
        check_in: Callable[[], None],
        tuning: Tuning = UNTUNED,
        variables: Collection[str] = (),
    ) -> None:
        """Runs the run's reward code, if any, with these environment variables. The caller has seen to consent."""
        settings = manifest.settings
        self._manifest = manifest
        self._folder = folder
        self._check_in = check_in
        self._mode, self._gate = settings.swarm.exchange, gate_rule(settings)
        code = folder.path / CODE_FOLDER if manifest.code_hash else None
        grader = Grader(settings.task, code, folder.rewards_log, check_in, variables)
        grader.start()
        budget = tuning.budget(Needs("trainer", manifest.parameters, settings), torch.device(device))
        self._policy = Policy(model, torch.device(device), trainable=True, bf16=tuning.bf16, budget=budget)
        home = tuning.home_of_outer_state(manifest.parameters, self._policy.device)
        self._shared = SharedState(load_base(folder, manifest), settings, home)
        self._residual = Residual(self._shared.layout, settings, home)
        self._momentum = self._residual.momentum if settings.swarm.local_momentum else self._shared.momentum
        self._learner = Learner(self._policy, self._shared.layout, settings.grpo)
        rows = parse_rows(folder.blobs.read(manifest.data))
        self.task = Task(model, rows, settings, self._policy.stop_tokens, grader)

    def close(self) -> None:
        self.task.grader.close()

    # The inner steps

    def start_round(self, rounds_done: int = 0) -> None:
        self._learner.start_from(self._shared.theta, rounds_done * self._manifest.settings.swarm.inner_steps)

    @property
    def rounds_kept(self) -> int:
        """The staleness up to which samples can be audited."""
        return self._shared.past.rounds_kept

    def problem_with(self, job: SamplingJob, completions: Sequence[Completion]) -> str | None:
        problem = problem_with_form(job, completions, self._policy.stop_tokens)
        return problem or self._policy.problem_with([completion.tokens for completion in completions], 0)

    def sample(self, job: SamplingJob) -> list[Completion]:
        self._learner.take_back()
        return sample(self._policy, job, self._check_in)

    def reload(self) -> None:
        """Sets the model's weights afresh from the master weights."""
        self._learner.reload()

    def is_sane(self) -> bool:
        """Whether the master weights are free of NaN and absurd values. Those in the Adam state get there in a step."""
        return is_sane(self._learner.master)

    def score(self, rows: Sequence[Row], job: SamplingJob, completions: Sequence[Completion]) -> list[Group]:
        """May run on any thread."""
        return self.task.score(rows, job, completions, self._learner.steps)

    def step(self, groups: Sequence[Group], inspection: Inspection | None) -> Loss:
        """Raises `AuditError`, and learns nothing, if the groups fail their inspection."""
        if inspection is None:
            return self._learner.step(groups, self._check_in)
        return inspected_step(self._learner, inspection, self._shared.past.weights, self._check_in)

    def evaluate(self, head: Link) -> tuple[Evaluation | None, list[Group]]:
        """Scores the held-out prompts. The score is the mean over the completions that have a reward, if any has."""
        rows, job = self.task.held_out, self.task.held_out_job()
        groups = self.score(rows, job, self.sample(job))
        if not (rewards := rewards_in(groups)):
            return None, groups
        spread = list(zip(rows, groups, strict=True))[:: max(1, len(rows) // EXAMPLES_SHOWN)][:EXAMPLES_SHOWN]
        reply = self.task.prompter.reply
        examples = tuple(
            Example(prompt=row.question[:200], completion=reply(row, group.completions[0].tokens)[:200], reward=reward)
            for row, group in spread
            for reward in scored(group.rewards[:1])
        )
        prompts = sum(bool(scored(group.rewards)) for group in groups)
        evaluation = Evaluation(
            round=head.round,
            commit=head.id,
            score=fmean(rewards),
            prompts=prompts,
            examples=examples,
            metrics=metrics_of(groups),
        )
        return evaluation, groups

    # The residual

    def bank(self) -> None:
        """Adds the steps taken since `start_round` to the residual."""
        self._residual.keep(self._shared.theta, self._learner.master)

    def send(self) -> list[Sent]:
        """As `bank`, and takes out what passes the gate."""
        return list(self._residual.send(self._shared.theta, self._learner.master))

    def add(self, receipts: Iterable[bytes], sign: int) -> None:
        self._residual.add(receipts, sign)

    def repair(self) -> list[str]:
        """Resets whatever of this trainer's own state is corrupt, and returns what that was."""
        return [*self._learner.repair(self._shared.theta), *self._residual.repair()]

    def forget(self) -> None:
        self._residual.values.zero_()
        self._residual.momentum.zero_()

    def marks(self, receipts: Iterable[bytes], challenge: str) -> tuple[Mark, ...]:
        """May run on any thread."""
        return tuple(honesty.mark_of(entries, challenge) for entries in self._residual.read(receipts))

    # The shared state

    def sum(self, shard: int, parts: Iterable[bytes]) -> bytes:
        return sum_shards(parts, self._theta(shard), self._mode, partial(honesty.check_part, rule=self._gate))

    def check_sum(self, shard: int, total: bytes, contributors: int, witnesses: Sequence[Witness]) -> None:
        """Raises `PeerError` if it is beyond what so many can send, or is not what the witnesses say, if any."""
        theta = self._theta(shard)
        entries = decode_shard(total, theta, self._mode)
        if contributors == 1:
            honesty.check_part(entries, theta, self._gate)
        else:
            honesty.check_bound(entries, theta, self._gate, contributors)
        if witnesses:
            honesty.check_marks(entries, witnesses[0].challenge, [witness.marks[shard] for witness in witnesses])

    def preview(self, sums: Iterable[bytes], steps: int, base_hash: str) -> Preview:
        return self._shared.preview(sums, steps, base_hash)

    def advance(self, sums: Iterable[bytes], steps: int) -> None:
        self._shared.step(sums, steps)

    def state_hash(self) -> str:
        return self._shared.state_hash()

    def hashes(self) -> tuple[str, str]:
        """Of the weights, and of the state."""
        return self._shared.weights_hash(), self._shared.state_hash()

    def reset(self, snapshot: bytes | None) -> None:
        self._shared.reset(self._flat_base())
        if snapshot is not None:
            read_state(snapshot, self._shared.theta, self._shared.momentum)

    def write_state(self, file: IO[bytes]) -> None:
        write_state(self._flat_base(), self._shared.theta, self._shared.momentum, file.write)

    def write_weights(self, file: IO[bytes]) -> None:
        write_weights(self._folder, self._manifest, self._shared.weights(), file)

    # All of it

    def save(self, bookmark: Bookmark) -> None:
        tensors = self._shared.theta, self._momentum, self._residual.values, self._learner.adam_state()
        save_checkpoint(self._folder.checkpoint_file, Checkpoint(bookmark, *tensors))

    def restore(self) -> Bookmark | None:
        """Raises `DamageError`, and changes nothing, if the checkpoint is not as it was written."""
        if not self._folder.checkpoint_file.exists():
            return None
        checkpoint = load_checkpoint(self._folder.checkpoint_file)
        self._shared.reset(checkpoint.theta)
        self._momentum.copy_(checkpoint.momentum)
        self._residual.values.copy_(checkpoint.residual)
        self._learner.restore_adam_state(checkpoint.adam)
        return checkpoint.bookmark

    def _theta(self, shard: int) -> Tensor:
        return self._shared.theta[self._shared.layout.shards[shard]].cpu()

    def _flat_base(self) -> Tensor:
        return self._shared.layout.flatten(load_base(self._folder, self._manifest))
