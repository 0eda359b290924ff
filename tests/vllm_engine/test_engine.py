"""vLLM itself, as a rollout node's engine and as a library user's."""

import io
import subprocess
import sys
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pulse_swarm import PatchError, Publisher, Replica, weights_hash
from pulse_swarm.config.settings import Settings
from pulse_swarm.errors import CorruptStateError
from pulse_swarm.inference.builtin import sample
from pulse_swarm.inference.engine import generate
from pulse_swarm.inference.vllm.engine import VllmEngine, VllmError
from pulse_swarm.inference.vllm.tracing import FAMILIES
from pulse_swarm.model.devices import choose_device
from pulse_swarm.model.policy import Policy
from pulse_swarm.verify.rollouts import problem_with_form
from pulse_swarm.verify.self_test import SelfTest
from support.groups import job, worst_severity
from support.policies import load

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

PROMPTS = [tuple(n % 10 for n in range(70)), (7,)]  # the first fills whole blocks of the prefix cache


def engine_for(folder, bf16=True, **options):
    base_hash = weights_hash(load_file(folder / "model.safetensors"))
    engine = VllmEngine(folder, base_hash, choose_device("auto"), bf16, 16, folder.with_name("vllm.log"), **options)
    engine.reset()
    return closing(engine)


@pytest.mark.parametrize("kind", [family.lower() for family in FAMILIES])
def test_samples_pass_audits_at_any_temperature_before_and_after_patches(kind, write_model):
    base = load_file((folder := write_model(kind)) / "model.safetensors")
    auditor, publisher = Policy(folder, torch.device("cpu"), trainable=False), Publisher(base)
    far = {name: tensor + torch.randn_like(tensor) / 10 for name, tensor in base.items()}

    def severity(temperature):
        completions = generate(engine, request := job(prompts=PROMPTS, samples_per_prompt=3, temperature=temperature))
        assert problem_with_form(request, completions, auditor.stop_tokens) is None
        return worst_severity(auditor, request, completions)

    with engine_for(folder) as engine:
        assert SelfTest(auditor, Settings()).problem_with(engine) is None
        assert max(map(severity, (0.3, 1.0, 1.5))) < 1
        engine.apply(patch := publisher.publish(far), publisher.hash)
        assert severity(1.0) > 1
        load(auditor, far)
        assert (severity(1.0) < 1, engine.weights_hash()) == (True, publisher.hash)
        with pytest.raises(PatchError, match="applied already"):
            engine.apply(patch, publisher.hash)

        engine.write_weights(snapshot := io.BytesIO())
        engine.reset()
        load(auditor, base)
        assert severity(1.0) < 1
        (replica := Replica(base)).apply(snapshot.getvalue())
        assert replica.hash == publisher.hash


def test_in_fp32_jobs_join_and_leave_and_get_the_built_in_engines_tokens(write_model):
    policy = Policy(folder := write_model("llama", eos_token_id=[10, 11]), torch.device("cpu"), trainable=False)
    jobs = [job(prompts=PROMPTS[:1], seed=1), job(prompts=[(3, 4)], temperature=0.5, first_sample=12, max_tokens=3)]
    with engine_for(folder, bf16=False) as engine:
        engine.add(9, job(max_tokens=400, temperature=0.01))
        finished = engine.step()
        engine.abort(9)
        for number, each in enumerate(jobs):
            engine.add(number, each)
            finished |= engine.step()
        while not finished.keys() >= {0, 1}:
            finished |= engine.step()
        for number, each in enumerate(jobs):
            for found, expected in zip(finished[number], sample(policy, each), strict=True):
                assert (found.tokens, found.logprobs) == (expected.tokens, pytest.approx(expected.logprobs, abs=1e-3))

        listening = [c.laddr.ip for c in psutil.Process(engine._child.popen.pid).net_connections() if not c.raddr]
        assert all(ip_address(ip).is_loopback for ip in listening), listening

        publisher = Publisher(base := load_file(folder / "model.safetensors"))
        engine.apply(publisher.publish({name: each * torch.nan for name, each in base.items()}), publisher.hash)
        with pytest.raises(CorruptStateError):
            generate(engine, jobs[0])
        engine.reset()
        assert [each.tokens for each in generate(engine, jobs[1])] == [each.tokens for each in finished[1]]


def test_an_engine_that_keeps_crashing_stops_the_node(write_model, monkeypatch):
    monkeypatch.setattr("pulse_swarm.inference.vllm.engine.MAX_FRUITLESS_CRASHES", 2)
    with engine_for(write_model("llama"), warn=(warnings := []).append) as engine:
        engine._child.popen.kill()
        with pytest.raises(CorruptStateError):
            generate(engine, job())
        engine.reset()
        engine._child.popen.kill()
        with pytest.raises(VllmError, match="keeps crashing"):
            engine.weights_hash()
    assert ["Killed" in text for text in warnings] == [True]


def test_a_library_users_engine_stays_in_step_with_a_publisher(write_model, monkeypatch):
    for name, value in {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, Path(__file__).with_name("library_user.py"), write_model("llama")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "in step" in result.stdout) == (0, True), result.stderr[-3000:]
