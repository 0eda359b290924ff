"""What the organiser has seen is never lost: real processes that are cut off, restored, corrupted and duplicated."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress

import pytest

from support import bit_flips
from support.processes import ENDLESS, hashes_in, run, wait_until

pytestmark = pytest.mark.slow

QUICK = {"rounds": ENDLESS, "grace_seconds": 6.0, "prompts_per_step": 4, "num_generations": 8, "inner_steps": 2}


def exported(swarm, *flags):
    """Returns the round and the weights hash of an export, and all that the command printed."""
    out = swarm.folder / f"export-{time.monotonic_ns()}"
    result = run("pulse-swarm", "export", *flags, "--out", out)
    assert result.stderr == ""
    number, weights = re.search(r"Wrote round (\d+) .* hash is (\w+)", result.stdout).groups()
    return int(number), weights, result.stdout


def latest(process, kind="synced"):
    return process.events(kind)[-1]["round"]


@pytest.mark.parametrize("order", ["stop", "pause"])
def test_a_halted_run_keeps_its_model_when_a_trainer_that_went_on_alone_comes_back(swarm, order):
    swarm.write_run(**QUICK)
    bootstrap = swarm.bootstrap()
    steady, lone = (swarm.node(f"trainer-{number}", bootstrap.address) for number in (1, 2))
    steady.commit_with(steady, lone)
    lone.signal(signal.SIGSTOP)
    steady.reach(steady.commit_with(steady)["round"] + 2)
    said = bootstrap.order(order)
    number, weights, _ = exported(swarm, "--state-dir", bootstrap.folder)
    assert f"at round {number}, with weights hash {weights}" in said
    steady.finish() if order == "stop" else steady.interrupt()
    bootstrap.interrupt()

    lone.signal(signal.SIGCONT)
    lone.reach(2 * number + 10)
    assert "lost touch with the organiser's bootstrap" in lone.output
    final, _, remark = exported(swarm, "--state-dir", lone.folder)
    assert (final < number, "add --unconfirmed" in remark) == (True, True)
    assert "may yet be undone" in exported(swarm, "--state-dir", lone.folder, "--unconfirmed")[2]

    bootstrap = swarm.bootstrap()
    lone.expect("fork")
    if order == "stop":
        lone.finish()
        assert lone.expect("finished")["weights_hash"] == weights
    wait_until(lambda: lone.events("synced")[-1]["weights_hash"] == weights, "the final round")
    assert (bootstrap.state()["round"], bootstrap.state()["weights_hash"]) == (number, weights)
    for source in (("--bootstrap", bootstrap.address), ("--state-dir", lone.folder)):
        assert exported(swarm, *source)[:2] == (number, weights)


def test_a_bootstrap_that_was_away_fetches_the_best_round(swarm):
    swarm.write_run(rounds=ENDLESS, grace_seconds=6.0, held_out=4, num_generations_eval=1)  # soon a perfect score
    bootstrap = swarm.bootstrap("bootstrap", "--max-disk", "4MB")
    trainer = swarm.node("trainer-1", bootstrap.address)
    trainer.reach(2)
    bootstrap.interrupt()
    trainer.reach(77)
    bootstrap = swarm.bootstrap("bootstrap", "--max-disk", "4MB")
    bootstrap.expect("final", lambda event: event["round"] >= 77)
    bootstrap.order("pause")
    best = max(trainer.events("eval"), key=lambda event: (event["score"], -event["round"]))["round"]
    assert best < 60, "the best round has to be one that the bootstrap skips"
    arguments = "pulse-swarm", "export", "--best", "--state-dir", bootstrap.folder, "--out", swarm.folder / "best"
    printed = wait_until(lambda: (result := run(*arguments)).returncode == 0 and result.stdout, "the best round")
    assert f"round {best} " in printed
    assert hashes_in(trainer.folder)[best] in printed


@pytest.mark.parametrize("kind", ["the backup command", "keys and manifest"])
def test_a_restored_bootstrap_catches_up_before_it_admits_or_orders(swarm, kind):
    swarm.write_run(**QUICK, open=False)
    bootstrap = swarm.bootstrap()
    address, revoked = bootstrap.address, bootstrap.invite
    kept, early, late = (swarm.node(f"trainer-{number}", address, "--invite", revoked) for number in (1, 2, 3))
    kept.commit_with(kept, early, late)
    backup = swarm.folder / "backup"
    if kind == "the backup command":
        assert f"pulse-bootstrap --state-dir {backup}" in bootstrap.order("backup", "--out", backup)
        assert backup.stat().st_mode & 0o077 == 0
        assert "is a backup" in exported(swarm, "--state-dir", backup)[2]
    else:
        backup.mkdir()
        for name in ("identity.key", "organiser.key", "manifest"):
            shutil.copy(bootstrap.folder / name, backup)
    bootstrap.order("ban", early.peer_id)
    early.finish(status=1)
    kept.reach(kept.commit_with(kept, late)["round"] + 3)
    bootstrap.kill()
    for trainer in (kept, late):
        trainer.signal(signal.SIGSTOP)
    before = hashes_in(kept.folder)

    if kind == "the backup command":  # at a new address, where it has to find its nodes
        (backup / "port").unlink()
        restored = swarm.start("backup", "pulse-bootstrap", "--state-dir", backup, "--dashboard", "127.0.0.1:0")
        assert restored.address != address
    else:
        restored = swarm.bootstrap("backup", "--listen", address.partition("/p2p/")[0])
    stranger = swarm.node("trainer-4", restored.address, "--invite", revoked)
    stranger.expect("waiting", lambda event: "catching up" in event["reason"])
    assert "goes out when it has" in restored.order("ban", late.peer_id)
    assert "pulse-swarm recover" in restored.output
    assert restored.events("order") == restored.events("final") == []

    for trainer in (kept, late):
        trainer.signal(signal.SIGCONT)
    late.finish(status=1)
    restored.expect("caught_up")
    alone = kept.commit_with(kept)
    restored.expect("final", lambda event: event["round"] >= alone["round"])
    assert before.items() <= hashes_in(kept.folder).items()
    stranger.expect("warning", lambda event: "was replaced after a ban" in event["text"])
    assert stranger.events("synced") == []


def test_a_backup_goes_on_by_itself_only_when_told_that_no_peer_is_left(swarm):
    swarm.write_run(**QUICK, open=False)
    bootstrap = swarm.bootstrap()
    gone = swarm.node("trainer-1", bootstrap.address, "--invite", bootstrap.invite)
    gone.reach(25)
    assert "nothing to recover" in bootstrap.order("recover")
    number = int(re.search(r"round (\d+)", bootstrap.order("backup", "--out", swarm.folder / "backup"))[1])
    for process in (gone, bootstrap):
        process.kill()
    restored = swarm.start("backup", "pulse-bootstrap", "--state-dir", swarm.folder / "backup")
    restored.expect("waiting", lambda event: "pulse-swarm recover" in event["reason"])
    assert f"from round {number}" in restored.order("recover")
    assert restored.invite != bootstrap.invite
    newcomer = swarm.node("trainer-2", restored.address, "--invite", restored.invite)
    restored.expect("final", lambda event: event["round"] > number)
    assert hashes_in(newcomer.folder)[number] == hashes_in(gone.folder)[number]


def faulty(swarm, name, address):
    """Starts a node, and returns it with a function that corrupts its memory and waits until it says so."""
    fault_file = swarm.folder / f"{name}.fault"
    node = swarm.node(
        name, address, wrapper=[sys.executable, "-P", bit_flips.__file__], variables={"FAULT_FILE": str(fault_file)}
    )

    def corrupt(fault):
        fault_file.write_text(fault)
        since = time.time()
        os.kill(node.popen.pid, signal.SIGUSR1)
        return node.expect("corrupt", lambda event: event["time"] > since)

    return node, corrupt


def test_nodes_with_a_flipped_bit_resync_by_themselves_and_the_export_is_sound(swarm):
    swarm.write_run(**QUICK)
    bootstrap = swarm.bootstrap()
    healthy = swarm.node("trainer-1", bootstrap.address)
    trainer, corrupt_trainer = faulty(swarm, "trainer-2", bootstrap.address)
    rollout, corrupt_rollout = faulty(swarm, "rollout-1", bootstrap.address)
    rollout.commit_with(healthy, trainer)
    assert corrupt_trainer("a bit of theta")["remedy"] == "resync"
    assert corrupt_rollout("a bit of a sampler's weights")["remedy"] == "resync"
    assert "test the machine's memory" in trainer.output
    rollout.commit_with(healthy, trainer)
    bootstrap.order("pause")
    number, weights, _ = exported(swarm, "--state-dir", bootstrap.folder)
    assert hashes_in(healthy.folder)[number] == weights
    assert healthy.events("rejected") == trainer.events("rejected") == rollout.events("rejected") == []
    assert bootstrap.state()["health"]["level"] != "bad"


def test_a_lone_trainer_gets_over_nan_anywhere_and_says_what_a_kill_lost(swarm):
    swarm.write_run(**QUICK, temperature=5.0)  # so that every step has a gradient
    bootstrap = swarm.bootstrap()
    trainer, corrupt = faulty(swarm, "trainer-1", bootstrap.address)
    trainer.reach(2)
    assert corrupt("NaN in the error buffer")["what"] == "the error buffer"
    for fault in ("NaN in theta", "a bit of theta"):
        trainer.reach(latest(bootstrap, "mirrored") + 2)
        assert corrupt(fault)["remedy"] == "resync"
    bootstrap.expect("final", lambda event: event["round"] > max(e["round"] for e in trainer.events("corrupt")))
    trainer.interrupt()
    assert trainer.events("rejected") == []

    def refuse(constant):
        raise AssertionError(constant)

    for line in (trainer.folder / "events.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=refuse)

    saved = trainer.expect("saved")["round"]
    trainer = swarm.node("trainer-1", bootstrap.address)
    trainer.reach(saved + 2)
    assert trainer.events("unsaved") == []
    trainer.kill()
    trainer = swarm.node("trainer-1", bootstrap.address)
    assert trainer.expect("unsaved")["saved_round"] == saved
    wait_until(lambda: f"since it saved at round {saved}" in trainer.output, "the line")


@pytest.mark.parametrize("role", ["trainer", "rollout"])
def test_the_second_node_from_one_state_folder_stops_and_says_why(swarm, role):
    swarm.write_run(**QUICK)
    bootstrap = swarm.bootstrap()
    steady, first = swarm.node("trainer-1", bootstrap.address), swarm.node(f"{role}-2", bootstrap.address)
    first.reach(3)
    assert f"listed as {role}-2" in first.output
    first.signal(signal.SIGSTOP)
    shutil.copytree(first.folder, swarm.folder / f"{role}-3")
    first.signal(signal.SIGCONT)
    second = swarm.node(f"{role}-3", bootstrap.address)
    second.finish(status=1)
    assert f"Another process, '{role}-2', is already in the run" in second.output
    first.commit_with(*([steady, first] if role == "trainer" else [steady]))


def test_a_restarted_bootstrap_serves_its_dashboard_where_it_did(swarm):
    swarm.write_run()
    urls = []
    for is_usual_port_taken in (True, False):
        with socket.socket() as other:
            with suppress(OSError):
                other.bind(("127.0.0.1", 8787 * is_usual_port_taken))
                other.listen()
            bootstrap = swarm.start("bootstrap", "pulse-bootstrap", "--run", swarm.folder / "run.toml")
            urls.append(bootstrap.expect("dashboard")["url"])
            bootstrap.interrupt()
    assert urls[0] == urls[1] != "http://127.0.0.1:8787"
