"""Real ranks under torchrun, over gloo: the backend beside one process's, and then as a peer in a swarm."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from pulse_node.launch import Launch
from pulse_swarm.errors import UserError
from pulse_swarm.store.checkpoint import CheckpointFile
from support.architectures import CONFIGS, MIXTURES, UNUSUAL_CONFIGS, random_model
from support.processes import ENDLESS, assert_agree, is_running, run, wait_until

CHECKS = 9  # that ranks.py prints for each model
TESTS = Path(__file__).parents[1]
SLOW = pytest.mark.slow
EXITS_AFTER_A_COLLECTIVE = """
import sys, torch
from pulse_node.launch import Launch

group = Launch.read("trainer", "cpu").join("cpu")
sys.setswitchinterval(100)  # so that gloo's threads still wait for the GIL at the end
for _ in range(3):
    group.all_reduce(torch.ones(10))
"""


@pytest.mark.parametrize(
    ("ranks", "variants"),
    [
        (2, {"llama": "lean"}),
        pytest.param(3, {"llama": "plain", "mixtral": "lean", "gemma2": "lean-bf16"}, marks=SLOW),
        pytest.param(2, {"gpt2": "plain-bf16", "llama4_text": "plain", "lfm2": "lean"}, marks=SLOW),
    ],
)
def test_a_sharded_backend_does_what_one_process_does_and_never_hangs(tmp_path, ranks, variants):
    arguments = []
    for kind, variant in variants.items():
        random_model(kind, (MIXTURES | CONFIGS | UNUSUAL_CONFIGS)[kind]).save_pretrained(tmp_path / kind)
        arguments += [tmp_path / kind, variant]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}
    done = run(
        "torchrun", "--nproc-per-node", ranks, TESTS / "train" / "ranks.py", *arguments, env=variables, timeout=280
    )
    assert (done.returncode, done.stdout.count("passed:")) == (0, CHECKS * len(variants)), done.stdout + done.stderr


@SLOW
def test_ranks_that_exit_just_after_a_collective_do_not_abort(tmp_path):
    (script := tmp_path / "exits.py").write_text(EXITS_AFTER_A_COLLECTIVE)
    for _ in range(5):
        done = run("torchrun", "--nproc-per-node", 3, script)
        assert done.returncode == 0, done.stderr


def sharded_trainer(swarm, address, ranks):
    flags = "--role", "trainer", "--name", "sharded", "--bootstrap", address, "--state-dir", swarm.folder / "sharded"
    return swarm.start("sharded", "torchrun", "--nproc-per-node", ranks, "-m", "pulse_node", *flags)


def ranks_of(trainer):
    children = psutil.Process(trainer.popen.pid).children()
    return sorted(children, key=lambda child: child.environ()["RANK"])


def saved_by(trainer):
    metadata, tensors = CheckpointFile(trainer.folder / "trainer.safetensors").load()
    return metadata.commit, tensors["adam/steps"][:].item(), tensors["adam/roots"][:]


@SLOW
@pytest.mark.timeout(600)
def test_ranks_are_one_peer_that_stops_cleanly_resumes_with_more_and_ends_when_one_is_killed(swarm):
    swarm.write_run(rounds=ENDLESS, prompts_per_step=3, num_generations=8, max_completion_length=3, inner_steps=2)
    bootstrap = swarm.bootstrap()
    trainer = sharded_trainer(swarm, bootstrap.address, 2)
    trainer.reach(2)  # by its own samples
    plain, rollout = (swarm.node(name, bootstrap.address, "--dtype", "bfloat16") for name in ("trainer-1", "rollout-1"))
    trainer.expect("step", lambda event: event["audited"])
    rollout.reach(trainer.commit_with(trainer, plain)["round"] + 3)
    assert_agree(trainer, plain, rollout)
    assert (trainer.expect("memory")["ranks"], len(bootstrap.state()["peers"])) == (2, 4)
    assert not trainer.events("rejected") and not plain.events("rejected")

    family = psutil.Process(trainer.popen.pid).children(recursive=True)
    trainer.signal(signal.SIGINT)
    trainer.popen.wait(60)
    wait_until(lambda: not any(map(is_running, family)), "the ranks to end", seconds=5)
    assert trainer.events("saved") and "error:" not in trainer.output
    commit, steps, roots = saved_by(trainer)
    assert steps and roots.any()

    bootstrap.order("pause")
    resumed = sharded_trainer(swarm, bootstrap.address, 3)
    assert (resumed.expect("synced")["commit"], resumed.peer_id) == (commit, trainer.peer_id)
    resumed.signal(signal.SIGTERM)
    resumed.popen.wait(60)
    assert resumed.events("saved") and saved_by(resumed)[1] == steps and torch.equal(saved_by(resumed)[2], roots)

    bootstrap.order("resume")
    for victim in (1, 0):
        resumed = sharded_trainer(swarm, bootstrap.address, 3)
        resumed.reach(plain.events("synced")[-1]["round"] + 1)  # past the rounds that it only restores
        resumed.commit_with(resumed, plain)
        family = psutil.Process(resumed.popen.pid).children(recursive=True)
        ranks_of(resumed)[victim].kill()
        assert resumed.popen.wait(25), "before torchrun would kill the others, after 30 s"
        wait_until(lambda: not any(map(is_running, family)), "the ranks to end", seconds=5)  # noqa: B023
        assert "error: Another rank of this trainer has ended" in resumed.output
    plain.commit_with(plain)
    assert_agree(resumed, plain, rollout)


@pytest.mark.parametrize(
    ("role", "device", "local_ranks", "phrase"),
    [
        ("rollout", "auto", 2, "for each card"),
        ("trainer", "auto", 1, "one machine"),
        ("trainer", "cuda:1", 2, "VISIBLE"),
    ],
)
def test_what_ranks_cannot_do_is_refused(monkeypatch, role, device, local_ranks, phrase):
    for name, value in {"TORCHELASTIC_RUN_ID": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": local_ranks, "RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(UserError, match=phrase):
        Launch.read(role, device)
