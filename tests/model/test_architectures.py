"""Families of models, however they are stored, through a whole round and an export."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_node.parts import Loader
from pulse_swarm import weights_hash
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.model.base_model import write_base_model
from pulse_swarm.model.devices import choose_device
from pulse_swarm.model.policy import Policy
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.store.export import Wanted, export
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.train import grpo
from support import runs
from support.architectures import CONFIGS, UNUSUAL_CONFIGS
from support.groups import logprobs_of, sampled_groups
from support.policies import take_gradients
from support.processes import Swarm
from support.tensors import same_state
from support.trainers import sampled_batch, trainer_in

ALL = CONFIGS | UNUSUAL_CONFIGS
DTYPES = torch.float32, torch.bfloat16, torch.float16
TEMPLATE = "{% for m in messages %}8 {{ m.content }} {% endfor %}9"


@pytest.fixture(params=ALL)
def source(request, tmp_path, tiny_model):
    """Precision, sharding and chat template take turns."""
    turn, folder = list(ALL).index(request.param), tmp_path / "source"
    config = AutoConfig.for_model(request.param, **ALL[request.param], initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).to(DTYPES[turn % 3])
    model.save_pretrained(folder, max_shard_size="4KB" if turn % 2 else "1GB")
    # As many on the Hub have it: a temperature without sampling, and another end token than the tokenizer's.
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 11}))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = TEMPLATE if turn % 4 < 2 else None
    tokenizer.save_pretrained(folder)
    return folder


def test_a_round_and_an_export(source, tmp_path):
    changes = {"inner_steps": 1, "learning_rate": 1e-2, "prompts_per_step": 6, "max_completion_length": 3}
    run_file = Swarm(tmp_path, source).write_run(exchange="exact", **changes)  # one step is below `packed`'s quantum
    with StateFolder.claim(tmp_path / "state") as folder:
        create_or_resume_run(run_file, folder, EventLog(None))
        run, trainer = folder.run(), trainer_in(folder)
        engine, weights, *_ = Loader().load_rollout(run.body, folder, folder.path / "model")

        trainer.open_round(chain := Chain(run))
        loss = trainer.step(sampled_batch(trainer, engine=engine), began=0).loss
        assert loss.value and loss.mean_ratio == pytest.approx(1, abs=1e-4)

        sent = trainer.contribute(None)
        outcome = trainer.shared.preview(sent.body.shards, (1,))
        commit = runs.commit(run, folder.key(), chain.root, [sent], outcome=outcome)
        trainer.shared.verify(commit.body)
        trainer.adopt(commit)
        weights.apply(folder.blobs.read(outcome.patch), outcome.weights_hash)
        folder.save_commits(commit)
        folder.set_note("head", chain.add(commit).id)
        trainer.open_round(chain)
        batches = sampled_batch(trainer, engine=engine), sampled_batch(trainer)
        theirs, ours = ([p for group in batch for c in group.completions for p in c.logprobs] for batch in batches)
        assert theirs == pytest.approx(ours, abs=1e-5)
        export(folder, out := tmp_path / "export", Wanted(), lambda *_: None)
        trainer.parts.environment.close()

    base, trained = (load_file(path / "model.safetensors") for path in (folder.path / "model", out))
    assert not any(torch.equal(trained[name], base[name]) for name in base if base[name].dim() == 2)
    reloaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    assert same_state(reloaded.state_dict(), trainer.parts.backend.policy.model.state_dict())
    reloaded.bfloat16().save_pretrained(tmp_path / "saved")
    assert weights_hash(load_file(tmp_path / "saved" / "model.safetensors")) == outcome.weights_hash
    generation = GenerationConfig.from_pretrained(out)
    assert (generation.temperature, generation.eos_token_id) == (0.6, [11, 10])
    assert AutoTokenizer.from_pretrained(out).chat_template == AutoTokenizer.from_pretrained(source).chat_template


def test_log_probs_are_the_models_own_and_checkpointing_keeps_the_gradient(source, tmp_path):
    write_base_model(str(source), None, tmp_path / "base")
    policy = Policy(tmp_path / "base", torch.device("cpu"), trainable=True)
    groups = sampled_groups(policy, samples_per_prompt=3)
    plain = [
        policy.model(torch.tensor([group.prompt + c.tokens]))
        .logits[0, len(group.prompt) - 1 : -1]
        .log_softmax(1)[range(len(c.tokens)), c.tokens]
        for group in groups
        for c in group.completions
    ]
    torch.testing.assert_close(logprobs_of(policy, groups, 1.0), torch.cat(plain), rtol=0, atol=1e-4)
    assert policy.takes_our_attention or policy.model.config.model_type not in CONFIGS

    gradients = []
    for policy.limits.checkpointing in (False, True):
        grpo.backward(policy, groups, GrpoSettings())
        gradients.append(take_gradients(policy))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gradient_on_cuda(source, tmp_path):
    write_base_model(str(source), None, tmp_path / "base")
    policy = Policy(tmp_path / "base", choose_device("auto"), trainable=True)
    assert grpo.backward(policy, sampled_groups(policy), GrpoSettings()).mean_ratio == pytest.approx(1, abs=0.05)
    assert all(gradient.isfinite().all() for gradient in take_gradients(policy).values())
