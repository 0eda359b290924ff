"""A researcher's second day with a private run: amend it, read its samples, and go back to a saved round."""

import json
import re

import pytest
from safetensors.torch import load_file

from pulse_swarm import weights_hash
from support.processes import ENDLESS, assert_agree, events_in, hashes_in, run, wait_until

REWARDS = """
def short(completions, log_metric, **kwargs):
    log_metric("mean_text", sum(map(len, completions)) / len(completions))
    return [0.0] * len(completions)
"""


def edit(path, **settings):
    for name, value in settings.items():
        path.write_text(re.sub(f"(?m)^{name} = .*", f"{name} = {value}", path.read_text()))


def refusal(*arguments):
    result = run("pulse-swarm", *arguments)
    assert result.returncode == 1, result.stdout
    return result.stderr


def snapshots_in(folder):
    return sorted({event["round"] for event in events_in(folder, "fetched") if event["what"] == "snapshot"})


def test_a_live_run_takes_new_settings_and_data_and_its_volunteers_stay(swarm):
    path = swarm.write_run(rounds=ENDLESS, open=False, private=True, save_every=3, prompts_per_step=2)
    bootstrap = swarm.bootstrap()
    address, invite = bootstrap.address, ("--invite", bootstrap.invite)
    trainer, *others = nodes = [swarm.node(name, address, *invite) for name in ("trainer-1", "trainer-2", "rollout-1")]
    trainer.commit_with(trainer, others[0])
    others[1].expect("sampled")

    edit(path, inner_steps=9, learning_rate=7e-4)
    assert "swarm.inner_steps: 4 -> 9, since" in refusal("amend", "--state-dir", bootstrap.folder)
    edit(path, inner_steps=4, num_generations=40, max_completion_length=2, temperature=1.5)
    with (swarm.folder / "prompts.jsonl").open("a") as data:
        data.write('{"prompt": "1 2", "answer": "3"}\n')
    said = bootstrap.order("amend", "--skip-checks")
    assert "grpo.learning_rate: 0.003 -> 0.0007" in said and "data: 1 row added and 0 removed" in said
    first = int(re.search(r"holds from round (\d+)\.", said)[1])
    step = trainer.expect("step", lambda event: event["learning_rate"] == 7e-4 and event["sampler"] != trainer.peer_id)
    assert step["round"] >= first and step["samples"] == 80
    assert {"grad_norm", "entropy", "staleness"} <= step["metrics"].keys()
    for node in nodes:
        node.reach(first + 3)
    assert_agree(*nodes)

    assert "The run is private. Add the --state-dir" in refusal("status", "--bootstrap", address)
    state = json.loads(run("pulse-swarm", "status", "--json", "--bootstrap", address, *invite).stdout)
    assert [(each["round"], each["new_scores"]) for each in state["amendments"]] == [(first, True)]
    assert state["history"][-1]["metrics"]["learning_rate"] == pytest.approx(7e-4)

    (group,) = json.loads(bootstrap.order("samples", "--json", "--round", 1, "--last", 1))
    assert (group["round"], len(group["completions"]), group["answer"]) == (
        1,
        32,
        str((int(group["prompt"][-1]) + 1) % 10),
    )
    assert all(each["reward"] == (each["text"] == group["answer"]) for each in group["completions"])
    bootstrap.order("pause")
    assert not any(process.events("rejected") for process in (bootstrap, *nodes))

    as_member = "--bootstrap", address, "--state-dir", others[1].folder
    result = run("pulse-swarm", "export", *as_member, "--round", 3, "--out", out := swarm.folder / "third")
    assert weights_hash(load_file(out / "model.safetensors")) == hashes_in(trainer.folder)[3], result.stderr
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    card = (out / "README.md").read_text()
    assert "round 3" in card and "`trainer-" in card and "| 0 | 0." in card and "system_prompt" not in card


@pytest.mark.slow
def test_a_finished_run_is_extended_with_new_code_and_rolled_back_to_a_saved_round(swarm):
    path = swarm.write_run(rounds=45, open=False, save_every=5, prompts_per_step=2, inner_steps=1, eval_every=20)
    bootstrap = swarm.bootstrap()
    address, invite, state_dir = bootstrap.address, ("--invite", bootstrap.invite), ("--state-dir", bootstrap.folder)
    (first := swarm.node("trainer-1", address, *invite)).finish()
    assert "Only admitted peers" in refusal("samples", "--bootstrap", address)
    assert "reward " in run("pulse-swarm", "samples", "--bootstrap", address, "--state-dir", first.folder).stdout

    (swarm.folder / "rewards.py").write_text(REWARDS.replace("0.0", "1 / 0"))
    edit(path, rounds=ENDLESS, reward_funcs=["math_answer", "rewards.py:short"])
    assert "ZeroDivisionError" in refusal("amend", *state_dir)
    (swarm.folder / "rewards.py").write_text(REWARDS)
    bootstrap.interrupt()
    bootstrap = swarm.bootstrap()
    assert "To apply that: pulse-swarm amend" in bootstrap.expect("warning")["text"] and bootstrap.address == address
    said = bootstrap.order("amend")
    assert "holds from round 46." in said and "had ended, and now goes on" in said and "effective rate" in said
    trusting = re.search(r"--trust-code \w+", said)[0].split()

    trainer = swarm.node("trainer-1", address, *trusting)
    assert trainer.expect("step")["metrics"]["mean_text"] <= 1
    assert trainer.expect("eval")["round"] == 46
    wait_until(lambda: "mean_text" in bootstrap.state()["history"][-1]["metrics"], "the logged metric")
    # It looks for snapshots only every few seconds, so it may skip some, and keep all the rounds in their place.
    oldest, newer, *_ = wait_until(lambda: len(rounds := snapshots_in(bootstrap.folder)) > 1 and rounds, "2 snapshots")
    reached = max(newer, bootstrap.state()["round"])
    bootstrap.expect("mirrored", lambda event: event["round"] >= reached + 5)

    (swarm.folder / "rewards.py").write_text(f"# a comment\n{REWARDS}")
    said = bootstrap.order("amend", "--skip-checks")
    assert "+# a comment" in said
    trainer.finish(status=1)
    trusting = re.search(r"--trust-code \w+", said)[0]
    assert trusting in trainer.output and trainer.events("saved")

    for number in (5, 25):
        bootstrap.order("export", "--round", number, "--out", out := swarm.folder / f"round-{number}")
        assert weights_hash(load_file(out / "model.safetensors")) == hashes_in(first.folder)[number]
    said = refusal("export", *state_dir, "--round", oldest - 3, "--out", out / "x")
    assert f"These rounds are: 0 to {oldest - 5}, {oldest} to " in said
    bootstrap.order("rollback", 25)
    trainer = swarm.node("trainer-1", address, *trusting.split())
    assert trainer.expect("step")["round"] == 26
    trainer.expect("synced", lambda event: event["round"] == 28)
