"""The demo, end to end: five real processes over libp2p."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulse_swarm import weights_hash
from pulse_swarm.cli.demo import DemoSwarm, check_memory
from pulse_swarm.config.draft import Draft
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.envs.datasets.rows import split_rows
from pulse_swarm.errors import UserError
from support.processes import events_in, hashes_in, run, wait_until

TRAINERS, ROLLOUTS = ["trainer-1", "trainer-2"], ["rollout-1", "rollout-2"]
REAL_MODEL = pytest.param([], id="real", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])


@pytest.fixture(scope="module", params=[pytest.param(["--tiny"], id="tiny"), REAL_MODEL])
def demo(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    result = run("pulse-swarm", "demo", *request.param, "--out", out, timeout=1500)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return out, result.stdout, RunFile.load(out / "run.toml")


def test_it_learns_and_says_so(demo):
    out, printed, settings = demo
    scores = {event["round"]: event["score"] for name in TRAINERS for event in events_in(out / name, "eval")}
    assert scores[settings.rounds] - scores[0] >= 0.4
    assert f"{scores[0]:.2f} before, {scores[settings.rounds]:.2f} after" in printed
    assert printed.count("where dense sync takes") == 2
    assert "before:" in printed


def test_all_four_nodes_agree_on_every_round(demo):
    out, _, settings = demo
    first, *others = (hashes_in(out / name) for name in TRAINERS + ROLLOUTS)
    assert sorted(first) == list(range(settings.rounds + 1))
    assert len(set(first.values())) > settings.rounds / 2
    assert others == [first] * 3


def test_everyone_did_their_part_and_nothing_went_wrong(demo):
    out, _, _ = demo
    assert len(events_in(out / "trainer-1", "synced")[1]["contributors"]) == 2
    assert all(events_in(out / name, "sampled") for name in ROLLOUTS)
    assert {step["staleness"] for name in TRAINERS for step in events_in(out / name, "step")} == {0, 1}
    for name in ["bootstrap", *TRAINERS, *ROLLOUTS]:
        assert events_in(out / name, "rejected") == []
        assert (out / name / "stderr.log").read_text() == ""
        lines = (out / name / "events.jsonl").read_text().splitlines()
        assert all({"event", "time"} <= json.loads(line).keys() for line in lines)


def test_the_export_has_the_last_hash_and_answers_held_out_prompts(demo, tmp_path):
    out, _, settings = demo
    result = run("pulse-swarm", "export", "--state-dir", out / "bootstrap", "--out", tmp_path / "model")
    last = hashes_in(out / "rollout-1")[settings.rounds]
    assert last in result.stdout, result.stderr
    assert weights_hash(load_file(tmp_path / "model" / "model.safetensors")) == last

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    _, held_out = split_rows(Draft.read(out / "run.toml").rows, settings.task.held_out, settings.seed)
    right = 0
    for row in held_out:
        chat = [{"role": "system", "content": settings.task.system_prompt}, {"role": "user", "content": row.prompt}]
        text = tokenizer.chat_template and tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer(text or row.prompt, return_tensors="pt")["input_ids"]
        answer = model.generate(prompt, max_new_tokens=settings.grpo.max_completion_length, do_sample=False)
        said = tokenizer.decode(answer[0, prompt.shape[1] :], skip_special_tokens=True)
        right += said.rstrip(".").endswith(row.columns["answer"])
    assert right / len(held_out) > 0.6


@pytest.mark.slow
def test_ctrl_c_stops_the_whole_swarm(swarm):
    out = swarm.folder / "out"
    demo = swarm.start(
        "demo", "pulse-swarm", "demo", "--tiny", "--rounds", 9999, "--trainers", 1, "--rollouts", 0, "--out", out
    )
    wait_until(lambda: len(hashes_in(out / "trainer-1")) > 2, "some rounds")
    demo.interrupt(status=130)
    assert events_in(out / "trainer-1", "saved")
    assert [path.read_text() for path in out.glob("*/stderr.log")] == ["", ""]


@pytest.mark.parametrize(
    ("gigabytes", "offer"), [(9, "demo --trainers 1 --rollouts 1"), (4, "demo --tiny --trainers 2 --rollouts 2")]
)
def test_too_little_memory_gets_an_offer_that_fits(gigabytes, offer):
    check_memory(DemoSwarm(tiny=False, trainers=2, rollouts=2), 16e9)
    with pytest.raises(UserError, match=f"(?s)needs about 1\\d.\\d GB.*{offer}$"):
        check_memory(DemoSwarm(tiny=False, trainers=2, rollouts=2), gigabytes * 1e9)
