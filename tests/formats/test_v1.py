"""What release 0.1.0 stored opens whole. Users have such files: never change or remake the archives under `v1`.

`make_v1.py` shows what they hold. Three are runs, named for their shards' mode. Their keys guard nothing.
"""

from importlib import import_module
from pathlib import Path

import msgpack
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_kernels.optimizer import decode_moments
from pulse_node.parts import Loader
from pulse_swarm import Replica, weights_hash
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.monitor.events import EventLog, EventReader
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import steps_in
from pulse_swarm.protocol.wire import Signable, Signed, encode, verify
from pulse_swarm.schema import Frozen
from pulse_swarm.store.export import Wanted, export
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import load_snapshots
from pulse_swarm.swarm.admin import Organiser
from support.policies import flatten
from support.tensors import same_state
from support.trainers import hashes_of, trainer_in

RUNS = "packed", "exact", "dense"
# A class may be renamed here. A tag may only be added.
TAGS = {
    "Attestation": "Witness",
    "BestRound": "BestRound",
    "Commit": "Commit",
    "Contribution": "Contribution",
    "Evaluation": "Evaluation",
    "Finality": "Finality",
    "KnownPeers": "Acquaintances",
    "Logged": "Logged",
    "Manifest": "Manifest",
    "Order": "Order",
    "Plan": "Plan",
    "SavedExamples": "SavedExamples",
    "SavedScores": "SavedScores",
    "SentLog": "Ledger",
    "ShardSum": "ShardSum",
    "SnapshotList": "SnapshotList",
    "Status": "Status",
}
SIGNED_FILES = {
    "manifest": "Manifest",
    "commits/*": "Commit",
    "orders/*": "Order",
    "snapshots": "SnapshotList",
    "best": "BestRound",
    "peers": "Acquaintances",
    "ledger": "Ledger",
    "logged-tensorboard": "Logged",
}


@pytest.fixture(scope="module")
def signable_kinds():
    for package in ("pulse_swarm", "pulse_node", "pulse_bootstrap"):
        root = Path(import_module(package).__file__).parent
        for path in root.rglob("*.py"):
            if "Signable" in path.read_text():
                import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    kinds = Signable.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind for kind in kinds if kind.__module__.startswith("pulse_")]


def head_of(folder):
    chain = Chain(folder.run())
    return chain, folder.load_head(chain)


def with_nested(value):
    """Yields a signed message, and all that it holds."""
    if isinstance(value, Signed):
        yield value
        yield from with_nested(value.body)
    elif isinstance(value, Frozen | tuple):
        for item in dict(value).values() if isinstance(value, Frozen) else value:
            yield from with_nested(item)


def lost(stored, written, place=""):
    """Yields where today's form of a message differs from the stored one. Readers ignore keys that they do not know."""
    if isinstance(stored, dict) and isinstance(written, dict):
        for key, value in stored.items():
            yield from lost(value, written[key], f"{place}.{key}") if key in written else [f"{place}.{key}"]
    elif isinstance(stored, list) and isinstance(written, list) and len(stored) == len(written):
        for pair in zip(stored, written, strict=True):
            yield from lost(*pair, place)
    elif stored != written:
        yield place


def test_every_kind_of_signed_message_keeps_a_tag_of_its_own(signable_kinds):
    assert {kind.__name__: kind.TAG for kind in signable_kinds} == TAGS | {"Voucher": "Voucher"}  # never stored
    assert len({kind.TAG for kind in signable_kinds}) == len(signable_kinds)


@pytest.mark.parametrize("run", RUNS)
def test_every_signed_file_verifies_and_loses_no_field(unpack, tmp_path, signable_kinds, run):
    unpack(run)
    kinds, seen, losses = {kind.TAG: kind for kind in signable_kinds}, set(), set()
    for pattern, tag in SIGNED_FILES.items():
        for path in tmp_path.glob(f"*/{pattern}"):
            for signed in with_nested(verify(kinds[tag], path.read_bytes())):
                seen.add(signed.body.TAG)
                stored = msgpack.unpackb(msgpack.unpackb(signed.raw)["body"])
                losses.update(lost(stored, msgpack.unpackb(encode(signed.body)), signed.body.TAG))
                assert stored.get("guarded", True) is True
    assert losses == {"Manifest.guarded"}  # which is true in every run, and so is not read
    assert run != "packed" or seen == {*SIGNED_FILES.values(), "Contribution", "Witness", "Status"}


