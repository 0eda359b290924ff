"""Beside TRL's own trainer, on the same weights, samples and reward functions."""

import math
from dataclasses import replace

import pytest
import torch

from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import SingleTurnEnvironment
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.train import grpo
from support.groups import logprobs_of
from support.policies import take_gradients
from support.runs import settings_with

REWARDS = """
def digits(completions, level, **kwargs):
    return [None if "7" in text else sum(map(int, text.split())) % n for text, n in zip(completions, level)]

async def brief(completion_ids, completions, **kwargs):
    return [None if "7" in text and "8" in text else -len(ids) for ids, text in zip(completion_ids, completions)]
"""
ROWS = [{"prompt": "1 2 3 4 5", "level": 3}, {"prompt": "7", "level": 5}, {"prompt": "3 3 9", "level": 4}]
SHARED = {"num_generations": 12, "max_completion_length": 9, "temperature": 0.7, "epsilon": 0.2, "epsilon_high": 0.28}
SHARED |= {"reward_weights": [1.0, 0.3]}


@pytest.mark.parametrize("delta", [None, 3.0], ids=["no cap", "capped"])
def test_loss_and_gradient_agree_with_grpo_trainer(policy, tiny_model, tmp_path, delta):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    (tmp_path / "rewards.py").write_text(REWARDS)
    exec(REWARDS, functions := {})
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    model.load_state_dict(policy.model.state_dict())
    config = GRPOConfig(
        tmp_path, per_device_train_batch_size=36, delta=delta, use_cpu=True, bf16=False, report_to=[], **SHARED
    )
    trainer = GRPOTrainer(
        model,
        [functions["digits"], functions["brief"]],
        config,
        Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(tiny_model, pad_token="<unknown>"),
    )
    model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([dict(row) for row in ROWS for _ in range(12)])
    mask = batch["completion_mask"].bool()
    texts = [ids[own].tolist() for ids, own in zip(batch["completion_ids"], mask, strict=True)]

    names = ["rewards.py:digits", "rewards.py:brief"]
    settings = settings_with(**SHARED, reward_funcs=names, delta=delta or math.inf, held_out=0, require_stop=False)
    rows = [Row(row["prompt"], {"level": row["level"]}) for row in ROWS]
    task = SingleTurnEnvironment(tiny_model, rows, settings, policy.stop_tokens, RewardProcess(settings.task, tmp_path))
    groups = task.reward(rows, task.training_job(rows, 0), [Completion(tokens=t, logprobs=[0] * len(t)) for t in texts])
    assert any(math.isnan(reward) for group in groups for reward in group.rewards)

    fresh = logprobs_of(policy, groups, 0.7)
    old = (fresh + torch.randn_like(fresh)).clamp(max=0)  # so that every clip has work to do
    assert (fresh - old).exp().max() > 3
    parts = iter(old.split(list(map(len, texts))))
    groups = [
        replace(
            group,
            completions=tuple(Completion(tokens=c.tokens, logprobs=next(parts).tolist()) for c in group.completions),
        )
        for group in groups
    ]
    ours = grpo.backward(policy, groups, settings.grpo)
    theirs = trainer.compute_loss(
        model, batch | {"old_per_token_logps": torch.zeros(mask.shape).masked_scatter(mask, old)}
    )
    theirs.backward()

    assert ours.value == pytest.approx(theirs.item(), abs=1e-6)
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(take_gradients(policy), expected, rtol=1e-3, atol=1e-5)
