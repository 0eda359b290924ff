"""The messages that peers sign."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pulse_swarm.protocol.identity import PeerId
from pulse_swarm.protocol.manifest import BlobRef, ConfigRef, Manifest
from pulse_swarm.protocol.reports import Metrics, Report
from pulse_swarm.protocol.wire import Signable, Signed
from pulse_swarm.schema import Count, Figure, Frozen, Hash, Label, Many, Seconds, stored_as

MAX_CONTRIBUTORS = 255
MAX_ADDRESSES = 4
MAX_ATTEMPT = 2**32
MAX_WANTED_ROUNDS = 256

Role = Literal["bootstrap", "trainer", "rollout"]
# Where a peer listens, as TCP multiaddrs. Others may or may not be able to get there.
Addresses = Annotated[Many[Label], Field(max_length=MAX_ADDRESSES)]
LinearSketch = tuple[Figure, Figure, Figure, Figure]
"""A random projection of a shard under a challenge. The sketch of a sum is the sum of its parts' sketches."""


Action = Literal["admit", "ban", "pause", "resume", "stop", "rollback", "recover", "amend"]


class Order(Signable):
    """A command to the whole run. It counts only if the organiser has signed it."""

    TAG = "Order"
    run: Hash
    number: Annotated[int, Field(ge=1, lt=2**32)]
    action: Action
    peer: PeerId | None = None
    anchor: Hash | None = None
    manifest: Manifest | None = None
    """An amendment's config. It holds for the rounds after the anchor."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        action = self.action
        needed = action in ("admit", "ban"), action in ("ban", "rollback", "recover", "amend"), action == "amend"
        if (bool(self.peer), bool(self.anchor), bool(self.manifest)) != needed:
            raise ValueError("its peer, anchor and manifest do not fit its action")
        return self


class Example(Frozen):
    """A held-out prompt, with the model's completion and its reward."""

    prompt: Label
    completion: Label
    reward: Figure


Examples = Annotated[Many[Example], Field(max_length=8)]


class Evaluation(Signable):
    """A round's score on the held-out prompts."""

    TAG = "Evaluation"
    round: Count
    commit: Hash
    score: Figure
    prompts: Count
    examples: Examples = ()
    """These are left out of whatever is signed, since statuses and commits reach strangers."""
    metrics: Metrics = Field(default_factory=dict)


class HeldOutExamples(Frozen):
    """Some held-out prompts with the model's answers at one commit. Only peers that may read the data get them."""

    commit: Hash
    examples: Examples


class BestRound(Signable):
    """The round with the best held-out score, and the patches from the base model, unless one was pruned too early."""

    TAG = "BestRound"
    evaluation: Evaluation
    patches: Annotated[tuple[BlobRef, ...], Field(fail_fast=True)] | None


class Contribution(Signable):
    """A trainer's pseudo-gradient. Only a child of `parent` may include it, so no chain can count it twice."""

    TAG = "Contribution"
    run: Hash
    parent: Hash
    steps: Annotated[int, Field(ge=1)]
    stale_steps: Count = 0
    """How many of them were taken before the trainer had `parent`: overlapped, or late for an earlier round."""
    shards: Many[BlobRef]
    pace_seconds: Seconds
    """How long this trainer takes for a whole round's steps."""
    samples: Count
    mean_reward: Figure
    evaluation: Evaluation | None = None
    """The trainer's latest evaluation, if no contribution has carried it yet. This is how scores enter the chain."""
    report: Report = Report()
    config: ConfigRef | None = None
    """All contributions of a plan or a commit name the same."""


Contributions = Annotated[Many[Signed[Contribution]], Field(min_length=1, max_length=MAX_CONTRIBUTORS)]


class Plan(Signable):
    """The plan of a round's all-reduce: which contributions are in it, and which trainer sums each shard."""

    TAG = "Plan"
    run: Hash
    parent: Hash
    attempt: Annotated[int, Field(ge=0, le=MAX_ATTEMPT)]
    contributions: Contributions
    owners: Many[PeerId]


class ShardSum(Signable):
    """An owner's result of the reduce-scatter: one shard, summed over a plan's contributions."""

    TAG = "ShardSum"
    run: Hash
    parent: Hash
    plan: Hash
    shard: Count
    blob: BlobRef


