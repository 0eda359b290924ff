"""Checks that a well-formed, signed message is valid in its run. Each raises `PeerError` with the reason."""

from collections.abc import Sequence

from blake3 import blake3

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.manifest import BlobRef, Manifest
from pulse_swarm.protocol.messages import (
    Attestation,
    Commit,
    Contribution,
    Finality,
    Plan,
    RoundMessage,
    ShardSum,
    Snapshot,
    authors,
    config_of,
)
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.protocol.wire import Signed

# No honest blob is larger than this many bytes for each element that it covers, plus the headroom.
SHARD_BYTES, PATCH_BYTES, STATE_BYTES = 17, 3, 9
HEADROOM_BYTES = 1 << 20


def check_round_message(run: Signed[Manifest], message: RoundMessage) -> None:
    body, shards = message.body, run.body.settings.swarm.shards
    _require(body.run == run.id, f"a {type(body).__name__} of another run")
    match body:
        case Contribution():
            _require(
                body.stale_steps <= body.steps <= run.body.settings.swarm.most_steps, "a contribution of too many steps"
            )
            _require(len(body.shards) == shards, "a contribution with the wrong number of shards")
            _check_shards(run.body, body.shards)
        case Plan():
            _check_contributions(run, message.author, body)
            _require(len(body.owners) == shards, "a plan with the wrong number of shards")
            _require(set(body.owners) <= set(authors(body.contributions)), "a shard owner that does not contribute")
        case ShardSum():
            _require(body.shard < shards, "a sum of a shard that does not exist")
            _check_shards(run.body, [body.blob])


def check_commit(run: Signed[Manifest], commit: Signed[Commit], parent_epoch: int, parent_round: int) -> None:
    body, settings = commit.body, run.body.settings
    _require(body.run == run.id, "a commit of another run")
    _require(body.epoch >= parent_epoch and body.round == parent_round + 1, "a commit that does not follow its parent")
    _require(len(body.sums) == settings.swarm.shards, "a commit with the wrong number of shards")
    _check_shards(run.body, body.sums)
    _require(_fits(body.outcome.patch, PATCH_BYTES * run.body.parameters), "a patch larger than any honest one")
    _check_contributions(run, commit.author, body)
    if len(body.contributions) == 1:
        _require(body.sums == body.contributions[0].body.shards, "sums that are not the lone contribution")
    if body.attestations or needs_attestations(body.contributions):
        _require(len(body.attestations) == len(body.contributions), "sums that not every contributor has attested")
        challenge = challenge_of(body.sums)
        for attestation, contribution in zip(body.attestations, body.contributions, strict=True):
            check_attestation(attestation, contribution, challenge)


def check_authorised(run: Signed[Manifest], orders: OrderLog, commit: Signed[Commit]) -> None:
    """Checks a commit's epoch, config and signers against the orders, where no anchor or finality vouches for it."""
    _require(commit.body.run == run.id, "a commit of another run")
    _require(commit.body.epoch == orders.epoch, "a commit that a rollback has undone, or of an epoch that never began")
    _require(config_of(commit.body.contributions) == orders.config, "a commit under a config that does not hold")
    _require(commit.body.round <= orders.manifest.settings.rounds, "a commit after the run's last round")
    for trainer in (commit.author, *authors(commit.body.contributions)):
        if reason := orders.deny_reason(trainer, "trainer"):
            raise PeerError(f"a commit signed by {reason}")


def check_finality(run: Signed[Manifest], finality: Signed[Finality]) -> None:
    _require(finality.author == run.author, "a finality that the organiser did not sign")
    _require(finality.body.run == run.id, "a finality of another run")


def check_attestation(attestation: Signed[Attestation], contribution: Signed[Contribution], challenge: str) -> None:
    body = attestation.body
    about = attestation.author, body.contribution, body.challenge, len(body.sketches)
    wanted = contribution.author, contribution.id, challenge, len(contribution.body.shards)
    _require(about == wanted, "an attestation of another contribution or of other sums")


def check_snapshot(manifest: Manifest, snapshot: Snapshot) -> None:
    fits = _fits(snapshot.weights, PATCH_BYTES * manifest.parameters)
    fits &= snapshot.state is None or _fits(snapshot.state, STATE_BYTES * manifest.parameters)
    _require(fits, "a snapshot larger than any honest one")


def needs_attestations(contributions: Sequence[Signed[Contribution]]) -> bool:
    """Returns whether the sums must be attested. A lone contribution is its own sum."""
    return len(contributions) > 1


def challenge_of(sums: Sequence[BlobRef]) -> str:
    """Returns the challenge for the linear sketches. It follows from the sums, so no owner knows it in advance."""
    return blake3("".join(blob.hash for blob in sums).encode(), derive_key_context="pulse-swarm sums v1").hexdigest()


def _check_contributions(run: Signed[Manifest], proposer: str, body: Plan | Commit) -> None:
    contributors = authors(body.contributions)
    _require(list(contributors) == sorted(set(contributors)), "contributors that are repeated or out of order")
    _require(proposer in contributors, "a proposer that does not contribute")
    for contribution in body.contributions:
        check_round_message(run, contribution)
        _require(contribution.body.parent == body.parent, "a contribution to another round")
        _require(contribution.body.config == config_of(body.contributions), "contributions under different configs")


def _check_shards(manifest: Manifest, shards: Sequence[BlobRef]) -> None:
    most = SHARD_BYTES * manifest.parameters // manifest.settings.swarm.shards
    _require(all(_fits(shard, most) for shard in shards), "a shard larger than any honest one")


def _fits(blob: BlobRef, most_bytes: int) -> bool:
    return blob.size <= most_bytes + HEADROOM_BYTES


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise PeerError(otherwise)
