"""A run with tools and an environment, from `check` through a real swarm to its export."""

import json

import torch
from transformers import AutoTokenizer

from pulse_swarm.cli.check import print_report
from pulse_swarm.cli.dry_run import try_run
from pulse_swarm.config.draft import Draft
from support.processes import assert_agree, run, wait_until
from support.tool_swarm import OWN_TEMPLATE, wait_for_audited_episodes, write_tool_run


def test_check_plays_episodes_and_shows_their_turns(swarm, tool_model, tmp_path, capsys):
    (scratch := tmp_path / "scratch").mkdir()
    path = write_tool_run(swarm, tool_model)
    path.write_text(path.read_text().replace("max_completion_length = 24", "max_completion_length = 200"))
    print_report(report := try_run(Draft.read(path), 8, torch.device("cpu"), scratch, lambda *_: None))
    assert (report["can_learn"], report["turns"] > 1, list(report["rewards"])) == (True, True, ["Seeded"])
    printed = capsys.readouterr().out
    for phrase in (
        "    assistant: ",
        "    tool ",
        "tool calls, of which",
        "the rewards took",
        "connect to: localhost:9",
    ):
        assert phrase in printed


def test_a_swarm_learns_from_episodes_and_outlives_a_rollout_node(swarm, tool_model):
    write_tool_run(swarm, tool_model)
    bootstrap = swarm.bootstrap()
    rollout, unasked = (swarm.node(name, bootstrap.address) for name in ("rollout-1", "trainer-1"))
    unasked.finish(status=1)
    assert "t.py:double, t.py:Seeded" in unasked.output
    assert "connect to localhost:9 from this machine, and to nothing else" in unasked.output
    trainer = swarm.node("trainer-1", bootstrap.address, "--trust-code", bootstrap.expect("inviting")["code_hash"])
    wait_for_audited_episodes(trainer, rollout)
    rollout.reach(3)
    rollout.kill()
    trainer.expect("step", lambda step: step["round"] > 3 and list(step["samplers"]) == [trainer.peer_id])
    assert trainer.expect("eval")["score"] < 0.25
    wait_until(lambda: trainer.events("eval")[-1]["score"] > 0.5, "the task to be learned")
    bootstrap.order("stop")
    trainer.finish()
    assert (trainer.events("unscored"), trainer.events("rejected")) == ([], [])
    assert_agree(trainer, rollout)

    groups = json.loads(bootstrap.order("samples", "--json", "--last", 32))
    roles = {tuple(turn["role"] for turn in each["turns"]) for group in groups for each in group["completions"]}
    assert ("user", "assistant", "tool push", "assistant") in roles
    assert (
        "    tool push\n    | " in run("pulse-swarm", "samples", "--last", 32, "--bootstrap", bootstrap.address).stdout
    )
    bootstrap.order("export", "--out", out := swarm.folder / "model")
    assert AutoTokenizer.from_pretrained(out).chat_template == OWN_TEMPLATE
