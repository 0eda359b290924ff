"""Whether a well-formed, signed message makes sense in its run. Each check raises `PeerError` with the reason."""

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.messages import Commit, Contribution, Manifest, Plan, RoundMessage, ShardSum, authors
from pulse_swarm.protocol.wire import Signed


def check_round_message(run: Signed[Manifest], message: RoundMessage) -> None:
    body, shards = message.body, run.body.settings.swarm.shards
    _require(body.run == run.id, f"a {type(body).__name__} of another run")
    match body:
        case Contribution():
            _require(body.steps <= run.body.settings.swarm.inner_steps, "a contribution of too many steps")
            _require(len(body.shards) == shards, "a contribution with the wrong number of shards")
        case Plan():
            _check_contributions(run, message.author, body)
            _require(len(body.owners) == shards, "a plan with the wrong number of shards")
            _require(set(body.owners) <= set(authors(body.contributions)), "a shard owner that does not contribute")
        case ShardSum():
            _require(body.shard < shards, "a sum of a shard that does not exist")


def check_commit(run: Signed[Manifest], commit: Signed[Commit], parent_epoch: int, parent_round: int) -> None:
    body, settings = commit.body, run.body.settings
    _require(body.run == run.id, "a commit of another run")
    _require((body.epoch, body.round) == (parent_epoch, parent_round + 1), "a commit that does not follow its parent")
    _require(body.round <= settings.rounds, "a commit after the run's last round")
    _require(len(body.sums) == settings.swarm.shards, "a commit with the wrong number of shards")
    _check_contributions(run, commit.author, body)


def _check_contributions(run: Signed[Manifest], proposer: str, body: Plan | Commit) -> None:
    contributors = authors(body.contributions)
    _require(list(contributors) == sorted(set(contributors)), "contributors that are repeated or out of order")
    _require(proposer in contributors, "a proposer that does not contribute")
    for contribution in body.contributions:
        check_round_message(run, contribution)
        _require(contribution.body.parent == body.parent, "a contribution to another round")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise PeerError(otherwise)
