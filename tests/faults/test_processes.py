"""Real processes on loopback: killed, frozen, restarted, damaged and relayed."""

import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from pulse_swarm import weights_hash
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.route import SNAPSHOT_ROUNDS
from pulse_swarm.store.checkpoint import CheckpointFile
from pulse_swarm.store.export import Wanted, export
from pulse_swarm.store.folder import StateFolder
from support.processes import ENDLESS, assert_agree, events_in, hashes_in, run

QUICK = {"rounds": ENDLESS, "grace_seconds": 6.0, "prompts_per_step": 4, "num_generations": 8, "inner_steps": 2}


def clock_off_by(seconds, folder):
    """Environment variables under which Python's wall clock is wrong."""
    (folder / "sitecustomize.py").write_text(
        "import time\n"
        "real, real_ns = time.time, time.time_ns\n"
        f"time.time, time.time_ns = lambda: real() + {seconds}, lambda: real_ns() + {seconds} * 10**9\n"
    )
    return {"PYTHONPATH": str(folder)}


def test_a_swarm_that_decodes_many_tokens_survives_a_fork_and_a_crash(swarm):
    swarm.write_run(**QUICK | {"grace_seconds": 4.0}, max_completion_length=12, held_out=0)
    bootstrap = swarm.bootstrap()
    loser, winner, rollout = (swarm.node(name, bootstrap.address) for name in ("trainer-1", "trainer-2", "rollout-1"))
    rollout.commit_with(loser, winner)
    step = loser.expect("step", lambda step: step["sampler"] == rollout.peer_id and step["audited"])
    assert step["ratio"] == pytest.approx(1, abs=0.2)
    assert rollout.expect("sampled")["tokens"] > 4 * rollout.expect("sampled")["samples"]

    for process in (bootstrap, winner):
        process.signal(signal.SIGSTOP)
    lost = rollout.commit_with(loser)
    loser.kill()
    rollout.signal(signal.SIGSTOP)  # or it would pass the lost rounds on
    for process in (winner, bootstrap):
        process.signal(signal.SIGCONT)
    bootstrap.expect("final", lambda event: event["round"] > lost["round"])

    restarted = swarm.node("trainer-1", bootstrap.address)
    rollout.signal(signal.SIGCONT)
    assert rollout.expect("fork")["round"] < lost["round"]
    restarted.expect("unsaved")
    together = rollout.commit_with(restarted, winner)
    for node in (restarted, winner):
        node.expect("synced", lambda event: event["commit"] == together["commit"])
    assert not any(node.events("rejected") for node in (restarted, winner, rollout))


@pytest.mark.slow
def test_nodes_that_accept_no_connection_train_through_the_relay_whatever_befalls_the_daemons(swarm):
    swarm.write_run(**QUICK)
    bootstrap = swarm.bootstrap()
    first = swarm.node("trainer-1", bootstrap.address, "--listen", "none")
    second = swarm.node("trainer-2", bootstrap.address, "--listen", "none", variables=clock_off_by(-600, swarm.folder))
    rollout = swarm.node("rollout-1", bootstrap.address, "--listen", "none")
    first.commit_with(first, second)
    second.expect("step", lambda step: step["sampler"] == rollout.peer_id)
    assert first.expect("listening")["address"] is None
    assert first.expect("route", lambda route: route["peer_id"] == second.peer_id)["relayed"]
    assert "10 min behind" in second.expect("warning")["text"]

    for process in (first, bootstrap):
        process.daemon.kill()
        process.expect("warning", lambda warning: "daemon ended" in warning["text"])
        rollout.commit_with(first, second)
    for process in (first, second, rollout, bootstrap):
        process.interrupt()
        assert process.events("rejected") == []


@pytest.mark.slow
def test_the_rest_go_on_past_a_frozen_trainer_a_hung_bootstrap_and_a_dead_one(swarm):
    swarm.write_run(**QUICK)
    bootstrap = swarm.bootstrap()
    steady, frozen = (swarm.node(f"trainer-{number}", bootstrap.address) for number in (1, 2))
    helper = swarm.bootstrap("helper", helping=bootstrap.address)
    steady.commit_with(steady, frozen)

    frozen.signal(signal.SIGSTOP)
    steady.commit_with(steady)
    assert "from trainer-2" in "".join(event["reason"] for event in steady.events("waiting"))
    frozen.signal(signal.SIGCONT)
    steady.commit_with(steady, frozen)

    helper.expect("inviting")
    bootstrap.signal(signal.SIGSTOP)
    late = swarm.node("rollout-1", bootstrap.address, "--bootstrap", helper.address)
    late.commit_with(steady, frozen)

    for process in (bootstrap, helper, frozen):
        process.kill()
    restarted = swarm.node("trainer-2", bootstrap.address)  # it has only its memory of the other to go by
    late.commit_with(steady, restarted)

    (bootstrap.folder / "port").unlink()
    moved = swarm.bootstrap()
    assert moved.address != bootstrap.address
    latest = max(hashes_in(steady.folder))
    moved.expect("mirrored", lambda event: event["round"] > latest)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-len(content) // 3] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
