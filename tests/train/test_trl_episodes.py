"""Beside TRL's own trainer, on the same weights, turns, tools and environment class."""

import math
from collections import defaultdict, deque
from dataclasses import replace

import pytest
import torch

from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import play_and_reward
from pulse_swarm.envs.groups import metrics_of
from pulse_swarm.envs.multi_turn import MultiTurnEnvironment
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.inference.builtin import BuiltinEngine
from pulse_swarm.inference.engine import generate
from pulse_swarm.model.policy import Policy
from support.policies import backend_of, flatten, gradient_in
from support.runs import settings_with
from support.tool_model import CODE

ROWS = [{"prompt": [{"role": "user", "content": "1 2"}], "start": start} for start in (0, 4)]
SHARED = {"num_generations": 8, "max_completion_length": 200, "max_tool_calling_iterations": 2, "epsilon_high": 0.28}
RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<end>", "content": "text"},
    },
}
# TRL would put the results of a turn's async calls after those of its plain ones, and we keep their order.
CODE = (
    CODE.replace("async def", "def")
    + """
def spoken(completions, **kwargs):
    return [sum(m["role"] == "assistant" for m in messages) + len(messages) / 7 for messages in completions]
"""
)


@pytest.mark.parametrize("recipe", [{}, {"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.1}])
def test_tokens_rewards_loss_and_gradient_agree_with_grpo_trainer(tool_model, tmp_path, recipe):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    (tmp_path / "t.py").write_text(CODE)
    exec(CODE, code := {})
    own = {
        "tools": ["t.py:double"],
        "environment_factory": "t.py:Track",
        "reward_funcs": ["t.py:talkative", "t.py:spoken"],
    }
    settings = settings_with(**SHARED | own | {"held_out": 0, "require_stop": False, "delta": math.inf} | recipe)
    policy = Policy(tool_model, torch.device("cpu"), trainable=True)
    rows, engine = [Row(row["prompt"], {"start": row["start"]}) for row in ROWS], BuiltinEngine(policy)
    task = MultiTurnEnvironment(tool_model, rows, settings, policy.stop_tokens, RewardProcess(settings.task, tmp_path))
    groups = play_and_reward(task, rows, task.training_job(rows, 3), lambda jobs: generate(engine, *jobs))
    episodes = [episode for group in groups for episode in group.completions]
    assert {len(episode.turns) for episode in episodes} == {1, 2, 3}

    written = defaultdict(deque)
    for each in episodes:
        for turn in each.turns:
            written[each.prompt + each.tokens[: turn.start]].append(list(each.tokens[turn.start : turn.stop]))

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [written[tuple(ids)].popleft() for ids in prompt_ids], None, None

    model = AutoModelForCausalLM.from_pretrained(tool_model, dtype=torch.float32)
    (tokenizer := AutoTokenizer.from_pretrained(tool_model)).response_template = RESPONSES
    config = GRPOConfig(
        tmp_path, per_device_train_batch_size=16, use_cpu=True, bf16=False, report_to=[], **SHARED | recipe
    )
    rewards, tools = (
        [code["talkative"], code["spoken"]],
        {"tools": [code["double"]], "environment_factory": code["Track"]},
    )
    trainer = Replaying(model, rewards, config, Dataset.from_list(ROWS), processing_class=tokenizer, **tools)
    model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([dict(row) for row in ROWS for _ in range(8)])
    assert not any(written.values())
    masks = batch["completion_mask"].bool()
    assert [tuple(ids[mask].tolist()) for ids, mask in zip(batch["completion_ids"], masks, strict=True)] == [
        episode.tokens for episode in episodes
    ]

    old = torch.zeros(masks.shape).masked_scatter(masks, torch.tensor([p for each in episodes for p in each.logprobs]))
    old = (old + 0.3 * torch.randn_like(old)).clamp(max=0)  # so that the clips have work to do
    stale = iter(
        each.model_copy(update={"logprobs": row[mask].tolist()})
        for each, row, mask in zip(episodes, old, masks, strict=True)
    )
    groups = [replace(group, completions=tuple(next(stale) for _ in group.completions)) for group in groups]
    backend = backend_of(policy, settings.grpo)
    ours = backend.forward_backward(groups, reference=backend.master[:].clone())
    (theirs := trainer.compute_loss(model, batch | {"old_per_token_logps": old})).backward()

    assert ours.value == pytest.approx(theirs.item(), rel=1e-5, abs=1e-6)
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradient_in(backend), flatten(expected), rtol=1e-3, atol=1e-5)
    metrics, logged = metrics_of(groups), trainer._metrics["train"]
    names = [name for name in metrics if name.startswith(("rewards/", "tools/", "completions/"))]
    assert len(names) == 6
    assert {name: metrics[name] for name in names} == pytest.approx({n: logged[n][-1] for n in names}, rel=1e-5)
