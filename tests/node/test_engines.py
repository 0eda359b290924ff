"""Which engine a rollout node picks, and the self-test that it must pass. `make test-vllm` runs vLLM itself."""

import pytest
import torch
from transformers import LlamaConfig, MixtralConfig

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_kernels import inference
from pulse_node import engine_choice, parts
from pulse_node.engine_choice import check_choice, reason_against_vllm
from pulse_node.parts import Loader
from pulse_swarm.config.model_shape import ModelShape
from pulse_swarm.config.resources import MemoryEstimate
from pulse_swarm.config.settings import Settings
from pulse_swarm.errors import UserError
from pulse_swarm.inference import running_batch
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.model.policy import Policy
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.verify.self_test import SelfTest
from support.architectures import MIXTURES, random_model
from support.processes import Swarm
from support.runs import settings_with

CPU = torch.device("cpu")
LLAMA = LlamaConfig(architectures=["LlamaForCausalLM"])
STRETCHED = LlamaConfig(architectures=["LlamaForCausalLM"], rope_parameters={"rope_type": "dynamic", "factor": 2.0})
MIXTRAL = MixtralConfig(architectures=["MixtralForCausalLM"])


@pytest.mark.parametrize(
    ("choice", "device", "is_installed", "config", "billions", "reason"),
    [
        ("auto", "cuda", True, LLAMA, 7, None),
        ("auto", "cuda", True, LLAMA, 11, "would need 26"),
        ("auto", "cuda", False, LLAMA, 7, "not installed"),
        ("auto", "cuda", True, MIXTRAL, 7, "only for Llama"),
        ("auto", "cuda", True, STRETCHED, 7, "fixed rotary"),
        ("auto", "cpu", True, LLAMA, 7, "NVIDIA"),
        ("builtin", "cuda", True, LLAMA, 7, "asks for it"),
        ("vllm", "cuda", True, LLAMA, 11, None),
    ],
)
def test_the_choice_of_engine(choice, device, is_installed, config, billions, reason, monkeypatch):
    monkeypatch.setattr(engine_choice, "find_spec", lambda _: is_installed)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (24 * 10**9,) * 2)
    needs = MemoryEstimate("rollout", ModelShape.of(billions * 10**9, None), Settings(), bf16=True)
    found = reason_against_vllm(choice, torch.device(device), config, needs)
    assert found is None if reason is None else reason in found


def test_asking_for_vllm_where_it_cannot_work_names_the_cause(monkeypatch):
    monkeypatch.setattr(engine_choice, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install '.\[vllm\]'"):
        check_choice("vllm", "rollout", "cuda")
    with pytest.raises(UserError, match="for rollout nodes"):
        check_choice("vllm", "trainer", "cuda")
    with pytest.raises(UserError, match="this run has another"):
        reason_against_vllm("vllm", CPU, MIXTRAL, None)


@pytest.fixture
def load_rollout(tmp_path, tiny_model):
    with StateFolder.claim(tmp_path / "state") as folder:
        create_or_resume_run(Swarm(tmp_path, tiny_model).write_run(), folder, EventLog(None))
        manifest = folder.run().body
        yield lambda **options: Loader(**options).load_rollout(manifest, folder, folder.model_folder(manifest))


def test_if_vllm_does_not_start_auto_goes_on_with_the_built_in_engine_and_says_why(load_rollout, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcudart.so.13: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(parts, "reason_against_vllm", lambda *_: None)
    loaded = load_rollout()
    assert (loaded.name, "ImportError: libcudart" in loaded.reason, "vllm.log" in loaded.reason) == ("builtin", 1, 1)
    assert "Traceback" in (tmp_path / "state" / "vllm.log").read_text()


BROKEN_DRAWS = {
    "other noise": (lambda logits, rows, heat, keys, at: (logits, rows, heat, keys + 1, at), "seeded draw"),
    "another temperature": (lambda logits, rows, heat, keys, at: (logits * 30, rows, heat, keys, at), "log-probs"),
    "NaN": (lambda logits, *rest: (logits * torch.nan, *rest), "not finite"),
}


@pytest.mark.parametrize("name", BROKEN_DRAWS)
def test_a_node_that_would_fail_audits_stops_with_the_reason(load_rollout, name, monkeypatch):
    change, reason = BROKEN_DRAWS[name]
    monkeypatch.setattr(running_batch, "draw", lambda *given: inference.draw(*change(*given)))
    with pytest.raises(UserError, match=f"would fail audits.*{reason}"):
        load_rollout()


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k != "mixtral")) for k in MIXTURES])
def test_a_mixture_of_experts_in_bf16_passes_the_self_test(kind, tmp_path):
    random_model(kind, MIXTURES[kind]).save_pretrained(tmp_path)
    exact, rounded = (Policy(tmp_path, CPU, trainable=False, bf16=bf16) for bf16 in (False, True))
    for temperature in (0.3, 1.0):
        settings = settings_with(temperature=temperature)
        assert [SelfTest(each, settings).problem_with(BuiltinEngine(rounded)) for each in (exact, rounded)] == [
            None
        ] * 2