class Attestation(Signable):
    """A contributor's linear sketches of its own shards. With those of all contributors, anyone can check the sums."""

    TAG = "Witness"
    contribution: Hash
    challenge: Hash
    sketches: Annotated[Many[LinearSketch], stored_as("marks")]


class Outcome(Frozen):
    """The result of an outer step: its hashes, its patch, and how many BF16 weights that changes."""

    weights_hash: Hash
    state_hash: Hash
    patch: BlobRef
    changed: Count


class Timing(Frozen):
    """A round's duration by its proposer's clock, and the part of it from the plan to the commit."""

    seconds: Seconds
    exchange_seconds: Seconds


class Commit(Signable):
    """A finished round: its contributions, their sums and an attestation for each, and the outer step's result."""

    TAG = "Commit"
    run: Hash
    parent: Hash
    epoch: Count
    round: Count
    contributions: Contributions
    sums: Many[BlobRef]
    outcome: Outcome
    attestations: Annotated[Many[Signed[Attestation]], Field(max_length=MAX_CONTRIBUTORS), stored_as("witnesses")] = ()
    timing: Timing


class Position(Frozen):
    """A commit's id, with its round and its weights hash."""

    round: Count
    commit: Hash
    weights_hash: Hash


class Finality(Signable):
    """The organiser's declaration, made by `bootstrap`, that a commit is final: only a rollback can undo it."""

    TAG = "Finality"
    run: Hash
    epoch: Count
    position: Position
    bootstrap: PeerId
    halt: Count = 0
    """The number of the pause or stop that takes effect at this commit, if one does."""
    wanted_rounds: Annotated[Many[Count], Field(max_length=MAX_WANTED_ROUNDS)] = ()
    """The saved rounds that the bootstrap lacks, and that trainers therefore keep."""

    @property
    def rank(self) -> tuple[int, int, int, str]:
        """The sort key by which a finality replaces lower ones."""
        return self.epoch, self.position.round, self.halt, self.position.commit


class Snapshot(Frozen):
    """The run at one commit, as patches against the base model. The commit's hashes say whether it is right."""

    commit: Hash
    weights: BlobRef
    state: BlobRef | None = None
    """`theta` and momentum. Rollout nodes have no use for them."""


Snapshots = Annotated[Many[Snapshot], Field(max_length=4)]


class Status(Signable):
    """What a peer reports about itself in each heartbeat."""

    TAG = "Status"
    run: Hash
    serial: Count
    """Grows with each status, so that a late one cannot replace a newer one."""
    role: Role
    name: Label
    device: Label
    head: Position | None
    """None until it holds the base model."""
    activity: Label
    evaluation: Evaluation | None = None
    leaving: bool = False
    stored: Position | None = None
    """The best commit on its disk, if `head` is still on the way there."""
    snapshots: Snapshots = ()
    addresses: Addresses = ()
    pace_seconds: Seconds | None = None
    """How long a trainer takes for a whole round's steps."""
    trainers: Count = 0
    """How many live trainers it knows, itself included. A peer that knows fewer asks for its peer list."""
    orders: Hash | None = None
    """The digest of the orders that it obeys."""
    version: Label = ""
    reward_failures: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of a trainer's latest completions on which the reward functions failed, if that keeps happening."""
    skipped_steps: Count = 0
    """How many of a trainer's latest steps in a row it had to skip, because their gradient was not finite."""
    finality: Signed[Finality] | None = None
    """Its latest finality. It can supply the commits that lead there."""
    refused: Hash | None = None
    """The latest commit that it found to be wrong."""
    started: Count = 0
    """When the process began, by the clock of `serial`."""

    @property
    def best(self) -> Position | None:
        return self.stored or self.head


class Voucher(Signable):
    """A peer's word that a short-lived identity is its own user's, and may read what the peer may."""

    TAG = "Voucher"
    reader: PeerId


RoundMessage = Signed[Contribution | Plan | ShardSum]


def steps_in(contributions: Sequence[Signed[Contribution]]) -> tuple[int, ...]:
    return tuple(contribution.body.steps for contribution in contributions)


def stale_steps_in(contributions: Sequence[Signed[Contribution]]) -> int:
    return sum(contribution.body.stale_steps for contribution in contributions)


def config_of(contributions: Sequence[Signed[Contribution]]) -> ConfigRef | None:
    return contributions[0].body.config


def authors(contributions: Sequence[Signed[Contribution]]) -> tuple[str, ...]:
    return tuple(contribution.author for contribution in contributions)