@pytest.mark.parametrize("run", RUNS)
def test_every_folder_keeps_its_key_and_history_and_exports_its_last_round(unpack, tmp_path, run):
    reported = unpack(run)
    for name, peer in reported["peers"].items():
        with StateFolder.claim(tmp_path / name) as folder:
            chain, head = head_of(folder)
            hashes = [header.weights_hash for header in chain.ancestry(head)][::-1]
            assert (folder.key().peer_id, hashes) == (peer["peer_id"], reported["weights_hashes"][: peer["round"] + 1])
            export(folder, tmp_path / f"from-{name}", Wanted(), lambda *_: None)
            assert weights_hash(load_file(tmp_path / f"from-{name}" / "model.safetensors")) == hashes[-1]
            assert not folder.damage


@pytest.mark.parametrize("name", ["bootstrap", "trainer-a", "rollout"])
def test_the_best_round_exports(unpack, tmp_path, name):
    reported = unpack("packed")
    export(StateFolder(tmp_path / name), tmp_path / "best", Wanted(best=True), lambda *_: None)
    exported = weights_hash(load_file(tmp_path / "best" / "model.safetensors"))
    assert exported == reported["weights_hashes"][reported["exported"]["best"]] != reported["weights_hashes"][-1]


def test_the_orders_the_invite_and_the_consent_still_hold(unpack, tmp_path):
    reported = unpack("packed")
    folder, trainer = StateFolder(tmp_path / "bootstrap"), StateFolder(tmp_path / "trainer-a")
    chain, head = head_of(folder)
    orders = chain.orders
    actions = [order.body.action for order in orders.log]
    assert actions == ["admit", "admit", "admit", "pause", "rollback", "admit", "ban", "resume"]
    assert orders.admitted == {reported["peers"][name]["peer_id"] for name in ("bootstrap", "trainer-a", "trainer-b")}
    assert (orders.banned, orders.state, orders.epoch) == ({reported["banned"]}, "running", 5)
    assert (chain[orders.anchor].round, head.commit.body.epoch) == (3, 5)
    assert Organiser(folder).invite(orders) == reported["invite"]
    assert trainer.note("consent") == trainer.run().body.code_hash is not None


@pytest.mark.parametrize("run", RUNS)
def test_the_run_file_resumes_its_run(unpack, tmp_path, run):
    """The files rely on defaults that have changed since. Lost data is stored again."""
    unpack(run)
    with StateFolder.claim(tmp_path / "bootstrap") as folder:
        begun = folder.run()
        for blob in begun.body.trainer_files:
            folder.blobs.delete(blob.hash)
        create_or_resume_run(tmp_path / "run.toml", folder, EventLog(tmp_path / "log"))
        assert folder.run() == begun
        assert all(blob in folder.blobs for blob in begun.body.trainer_files)
    assert "warning" not in {event["event"] for event in EventReader(tmp_path / "log").new_events()}
    assert RunFile.load(tmp_path / "run.toml").settings() != begun.body.settings
    rules = begun.body.settings.swarm
    assert (rules.outer_learning_rate, rules.outer_momentum, rules.local_momentum) == (0.7, 0.9, run == "exact")
    assert (rules.critical_trainers, rules.most_steps, rules.overlap_above) == (1, rules.inner_steps, 1)
    assert begun.body.settings.grpo.anneal_below == 0


@pytest.fixture
def trainer_of(tmp_path):
    def start(folder):
        folder.code_folder(folder.run().body)
        trainers.append(trainer_in(folder))
        return trainers[-1]

    trainers = []
    yield start
    for trainer in trainers:
        trainer.parts.environment.close()


@pytest.mark.parametrize(("run", "start", "reduced"), [("packed", 20, 4), ("exact", 0, 4), ("dense", 0, 3)])
def test_a_trainer_replays_the_commits_and_reduces_to_their_sums(unpack, tmp_path, trainer_of, run, start, reduced):
    """The rounds up to `start` have been pruned. Only their authors keep contributions, and only the latest."""
    reported = unpack(run)
    with StateFolder.claim(tmp_path / "trainer-a") as folder:
        for path in tmp_path.glob("trainer-b/blobs/*"):
            folder.blobs.put_file(path)
        (chain, head), trainer, matches = head_of(folder), trainer_of(folder), 0
        first = chain.ancestor_at(head, start)
        trainer.jump(first, next((each for each in load_snapshots(folder) if each.commit == first.id), None))
        assert not start or first.commit.body.sums[0] not in folder.blobs
        for header in chain.between(first, head):
            commit = header.commit.body
            parts = list(zip(*(contribution.body.shards for contribution in commit.contributions), strict=True))
            if header.round > head.round - reduced:
                assert len(commit.attestations) == (2 if run == "packed" else 0)
                steps = steps_in(commit.contributions)
                assert tuple(trainer.shared.reduce(*shard, steps) for shard in enumerate(parts)) == commit.sums
                matches += 1
            trainer.shared.verify(commit)  # the attestations, both hashes, and the very bytes of the patch
            trainer.adopt(header.commit)
            assert hashes_of(trainer) == (reported["weights_hashes"][header.round], commit.outcome.state_hash)
        assert (matches, list(folder.damage)) == (reduced, [])


