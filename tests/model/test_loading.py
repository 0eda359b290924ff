"""A model that is streamed onto its device is the one that transformers would load, and what devices differ in."""

from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from pulse_swarm import weights_hash
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.errors import UserError
from pulse_swarm.model.devices import choose_device, computes_in_bf16, is_out_of_memory
from pulse_swarm.model.loading import load_model
from pulse_swarm.model.policy import Policy
from pulse_swarm.train import grpo
from support.architectures import CONFIGS, MIXTURES, UNUSUAL_CONFIGS, random_model
from support.groups import job, jobs_of, sampled_groups
from support.tensors import same_state

CPU = torch.device("cpu")
ALL = CONFIGS | UNUSUAL_CONFIGS | {kind: MIXTURES[kind] for kind in ("gpt_oss", "deepseek_v3", "llama4_text")}


def tensors_in(model):
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


@pytest.mark.parametrize("kind", ALL)
def test_streaming_gives_what_from_pretrained_does(kind, tmp_path, monkeypatch):
    random_model(kind, ALL[kind]).save_pretrained(tmp_path)
    dtypes = torch.float32, torch.bfloat16
    expected = [AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype) for dtype in dtypes]
    monkeypatch.delattr(AutoModelForCausalLM.__base__, "from_pretrained")
    for dtype, model in zip(dtypes, expected, strict=True):
        loaded = load_model(tmp_path, CPU, dtype)
        assert same_state(tensors_in(loaded.model), tensors_in(model))
        assert loaded.weights_hash == weights_hash(load_file(tmp_path / "model.safetensors"))


def test_a_checkpoint_with_other_names_than_transformers_would_save_still_loads(tmp_path):
    (model := random_model("mixtral", CONFIGS["mixtral"])).save_pretrained(tmp_path)
    save_file(fused := model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    loaded = load_model(tmp_path, CPU, torch.bfloat16)
    assert loaded.weights_hash == weights_hash(fused)
    assert same_state(loaded.model.state_dict(), fused)


def test_a_card_without_bf16_computes_in_fp32_and_refuses_the_flag(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert not computes_in_bf16("cuda")
    with pytest.raises(UserError, match="Tesla T4 has no BF16"):
        computes_in_bf16("cuda", "bfloat16")


def test_apples_gpu_is_chosen_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert choose_device("auto") == choose_device("mps") == torch.device("mps")
    assert [computes_in_bf16("mps", choice) for choice in ("auto", "float32")] == [True, False]
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB, ...)"))


def test_nothing_that_runs_on_a_device_needs_fp64(tiny_model, monkeypatch):
    """Apple's GPU has none. Advantages are in FP64, but on the host."""

    class NoFp64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, func
            return result

    from pulse_kernels import inference

    monkeypatch.setattr(inference, "cpu", inference.reference)
    policy = Policy(tiny_model, CPU, trainable=True, bf16=True)
    with NoFp64():
        loss = grpo.backward(policy, sampled_groups(policy), GrpoSettings(), screened=jobs_of(job()))
    assert max(loss.screened.values()) < 1
