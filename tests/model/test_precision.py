"""BF16 compute, which is what every GPU runs, against FP32. Both run on the CPU here."""

from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_node.parts import Loader
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.envs.groups import Group
from pulse_swarm.inference.builtin import sample
from pulse_swarm.inference.engine import generate
from pulse_swarm.model import head
from pulse_swarm.model.base_model import write_base_model
from pulse_swarm.model.policy import Policy
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.train import grpo
from pulse_swarm.train.backend import train_step
from support.architectures import GROUPED, SMALL, random_model
from support.groups import gradient_error, job, logprobs_of, sampled_groups, worst_severity
from support.policies import backend_of, take_gradients
from support.processes import Swarm

CPU = torch.device("cpu")
HEADS = {
    "gpt2": SMALL,  # tied to the embedding
    "phi": SMALL | {"intermediate_size": 24},  # with a bias
    "granite": GROUPED | {"logits_scaling": 0.7, "attention_multiplier": 0.35},
    "gemma2": GROUPED | {"final_logit_softcapping": 1000.0, "tie_word_embeddings": False},
}


def gradient_of(policy, groups):
    grpo.backward(policy, groups, GrpoSettings())
    return take_gradients(policy)


def test_the_dtype_flag_chooses_what_a_sampler_computes_in(tmp_path, tiny_model):
    with StateFolder.claim(tmp_path / "state") as folder:
        create_or_resume_run(Swarm(tmp_path, tiny_model).write_run(), folder, EventLog(None))
        manifest = folder.run().body
        model = folder.model_folder(manifest)
        found = {
            dtype: generate(Loader(dtype=dtype).load_rollout(manifest, folder, model)[0], job())
            for dtype in ("auto", "float32", "bfloat16")
        }
    assert found["auto"] == found["float32"] != found["bfloat16"]
    assert found["bfloat16"] == sample(Policy(tiny_model, CPU, trainable=False, bf16=True), job())


def test_a_bf16_trainer_learns(tiny_model):
    policy = Policy(tiny_model, CPU, trainable=True, bf16=True)
    backend, rewards = backend_of(policy, GrpoSettings(learning_rate=3e-3)), []
    for seed in range(20):
        request = job(prompts=[(1,), (2,)], samples_per_prompt=16, max_tokens=1, seed=seed)
        completions = sample(policy, request)
        groups = [
            Group(prompt, own, tuple(float(completion.tokens[0] == prompt[0] + 3) for completion in own))
            for prompt, own in zip(request.prompts, (completions[:16], completions[16:]), strict=True)
        ]
        train_step(backend, groups)
        rewards.append(fmean(reward for group in groups for reward in group.rewards))
    assert rewards[0] < 0.25 and rewards[-1] > 0.8


@pytest.mark.parametrize("kind", HEADS)
def test_logits_near_minus_100_keep_their_precision(kind, tmp_path):
    """As in real GPT-2, one constant feature of the last state moves every logit alike."""
    model = random_model(kind, HEADS[kind])
    with torch.no_grad():
        output = model.get_output_embeddings()
        if kind in ("gpt2", "phi"):
            norm = [module for module in model.modules() if isinstance(module, torch.nn.LayerNorm)][-1]
            norm.weight[0], norm.bias[0], output.weight[:, 0] = 0, -400, 0.25
        else:  # without a bias, the feature is one that dominates the embedding
            model.get_input_embeddings().weight[:, 0], output.weight[:, 0] = 2, -48
    model.save_pretrained(tmp_path)
    exact, mixed = (Policy(tmp_path, CPU, trainable=True, bf16=bf16) for bf16 in (False, True))
    half = Policy(tmp_path, CPU, trainable=False, bf16=True)
    assert exact.model(torch.tensor([[1, 2, 3]])).logits.mean() < -70

    groups = sampled_groups(half)
    claimed = torch.tensor([p for group in groups for completion in group.completions for p in completion.logprobs])
    expected = logprobs_of(exact, groups, 1.0)
    assert (claimed - expected).abs().mean() < 0.02
    assert (logprobs_of(mixed, groups, 1.0) - expected).abs().mean() < 0.02
    for sampler, auditor in ((half, exact), (half, mixed), (exact, mixed), (mixed, exact)):
        assert worst_severity(auditor, job(), sample(sampler, job())) < 0.3


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", HEADS)
def test_a_bf16_gradient_is_near_the_fp32_one(kind, checkpointing, tmp_path):
    random_model(kind, HEADS[kind]).save_pretrained(tmp_path)
    exact, mixed = (Policy(tmp_path, CPU, trainable=True, bf16=bf16) for bf16 in (False, True))
    groups, mixed.limits.checkpointing = sampled_groups(exact), checkpointing
    assert 1e-4 < gradient_error(gradient_of(mixed, groups), gradient_of(exact, groups)) < 0.04


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_the_head_gives_the_fp32_product_block_by_block(device, monkeypatch):
    monkeypatch.setattr(head, "_BLOCK_ELEMENTS", 7 * 16)
    linear, states = torch.nn.Linear(16, 50).to(device).bfloat16(), torch.randn(2, 3, 16).to(device).bfloat16()
    head.keep_logits_in_fp32(linear)
    with torch.autocast(device, torch.bfloat16):
        logits = linear(states)
    torch.testing.assert_close(logits, states.float() @ linear.weight.float().T + linear.bias.float())
    assert linear(states[:0]).shape == (0, 3, 50)


@pytest.mark.slow
def test_real_gpt2_passes_its_audits_in_bf16(tmp_path):
    write_base_model("openai-community/gpt2", None, tmp_path)
    texts = "The capital of France is", "Once upon a time", "Q: What is 6 + 7?\nA:", "def add(a, b):"
    request = job(prompts=list(map(AutoTokenizer.from_pretrained(tmp_path).encode, texts)), max_tokens=16)
    exact, half = (Policy(tmp_path, CPU, trainable=False, bf16=bf16) for bf16 in (False, True))
    assert worst_severity(exact, request, sample(half, request)) < 0.4
    assert worst_severity(Policy(tmp_path, CPU, trainable=True, bf16=True), request, sample(exact, request)) < 0.4
