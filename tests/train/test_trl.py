"""Beside TRL's own trainer, on the same weights, samples and reward functions."""

import math
from dataclasses import replace

import pytest
import torch

from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import SingleTurnEnvironment
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.protocol.sampling import Completion
from support.groups import logprobs_of
from support.policies import backend_of, flatten, gradient_in
from support.runs import settings_with

REWARDS = """
seen = []

def digits(completions, level, **kwargs):
    return [None if "7" in text else sum(map(int, text.split())) % n for text, n in zip(completions, level)]

async def brief(completion_ids, completions, **kwargs):
    seen[:] = completion_ids
    return [None if "7" in text and "8" in text else -len(ids) for ids, text in zip(completion_ids, completions)]
"""
ROWS = [{"prompt": "1 2 3 4 5", "level": 3}, {"prompt": "7", "level": 5}, {"prompt": "3 3 9", "level": 4}]
SHARED = {"num_generations": 12, "max_completion_length": 9, "temperature": 0.7, "epsilon": 0.2, "epsilon_high": 0.28}
SHARED |= {"reward_weights": [1.0, 0.3]}
RECIPES = {
    "default": {},
    "capped": {"delta": 3.0},
    "grpo": {"loss_type": "grpo", "beta": 0.04, "mask_truncated_completions": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 2.0, "scale_rewards": "batch"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "dapo": {"importance_sampling_level": "sequence", "beta": 0.5, "mask_truncated_completions": True},
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_loss_gradient_and_metrics_agree_with_grpo_trainer(policy, tiny_model, tiny_weights, tmp_path, recipe):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    (tmp_path / "rewards.py").write_text(REWARDS)
    exec(REWARDS, functions := {})
    own = {"reward_funcs": ["rewards.py:digits", "rewards.py:brief"], "held_out": 0, "require_stop": False}
    settings = settings_with(**SHARED | own | {"delta": math.inf} | recipe)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    model.load_state_dict(policy.model.state_dict())
    config = GRPOConfig(
        tmp_path, per_device_train_batch_size=36, use_cpu=True, bf16=False, report_to=[], **SHARED | recipe
    )
    trainer = GRPOTrainer(
        model,
        [functions["digits"], functions["brief"]],
        config,
        Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(tiny_model),
    )
    model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([dict(row) for row in ROWS for _ in range(12)])
    texts = functions["seen"]
    mask = torch.arange(batch["completion_ids"].shape[1]) < torch.tensor(list(map(len, texts)))[:, None]
    assert torch.equal(mask, batch["completion_mask"].bool()) != ("mask_truncated_completions" in recipe)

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
    ours = (backend := backend_of(policy, settings.grpo)).forward_backward(groups, reference=flatten(tiny_weights))
    theirs = trainer.compute_loss(
        model, batch | {"old_per_token_logps": torch.zeros(mask.shape).masked_scatter(mask, old)}
    )
    theirs.backward()

    assert ours.value == pytest.approx(theirs.item(), rel=1e-5, abs=1e-6)
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradient_in(backend), flatten(expected), rtol=1e-3, atol=1e-5)
    logged = trainer._metrics["train"]
    by_sequence = "importance_sampling_level" in recipe  # there TRL counts clipped sequences, and not their tokens
    names = [name for name in ours.metrics if name != "sampling/kl" and not (by_sequence and "clip" in name)]
    assert {name: ours.metrics[name] for name in names} == pytest.approx({n: logged[n][-1] for n in names}, rel=1e-4)
