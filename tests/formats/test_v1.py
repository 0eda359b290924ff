"""What version 1 of each format looks like. Users have such files: never change or remake those under `v1`.

The run there is three real rounds of a very small model. Its keys were made for it, and guard nothing.
"""

import shutil
from pathlib import Path

import msgpack
import pytest
import torch
from safetensors.torch import load_file

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm import Replica, weights_hash
from pulse_swarm.config.draft import Draft
from pulse_swarm.loco.shards import decode_shard
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.loco.snapshot import read_state
from pulse_swarm.monitor.events import EventLog, EventReader
from pulse_swarm.monitor.trackers.tracking import Logged
from pulse_swarm.protocol import methods
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import RoundStats
from pulse_swarm.protocol.route import round_blobs
from pulse_swarm.protocol.sent_log import SentLog
from pulse_swarm.protocol.wire import decode, verify
from pulse_swarm.store.checkpoint import load_checkpoint
from pulse_swarm.store.export import Wanted, export
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import load_best, load_snapshots
from pulse_swarm.swarm.admin import Organiser, proof_of
from pulse_swarm.swarm.discovery import KnownPeers
from pulse_swarm.verify.sums import sketch_of
from support.runs import settings_with
from support.tensors import same_state
from support.trainers import trainer_in

V1 = Path(__file__).with_name("v1")


@pytest.fixture
def folder(tmp_path):
    with StateFolder.claim(shutil.copytree(V1 / "trainer", tmp_path / "trainer")) as claimed:
        yield claimed


def last_event(folder, kind):
    return [event for event in EventReader(folder.events_file).new_events() if event["event"] == kind][-1]


def test_the_weights_hash():
    assert (
        weights_hash(load_file(V1 / "old.safetensors"))
        == "4790562df42180097d37768cec83b61cf2ddca13f16d66c1d22f4a21550ad982"
    )
    assert (
        weights_hash({"several chunks": torch.arange(300_000)})
        == "a4d1fa90c911a502b48cdea4e741b95cd21863f9ddd7d0f15d1a44e7302e1d8f"
    )


@pytest.mark.parametrize("codec", ["compact", "fast"])
def test_a_patch(codec):
    weights = load_file(V1 / "old.safetensors")
    Replica(weights).apply((V1 / f"{codec}.patch").read_bytes())
    assert same_state(weights, load_file(V1 / "new.safetensors"))


@pytest.mark.parametrize("mode", ["packed", "exact", "dense"])
def test_a_shard(mode):
    indices, values = decode_shard((V1 / f"{mode}.shard").read_bytes(), torch.arange(-10, 10) / 8, mode)
    assert (indices.tolist(), values.tolist()) == ([0, 7, 19], [1, -300, 70000])


@pytest.mark.parametrize(
    ("file", "count"),
    [("messages.msgpack", 11), ("passing-on.msgpack", 5), ("guarded.msgpack", 15), ("reports.msgpack", 4)],
)
def test_every_request_and_reply(file, count):
    known = {method.name: method for method in vars(methods).values() if isinstance(method, methods.Method)}
    stored = msgpack.unpackb((V1 / file).read_bytes())
    assert len(stored) == count
    for name, request, reply in stored:
        for kind, data in ((known[name].request, request), (known[name].reply, reply)):
            written = msgpack.packb(decode(kind, data).model_dump(exclude_unset=True))
            assert msgpack.unpackb(written) == msgpack.unpackb(data, object_hook=lambda held: held.get("raw", held))


def test_the_reports_in_a_commit():
    reply = next(
        reply for name, _, reply in msgpack.unpackb((V1 / "reports.msgpack").read_bytes()) if name == "commits"
    )
    commit = decode(methods.Commits, reply).commits[0].body
    figures, (credit,) = RoundStats.of(commit), commit.contributions[0].body.report.credits
    assert (figures.changed, figures.phases, figures.metrics) == (7, (1, 2, 0.5, 0.5, 1), {"loss": -0.25})
    assert (credit.fate, credit.samples, credit.reason) == ("stale", 8, "old")


def test_how_far_a_tracker_has_got():
    assert verify(Logged, (V1 / "logged-tensorboard").read_bytes()).body.scores_from == 163


def test_the_run_file_still_describes_its_run(folder):
    draft = Draft.read(V1 / "run.toml")
    create_or_resume_run(draft.path, folder, EventLog(None))
    begun = folder.run().body.settings
    assert (draft.file.swarm.local_momentum, begun.swarm.local_momentum) == (True, False)
    assert draft.file.keeping_defaults_of(begun).settings() == begun