def test_a_pruned_run_survives_a_blackout_and_damage_and_takes_in_latecomers(swarm):
    swarm.write_run(**QUICK, eval_every=SNAPSHOT_ROUNDS)  # so the best round costs the same disk, whichever it is
    bootstrap = swarm.bootstrap("bootstrap", "--max-disk", "4MB")
    address = bootstrap.address
    trainer, rollout = swarm.node("trainer-1", address), swarm.node("rollout-1", address)
    rollout.reach(3 * SNAPSHOT_ROUNDS + 2)
    history = bootstrap.state()["history"]
    for process in (bootstrap, trainer, rollout):
        process.signal(signal.SIGKILL)
    for process in (bootstrap, trainer, rollout):
        process.popen.wait()
    before = hashes_in(trainer.folder)

    folder = StateFolder(trainer.folder)
    chain = Chain(folder.run())
    head = folder.load_head(chain)
    assert chain.ancestor_at(head, 1).commit.body.outcome.patch not in folder.blobs
    model = folder.run().body.model_files["model.safetensors"]
    for node in (bootstrap, rollout):
        flip_a_bit(node.folder / "blobs" / model.hash)
    flip_a_bit(trainer.folder / "commits" / chain.ancestor_at(head, 5).id)
    flip_a_bit(rollout.folder / "snapshots")
    trainer.folder.joinpath("trainer.safetensors").write_bytes(b"the stump of a checkpoint")
    (trainer.folder / "blobs" / ".partial-0123").write_bytes(b"half")

    rollout, trainer = swarm.node("rollout-1", address), swarm.node("trainer-1", address)
    late = swarm.node("trainer-2", address)
    bootstrap = swarm.bootstrap("bootstrap", "--max-disk", "4MB")
    together = rollout.commit_with(trainer, late)
    assert late.expect("fetched", lambda event: event["what"] == "snapshot")["round"] >= 2 * SNAPSHOT_ROUNDS
    assert bootstrap.state()["history"][: len(history)] == history
    assert before[history[-1]["round"]] == chain[history[-1]["commit"]].weights_hash
    for node, name in ((bootstrap, f"blobs/{model.hash}"), (rollout, "snapshots"), (trainer, "trainer.safetensors")):
        node.expect("damaged", lambda event, name=name: event["file"] == name)

    bootstrap.expect("mirrored", lambda event: event["round"] >= together["round"])
    bootstrap.signal(signal.SIGSTOP)  # before the export, since what that reads is held beyond the limit
    assert sum(path.stat().st_size for path in bootstrap.folder.rglob("*") if path.is_file()) < 4e6
    bootstrap.signal(signal.SIGCONT)
    exported = run("pulse-swarm", "export", "--bootstrap", address, "--out", swarm.folder / "export")
    assert exported.stderr == ""
    for process in (trainer, late, rollout, bootstrap):
        process.interrupt()
        assert process.events("rejected") == []
    assert weights_hash(load_file(swarm.folder / "export" / "model.safetensors")) in exported.stdout
    assert_agree(trainer, rollout)
    for node in (trainer, rollout):
        head = export(StateFolder(node.folder), node.folder / "export", Wanted(), lambda *_: None).header
        assert weights_hash(load_file(node.folder / "export" / "model.safetensors")) == head.weights_hash


@pytest.mark.slow
def test_a_full_disk_is_named_and_harms_nothing(swarm):
    """The small disk is a tmpfs in a private mount namespace, so the folder is copied onto it and back."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    swarm.write_run(**QUICK)
    address = swarm.bootstrap().address
    trainer = swarm.node("trainer-1", address)
    trainer.reach(3)
    trainer.interrupt()
    (_, saved), kept = CheckpointFile(trainer.folder / "trainer.safetensors").load(), swarm.folder / "kept"
    buffer = saved["residual"][:]
    shutil.copytree(trainer.folder, kept)

    room = int(subprocess.check_output(["du", "-sk", kept]).split()[0]) + 400
    script = f"""mount -t tmpfs -o size={room}k none "$0" && cp -a "$0/../kept/." "$0" && "$@"
        status=$?; rm -r "$0/../kept"; cp -a "$0" "$0/../kept"; exit $status"""
    cramped = swarm.node(
        "trainer-1", address, "--skip-checks", wrapper=["unshare", "-Urm", "sh", "-c", script, trainer.folder]
    )
    cramped.finish(status=1)
    assert "No space left on device" in cramped.output
    assert "Nothing that was stored is harmed" in cramped.output
    shutil.rmtree(trainer.folder)
    kept.rename(trainer.folder)
    assert torch.equal(CheckpointFile(trainer.folder / "trainer.safetensors").load()[1]["residual"][:], buffer)

    before = hashes_in(trainer.folder)
    resumed = swarm.node("trainer-1", address)
    resumed.reach(max(before) + 2)
    assert before.items() <= hashes_in(trainer.folder).items()
    assert events_in(trainer.folder, "damaged") == events_in(trainer.folder, "fork") == []


@pytest.mark.slow
def test_a_trainer_that_outgrows_max_disk_saves_and_stops_and_resumes_with_more(swarm):
    swarm.write_run(**QUICK)
    address = swarm.bootstrap().address
    trainer = swarm.node("trainer-1", address, "--max-disk", "50MB")
    trainer.reach(3)
    (trainer.folder / "ballast").write_bytes(bytes(50_000_000))
    trainer.finish(status=1)
    assert "outgrown --max-disk" in trainer.output
    before = hashes_in(trainer.folder)
    saved_at = CheckpointFile(trainer.folder / "trainer.safetensors").load()[0].commit
    assert saved_at == trainer.events("synced")[-1]["commit"]

    swarm.node("trainer-1", address, "--max-disk", "100MB").reach(max(before) + 2)
    assert before.items() <= hashes_in(trainer.folder).items()
    assert events_in(trainer.folder, "damaged") == events_in(trainer.folder, "fork") == []
