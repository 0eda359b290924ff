"""A run with default access and a reward that fails: what strangers, the volunteer and the organiser get to see."""

import json

import psutil
import pytest

from pulse_swarm.config.draft import Draft
from pulse_swarm.envs.datasets.rows import split_rows
from support.processes import ENDLESS, run, wait_until

REWARDS = """
import os

def picky(prompts, completions, answer, **_):
    assert ("JUDGE_KEY" in os.environ, "HF_TOKEN" in os.environ, "PULSE_INVITE" in os.environ) == (True, False, False)
    return [int(prompt[-1]) / int(prompt[-1]) * (c == a) for prompt, c, a in zip(prompts, completions, answer)]
"""


@pytest.mark.slow
def test_failing_rows_cost_only_themselves_and_held_out_rows_stay_with_the_admitted(swarm):
    (swarm.folder / "r.py").write_text(REWARDS)
    run_file = swarm.write_run(open=False, rounds=ENDLESS, num_generations=8, reward_funcs=["r.py:picky"])
    _, held_out = split_rows(Draft.read(run_file).rows, 64, 0)
    bootstrap = swarm.bootstrap()
    flags = "--invite", bootstrap.invite, "--trust-code", bootstrap.expect("inviting")["code_hash"]
    assert "will see the training prompts" in bootstrap.output

    broken = swarm.node("trainer-1", bootstrap.address, *flags, forks=False)  # without the variable, every call fails
    stranger = swarm.node("rollout-1", bootstrap.address, "--dashboard", "127.0.0.1:0")
    broken.expect("joined")
    process = psutil.Process(broken.popen.pid)
    assert (process.name(), bootstrap.invite in " ".join(process.cmdline())) == ("pulse-node", False)
    broken.finish(status=1)
    assert "error: The reward functions keep failing: 5 batches in a row" in broken.output
    health = bootstrap.state()["health"]
    assert (health["level"], "keep failing: on 100%" in health["text"]) == ("bad", True)

    secrets = {"JUDGE_KEY": "a", "HF_TOKEN": "b"}
    trainer = swarm.node("trainer-1", bootstrap.address, *flags, "--reward-env", "JUDGE_KEY", variables=secrets)
    wait_until(lambda: bootstrap.peer(stranger.peer_id)["work"]["accepted"], "the stranger's samples to be used")
    trainer.reach(4)
    bootstrap.order("stop")
    trainer.finish()
    stranger.finish()
    unscored = trainer.events("unscored")
    assert all(" 0'): The reward function r.py:picky failed: ZeroDivisionError" in each["reason"] for each in unscored)
    assert {each["held_out"] for each in unscored} == {True, False}
    assert trainer.expect("eval")["prompts"] == sum(not row.prompt.endswith("0") for row in held_out) < 64
    assert bootstrap.peer(stranger.peer_id)["work"]["rejected"] == 0

    examples = trainer.events("eval")[-1]["examples"]
    wait_until(lambda: bootstrap.state()["examples"] == examples, "the organiser to see the last examples")
    status = json.loads(run("pulse-swarm", "status", "--json", "--bootstrap", bootstrap.address).stdout)
    assert (len(status["evaluations"]) > 1, status["examples"]) == (True, [])
    kept = b"".join(
        path.read_bytes() for path in stranger.folder.rglob("*") if path.is_file() and path.stat().st_size < 1e5
    )
    assert examples and not any(example["prompt"].encode() in kept for example in examples)
    bootstrap.interrupt()
    assert swarm.bootstrap().state()["examples"] == examples