@pytest.mark.parametrize(("run", "rounds"), [("packed", [40, 20]), ("exact", [20])])
def test_the_snapshots_load(unpack, tmp_path, trainer_of, run, rounds):
    unpack(run)
    folder = StateFolder(tmp_path / "trainer-a")
    (chain, _), trainer, snapshots = head_of(folder), trainer_of(folder), load_snapshots(folder)
    assert [chain[snapshot.commit].round for snapshot in snapshots] == rounds
    for snapshot in snapshots:
        outcome = chain[snapshot.commit].commit.body.outcome
        trainer.jump(chain[snapshot.commit], snapshot)
        rollout = Loader().load_rollout(folder.run().body, folder, folder.model_folder(folder.run().body)).weights
        rollout.apply(folder.blobs.read(snapshot.weights), outcome.weights_hash)
        assert (*hashes_of(trainer), rollout.weights_hash()) == (
            outcome.weights_hash,
            outcome.state_hash,
            outcome.weights_hash,
        )


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_restores_whole(unpack, tmp_path, trainer_of, run):
    """A trainer that restores it and saves again writes the same, with Adam's moments rounded to a byte each."""
    unpack(run)
    folder = StateFolder(tmp_path / "trainer-a")

    def contents():
        with safe_open(folder.checkpoint_file, "pt") as file:
            metadata = msgpack.unpackb(bytes.fromhex(file.metadata()["bookmark"]))
        return metadata, {name: tensor.clone() for name, tensor in load_file(folder.checkpoint_file).items()}

    (_, head), trainer, (metadata, tensors) = head_of(folder), trainer_of(folder), contents()
    assert trainer.restore() == head.id
    assert trainer.resume_at(head)
    folder.checkpoint_file.unlink()
    trainer.save()
    assert not list(lost(metadata, contents()[0]))
    saved = contents()[1]
    assert all(
        torch.equal(saved[name], tensors[name].to(saved[name].dtype)) for name in ("theta", "momentum", "residual")
    )
    steps, means, squares = (
        flatten({name: tensor for name, tensor in tensors.items() if name.startswith(f"adam/{state}/")})
        for state in ("step", "exp_avg", "exp_avg_sq")
    )
    unit = trainer.parts.backend.adam.ratio_unit
    mean, root = decode_moments(saved["adam/ratios"], saved["adam/roots"], unit)
    assert {*steps.tolist()} == {saved["adam/steps"].item()}
    torch.testing.assert_close(root, squares.sqrt(), rtol=1 / 8, atol=5e-10)
    torch.testing.assert_close((mean / root)[root > 0], (means / squares.sqrt())[root > 0], rtol=0, atol=unit * 1.001)
    assert sum(tensor.nbytes for tensor in saved.values()) <= 14 * len(root) + 8  # and the count of steps
    filled = {name.rpartition("/")[0] or name for name, tensor in tensors.items() if tensor.any()}
    assert filled | {"residual"} == {"theta", "momentum", "residual", "adam/step", "adam/exp_avg", "adam/exp_avg_sq"}
    assert ("residual" in filled, trainer.pending.steps > 0) == (run != "dense", run == "packed")
    assert trainer.sent_log.entries and not folder.damage


@pytest.mark.parametrize("run", RUNS)
def test_work_that_a_fork_undoes_returns_to_the_error_buffer_from_its_local_copies(unpack, tmp_path, trainer_of, run):
    unpack(run)
    folder = StateFolder(tmp_path / "trainer-a")
    (chain, head), trainer = head_of(folder), trainer_of(folder)
    trainer.restore()
    before = trainer.parts.outer.state_dict()["residual"].clone()
    assert all(chain.includes(head, entry.contribution) for entry in trainer.sent_log.entries)
    trainer.jump(chain.root, None)
    trainer.open_round(chain)
    assert trainer.sent_log.entries[-1].returned
    assert not torch.equal(trainer.parts.outer.state_dict()["residual"], before)
    assert not folder.damage


def test_the_weights_hash(unpack, tmp_path):
    assert unpack("patches")["old"] == weights_hash(load_file(tmp_path / "old.safetensors"))


@pytest.mark.parametrize("name", ["compact", "fast", "tied"])
def test_a_patch_applies(unpack, tmp_path, name):
    unpack("patches")
    weights, wanted = (load_file(tmp_path / f"{which}.safetensors") for which in ("old", "new"))
    if name == "tied":
        weights["twin"], wanted["twin"] = weights["half"], wanted["half"]
    Replica(weights).apply((tmp_path / f"{name}.patch").read_bytes())
    assert same_state(weights, wanted)
