"""Models that transformers stores one way and holds another: tied, renamed or with fused experts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from pulse_swarm import weights_hash
from pulse_swarm.loco.layout import Layout
from pulse_swarm.rl.learner import Learner
from pulse_swarm.rl.policy import Policy, choose_device
from pulse_swarm.run.model import write_base_model
from pulse_swarm.run.settings import GrpoSettings
from support.architectures import CONFIGS
from support.groups import sampled_groups
from support.tensors import same_state


@pytest.fixture(params=CONFIGS)
def base(request, tmp_path, tiny_model):
    """Stored in FP32 and in several files, then brought to the swarm's form."""
    config = AutoConfig.for_model(request.param, **CONFIGS[request.param], initializer_range=0.2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source", max_shard_size="8KB")
    for file in tiny_model.glob("tokenizer*"):
        shutil.copy(file, tmp_path / "source")
    write_base_model(str(tmp_path / "source"), None, tmp_path / "base")
    return tmp_path / "base"


def train_one_step(base, device):
    weights = load_file(base / "model.safetensors")
    layout, policy = Layout(weights, 1), Policy(base, device, trainable=True)
    learner = Learner(policy, layout, GrpoSettings(learning_rate=1e-2))
    learner.start_from(layout.flatten(weights).float())
    loss = learner.step(sampled_groups(policy))
    trained = layout.views(learner.master.bfloat16().cpu())
    assert not any(torch.equal(trained[name], weights[name]) for name in weights if weights[name].dim() == 2)
    return policy, loss, trained


def test_a_step_trains_the_checkpoint_that_from_pretrained_reads(base, tmp_path):
    policy, loss, trained = train_one_step(base, torch.device("cpu"))
    assert loss.mean_ratio == pytest.approx(1, abs=1e-4)

    save_file({name: weight.clone() for name, weight in trained.items()}, base / "model.safetensors", {"format": "pt"})
    reloaded = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    assert same_state(reloaded.state_dict(), policy.model.state_dict())
    reloaded.bfloat16().save_pretrained(tmp_path / "saved")
    assert weights_hash(load_file(tmp_path / "saved" / "model.safetensors")) == weights_hash(trained)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_on_cuda(base):
    _, loss, _ = train_one_step(base, choose_device("auto"))
    assert loss.mean_ratio == pytest.approx(1, abs=0.05)
