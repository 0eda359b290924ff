"""Swarms started by hand, as their users start them."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from pulse_swarm import weights_hash
from pulse_swarm.store.checkpoint import CheckpointFile
from support.processes import ENDLESS, assert_agree, events_in, hashes_in, overlapped_share, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("mode", "local_momentum"), [("exact", False), ("dense", True)])
def test_trainers_end_with_the_same_bits(swarm, mode, local_momentum):
    swarm.write_run(exchange=mode, local_momentum=local_momentum, rounds=4, min_trainers=3)
    address = swarm.bootstrap().address
    trainers = [swarm.node(f"trainer-{number}", address) for number in range(3)]
    for trainer in trainers:
        trainer.finish()
    first, *others = (CheckpointFile(trainer.folder / "trainer.safetensors").load()[1] for trainer in trainers)
    for other in others:
        assert torch.equal(other["theta"][:], first["theta"][:])
        assert torch.equal(other["momentum"][:], first["momentum"][:]) != local_momentum
    assert first["momentum"][:].any()
    assert [len(event["contributors"]) for event in trainers[0].events("synced")] == [0, 3, 3, 3, 3]


def test_nodes_in_bf16_and_fp32_share_a_run_that_learns(swarm):
    swarm.write_run(rounds=30, min_trainers=2)
    address = swarm.bootstrap().address
    rollout = swarm.node("rollout-1", address, "--dtype", "bfloat16")
    rollout.reach(0)
    trainers = [swarm.node(f"trainer-{dtype}", address, "--dtype", dtype) for dtype in ("bfloat16", "float32")]
    for node in (rollout, *trainers):
        node.finish()
        assert node.events("rejected") == []
    assert_agree(rollout, *trainers)
    assert all(any(step["sampler"] == rollout.peer_id for step in trainer.events("step")) for trainer in trainers)
    scores = {each["round"]: each["score"] for trainer in trainers for each in trainer.events("eval")}
    assert scores[30] > scores[0] + 0.5


def test_a_solved_task_stays_solved_with_stale_samples_and_overlap(swarm):
    swarm.write_run(rounds=50, inner_steps=8, overlap_above=0.0, max_steps_factor=1)
    address = swarm.bootstrap().address
    swarm.node("rollout-1", address).reach(0)
    (trainer := swarm.node("trainer-1", address)).finish()
    assert overlapped_share(trainer) > 0
    assert min(each["score"] for each in trainer.events("eval") if each["round"] >= 20) > 0.95


def test_latecomers_catch_up_and_the_run_outlives_its_first_trainer_and_bootstrap(swarm):
    swarm.write_run(rounds=ENDLESS)
    bootstrap = swarm.bootstrap()
    first = swarm.node("trainer-1", bootstrap.address)
    helper = swarm.bootstrap("helper", helping=bootstrap.address)
    first.reach(3)
    assert first.events("step")[0]["sampler"] == first.peer_id

    second, rollout = swarm.node("trainer-2", helper.address), swarm.node("rollout-1", helper.address)
    together = second.expect("synced", lambda event: len(event["contributors"]) == 2)
    assert together["round"] > 3
    second.expect("step", lambda event: event["sampler"] == rollout.peer_id)

    first.reach(together["round"])
    first.kill()
    bootstrap.kill()
    alone = second.expect("synced", lambda event: event["contributors"] == [second.peer_id])
    rollout.reach(alone["round"] + 2)
    for process in (second, rollout, helper):
        process.interrupt()
    assert_agree(second, rollout)
    assert hashes_in(first.folder)[together["round"]] == together["weights_hash"]


def test_a_run_resumes_after_ctrl_c_and_after_a_crash(swarm):
    swarm.write_run(rounds=ENDLESS)
    bootstrap = swarm.bootstrap()
    address = bootstrap.address
    trainer = swarm.node("trainer-1", address)
    trainer.reach(5)
    bootstrap.interrupt()
    trainer.interrupt()
    metadata, saved = CheckpointFile(trainer.folder / "trainer.safetensors").load()
    assert saved["residual"][:].any()
    assert saved["adam/roots"][:].any()

    resumed = swarm.node("trainer-1", address)
    assert "bootstrap" in resumed.expect("waiting")["reason"]
    assert (swarm.bootstrap().address, resumed.peer_id) == (address, trainer.peer_id)
    assert resumed.expect("synced")["commit"] == metadata.commit
    resumed.reach(resumed.expect("synced")["round"] + 10)
    resumed.kill()

    before = hashes_in(trainer.folder)
    recovered = swarm.node("trainer-1", address)
    recovered.reach(max(before) + 2)
    recovered.interrupt()
    assert before.items() <= hashes_in(trainer.folder).items()
    assert events_in(trainer.folder, "fork") == events_in(trainer.folder, "rejected") == []


def test_nodes_leave_a_history_for_one_with_more_work(swarm):
    """Two copies of one bootstrap stand in for the two sides of a partition."""
    swarm.write_run(rounds=ENDLESS)
    east = swarm.bootstrap("east")
    assert east.address
    shutil.copytree(east.folder, swarm.folder / "west")
    west = swarm.bootstrap("west")
    losers = [swarm.node("trainer-1", east.address), swarm.node("rollout-1", east.address)]
    winner = swarm.node("trainer-2", west.address)
    for node in losers[::-1]:
        node.reach(2)
    for process in (*losers, east):
        process.interrupt()
    lost = hashes_in(losers[0].folder)
    winner.reach(max(lost) + 2)

    winner.signal(signal.SIGSTOP)  # so that the others have a fixed head to reach
    rejoined = [swarm.node("trainer-1", west.address), swarm.node("rollout-1", west.address)]
    fork = rejoined[0].expect("fork")
    winner.signal(signal.SIGCONT)
    assert (fork["round"], fork["lost_rounds"] >= max(lost)) == (0, True)
    together = rejoined[0].expect("synced", lambda event: len(event["contributors"]) == 2)
    rejoined[1].reach(together["round"])
    winner.reach(together["round"])
    assert {hashes_in(node.folder)[together["round"]] for node in (*rejoined, winner)} == {together["weights_hash"]}
    assert hashes_in(losers[0].folder)[1] != lost[1]


def test_a_finished_run_can_still_be_joined_and_exported(swarm):
    created = run("pulse-swarm", "init", swarm.folder, "--tiny", "--open", "--rounds", 3)
    assert "pulse-bootstrap --run" in created.stdout
    bootstrap = swarm.bootstrap()
    trainer = swarm.node("trainer-1", bootstrap.address)
    trainer.finish()
    assert f"pulse-node --role trainer --bootstrap {bootstrap.address}\n" in bootstrap.output
    assert "round 3: held-out score" in trainer.output

    late = swarm.node("rollout-1", bootstrap.address)
    for number, source in enumerate([("--bootstrap", bootstrap.address), ("--state-dir", bootstrap.folder)]):
        out = swarm.folder / f"export-{number}"
        assert run("pulse-swarm", "export", *source, "--out", out).stderr == ""
        assert weights_hash(load_file(out / "model.safetensors")) == hashes_in(trainer.folder)[3]
    late.finish()
    assert hashes_in(late.folder) == hashes_in(trainer.folder)

    bootstrap.interrupt()
    path = swarm.folder / "run.toml"
    path.write_text(path.read_text().replace("rounds = 3", "rounds = 4"))
    changed = swarm.bootstrap()
    assert "rounds: 3 -> 4" in changed.expect("warning")["text"]
    assert changed.expect("joined")["rounds"] == 3
