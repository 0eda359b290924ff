"""Settings and signed messages for tests that need no model."""

from blake3 import blake3

from pulse_swarm.config.settings import Settings
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import BlobRef, Manifest
from pulse_swarm.protocol.messages import Attestation, Commit, Contribution, Outcome, Timing
from pulse_swarm.protocol.validation import challenge_of
from pulse_swarm.protocol.wire import sign

_KEYS = {}  # of the authors of contributions


def settings_with(base=None, **changes):
    """Finds each setting's section by its name."""
    table = (base := base or Settings()).model_dump()
    derived = {"outer_momentum", "outer_learning_rate", "critical_trainers"} - base.swarm.model_fields_set
    for name, value in changes.items():
        next(part for part in (table, table["task"], table["grpo"], table["swarm"]) if name in part)[name] = value
    table["swarm"] = {name: value for name, value in table["swarm"].items() if name not in derived - changes.keys()}
    return Settings.model_validate(table)


def digest(*parts):
    return blake3(repr(parts).encode()).hexdigest()


def identity(name):
    return Identity(bytes.fromhex(digest(name)))


def blob(*parts):
    return BlobRef(hash=digest(*parts), size=1)


def manifest(**changes):
    body = Manifest(
        settings=settings_with(**{"shards": 3, "inner_steps": 4, **changes}),
        model_name="test",
        model_files={"model.safetensors": blob("model")},
        parameters=1000,
        weights_hash=digest("base"),
        data=blob("data"),
    )
    return sign(identity("organiser"), body)


def contribution(run, author, parent, /, **changes):
    fields = {
        "run": run.id,
        "parent": parent.id,
        "steps": run.body.settings.swarm.inner_steps,
        "shards": [blob(author.peer_id, parent.id, shard) for shard in range(run.body.settings.swarm.shards)],
        "pace_seconds": 10.0,
        "samples": 8,
        "mean_reward": 0.5,
    }
    _KEYS[author.peer_id] = author
    return sign(author, Contribution(**fields | changes))


def commit(run, author, parent, /, contributions=None, **changes):
    contributions = contributions or [contribution(run, author, parent)]
    seed = [c.id for c in contributions]
    sums = [blob(seed, shard) for shard in range(run.body.settings.swarm.shards)]
    fields = {
        "run": run.id,
        "parent": parent.id,
        "epoch": parent.epoch,
        "round": parent.round + 1,
        "contributions": sorted(contributions, key=lambda c: c.author),
        "sums": contributions[0].body.shards if len(contributions) == 1 else sums,
        "outcome": Outcome(weights_hash=digest(seed), state_hash=digest(seed, "state"), patch=blob(seed), changed=0),
        "timing": Timing(seconds=0, exchange_seconds=0),
    }
    fields |= changes
    if "attestations" not in changes and len(contributions) > 1:
        fields["attestations"] = [
            blank_attestation(_KEYS[c.author], c, fields["sums"]) for c in fields["contributions"]
        ]
    return sign(author, Commit(**fields))


def blank_attestation(author, part, sums):
    """Is well formed, so the chain takes it. Only a trainer that has the sums could tell that it is false."""
    body = Attestation(contribution=part.id, challenge=challenge_of(sums), sketches=[(0, 0, 0, 0)] * len(sums))
    return sign(author, body)