def test_a_run_with_reward_code_and_a_best_round(tmp_path):
    """Its model is not kept."""
    with StateFolder.claim(shutil.copytree(V1 / "own-code" / "trainer", tmp_path / "trainer")) as folder:
        manifest, draft = folder.run().body, Draft.read(V1 / "own-code" / "run.toml")
        settings = draft.file.keeping_defaults_of(manifest.settings).settings()
        assert (manifest.settings, manifest.code_hash) == (settings, folder.note("consent"))
        assert (folder.code_folder(manifest) / "rewards.py").read_bytes() == draft.code["rewards.py"]
        assert folder.blobs.read(manifest.data) == draft.rows.content().read()
        assert (load_best(folder)["best"].evaluation.score, len(load_best(folder)["best"].patches)) == (0.75, 2)


def test_a_state_folder_keeps_its_key_and_exports_its_model(folder, tmp_path):
    assert folder.key().peer_id == last_event(folder, "listening")["peer_id"]
    assert export(folder, tmp_path / "model", Wanted(), lambda *_: None).header.round == 3
    exported = load_file(tmp_path / "model" / "model.safetensors")
    assert weights_hash(exported) == last_event(folder, "finished")["weights_hash"]


def test_a_trainer_replays_its_commits_and_restores_its_checkpoint(folder):
    run = folder.run()
    trainer = trainer_in(folder)
    chain = Chain(run)
    head = folder.load_head(chain)
    for commit in chain.commits():
        assert trainer.reduce(0, [c.body.shards[0] for c in commit.body.contributions]) in folder.blobs
        trainer.verify(commit.body)
        trainer.adopt(commit)

    checkpoint = load_checkpoint(folder.checkpoint_file)
    assert trainer.restore() == head.id
    assert trainer.resume_at(head)
    assert checkpoint.residual.any()
    assert checkpoint.adam
    assert [chain.includes(head, entry.contribution) for entry in trainer.sent_log.entries] == [True] * 3
    trainer.jump(chain.root, None)
    trainer.open_round(chain)  # takes the later two back by their receipts
    assert [entry.returned for entry in trainer.sent_log.entries] == [False, True, True]


def test_a_run_that_is_not_guarded_stays_open_to_its_trainers(folder):
    folder.load_head(chain := Chain(folder.run()))
    assert (chain.run.body.settings.open, chain.orders.may_train(folder.key().peer_id)) == (False, True)


def test_a_guarded_folder_with_its_orders_and_its_invite():
    """Its one commit is witnessed, has a trainer that was then banned, and was then undone by a rollback."""
    folder = StateFolder(V1 / "guarded")
    chain = Chain(folder.run())
    assert folder.load_head(chain) is chain.root
    orders, (commit,) = chain.orders, chain.commits()
    assert (orders.state, orders.epoch, len(orders.admitted), len(orders.banned)) == ("paused", 4, 1, 1)
    assert (len(commit.body.attestations), folder.record("ledger", SentLog).epoch, list(folder.damage)) == (2, 4, [])
    invite = Organiser(folder).invite(orders)
    assert (invite, proof_of(invite, "peer")[:16], orders.digest[:16]) == (
        "8BtHVS6LYii4b9sR8GugCq",
        "1b50d8e397f2bb46",
        "e51f7b1db2ac472d",
    )


def test_a_snapshot_and_state_hash_with_local_momentum():
    shared = SharedState({"w": (torch.arange(-10, 10) / 8).bfloat16()}, settings_with(local_momentum=True, shards=2))
    read_state((V1 / "local-momentum.snapshot").read_bytes(), shared.theta, shared.momentum)
    assert (shared.theta[3], shared.state_hash()[:16]) == (0.5, "99f34a040cad84cb")


def test_the_mark_of_a_shard():
    entries = decode_shard((V1 / "packed.shard").read_bytes(), torch.arange(-10, 10) / 8, "packed")
    assert sketch_of(entries, "0123456789abcdef" * 4) == (1519206929, -366235068, 1472862826, -701557236)


def test_a_pruned_folder_with_its_records_and_snapshot(tmp_path):
    """`pruned` is laid over `trainer`, whose patches and sums are then deleted."""
    path = shutil.copytree(V1 / "pruned", shutil.copytree(V1 / "trainer", tmp_path / "trainer"), dirs_exist_ok=True)
    with StateFolder.claim(path) as folder:
        chain = Chain(folder.run())
        head = folder.load_head(chain)
        for header in chain.between(chain.root, head):
            for blob in round_blobs("trainer", header):
                folder.blobs.delete(blob.hash)
        assert export(folder, tmp_path / "model", Wanted(), lambda *_: None).header.weights_hash == head.weights_hash
        trainer = trainer_in(folder)
        trainer.jump(head, *load_snapshots(folder))  # which checks both hashes
        assert trainer.restore() == head.id
        assert (folder.record("ledger", SentLog).recorded, trainer.sent_log.recorded) == (3, 3)
        (status,) = folder.record("peers", KnownPeers).statuses
        assert (status.body.addresses, status.body.snapshots) == (("/ip4/127.0.0.1/tcp/1",), (*load_snapshots(folder),))
        assert not folder.damage
