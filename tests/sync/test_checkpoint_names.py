"""Patches pass between transformers models, their `state_dict`s and the folders that they save."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config
from transformers.core_model_loading import Chunk, Interleave, Transpose, WeightConverter

from pulse_swarm import PatchError, Publisher, Replica, weights_hash
from pulse_swarm.errors import UserError
from pulse_swarm.sync import files
from pulse_swarm.sync.binding import bind
from pulse_swarm.sync.on_disk import OnDisk
from support.architectures import CONFIGS
from support.tensors import cloned, mutated, same_state

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}


def model_of(family):
    if family == "gemma3_vision":
        config = Gemma3Config(text_config=CONFIGS["gemma3_text"], vision_config=VISION, mm_tokens_per_image=1)
    else:
        config = AutoConfig.for_model(kind := "llama" if family == "rearranged" else family, **CONFIGS[kind])
    model = AutoModelForCausalLM.from_config(config).bfloat16()
    if family == "rearranged":  # as some families are stored: joined, permuted or transposed
        model._weight_conversions = [
            WeightConverter("mlp.gate_up.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk(0)]),
            WeightConverter("self_attn.wq.weight", "self_attn.q_proj.weight", [Interleave(0)]),
            WeightConverter("mlp.down.weight", "mlp.down_proj.weight", [Transpose(0, 1)]),
        ]
    return model


def step(model):
    for parameter in model.parameters():
        parameter.data = mutated(parameter.data, 0.1)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def applied(patch, folder):
    """Applies a patch to the folder `old`, as `patch apply` does, and returns the output's tensors."""
    (folder / "step").write_bytes(patch)
    files.apply(OnDisk(folder / "old"), folder / "step", folder / "out", lambda *_: None)
    return load_file(folder / "out" / "model.safetensors")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "gemma3_vision", "rearranged"])
def test_a_module_and_its_saved_folder_have_the_same_hash_and_patches(family, tmp_path):
    trainer = model_of(family)
    sampler, old = copy.deepcopy(trainer), saved(trainer, tmp_path / "old")
    publisher, replica = Publisher(trainer), Replica(sampler)
    assert publisher.hash == replica.hash == weights_hash(trainer) == weights_hash(old)

    new, patch = saved(step(trainer), tmp_path / "new"), publisher.publish(trainer)
    assert patch == Publisher(old).publish(new)
    assert same_state(applied(patch, tmp_path), new)
    replica.apply(patch)
    assert same_state(sampler.state_dict(), trainer.state_dict())
    assert replica.hash == publisher.hash == weights_hash(new)

    publisher = Publisher(trainer.state_dict())
    replica.apply(publisher.publish(step(trainer).state_dict()))
    assert same_state(sampler.state_dict(), trainer.state_dict())
    assert replica.hash == weights_hash(trainer)


@pytest.mark.parametrize("form", [dict, cloned], ids=["tied", "copied"])
def test_a_tied_state_dicts_patch_applies_to_the_module_and_its_folder(form, tmp_path):
    trainer = model_of("llama")
    sampler, publisher = copy.deepcopy(trainer), Publisher(form(trainer.state_dict()))
    trainer.save_pretrained(tmp_path / "old")
    patch = publisher.publish(form(step(trainer).state_dict()))
    assert same_state(applied(patch, tmp_path), saved(trainer, tmp_path / "new"))
    replica = Replica(sampler)
    replica.apply(patch)
    assert same_state(sampler.state_dict(), trainer.state_dict())
    with pytest.raises(PatchError, match="applied already"):
        replica.apply(patch)


def test_a_folders_patch_applies_to_a_tied_state_dict():
    trainer = model_of("llama")
    sampler = copy.deepcopy(trainer)
    patch, replica = Publisher(trainer).publish(step(trainer)), Replica(sampler.state_dict())
    with pytest.raises(PatchError, match=r"'lm_head.weight' is in these weights.*tied"):
        Replica(cloned(sampler.state_dict())).apply(patch)
    replica.apply(patch)
    assert replica.hash == weights_hash(sampler.state_dict()) == weights_hash(trainer.state_dict())


def test_mismatched_state_dict_names_raise_an_error_that_suggests_the_module(tmp_path):
    model = model_of("mixtral")
    model.save_pretrained(tmp_path / "old")
    with pytest.raises(PatchError, match="the module itself"):
        applied(Publisher(model.state_dict()).publish(model.state_dict()), tmp_path)
    with pytest.raises(PatchError, match="the module itself"):
        Replica(model.state_dict()).apply(Publisher(model).publish(model))


def test_bindings_are_views_of_the_model_and_of_its_gradients(tmp_path):
    model = model_of("mixtral")
    stored = saved(model, tmp_path / "fused")
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    bindings = bind(model, stored.keys())
    assert same_state({name: found.view_of(found.base) for name, found in bindings.items()}, stored)
    assert all(torch.equal(found.view_of(found.base.grad), 2 * stored[name]) for name, found in bindings.items())
    model = model_of("rearranged")
    with pytest.raises(UserError, match="gate_up"):
        bind(model, saved(model, tmp_path / "joined").keys())
