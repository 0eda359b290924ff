from dataclasses import replace
from math import isnan

import pytest
import torch
from transformers import AutoTokenizer

from pulse_swarm.config import presets
from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.environment import Share, SingleTurnEnvironment, why_unrewarded
from pulse_swarm.envs.groups import Group
from pulse_swarm.envs.prompts import Prompter
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.train.losses import advantages
from support.runs import settings_with

END = 10
ROW = Row("1 2 3", {"answer": "4"}, "line 9")
CHAT = Row(
    [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}, {"role": "user", "content": "3"}], {}
)
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('No zeros') if m.content == '0' }}{{ 9 if m.role == 'system' else 8 }} "
    "{{ m.content }} {% endfor %}{{ 7 if add_generation_prompt }} {{ extra }}"
)


def task_with(model, code=None, **changes):
    preset = presets.successor()
    settings = settings_with(preset.settings, **changes)
    return SingleTurnEnvironment(model, preset.rows, settings, frozenset([END]), RewardProcess(settings.task, code))


def scored(task, *texts):
    completions = [Completion(tokens=tokens, logprobs=[0] * len(tokens)) for tokens in texts]
    (group,) = task.reward([ROW], task.training_job([ROW], seed=0), completions)
    return group


def test_trainers_walk_disjoint_shares_that_cover_all_but_the_held_out(tiny_model):
    task = task_with(tiny_model, prompts_per_step=12)
    drawn = [row.key for slot in range(3) for batch in range(26) for row in task.draw(Share(slot, 3), batch)]
    assert len(drawn) == len(set(drawn)) == 1000 - 64
    assert set(drawn).isdisjoint(row.key for row in task.held_out)
    assert task.draw(Share(0, 3), 26) != task.draw(Share(0, 3), 0), "the second pass has another order"


@pytest.mark.parametrize(
    ("require_stop", "weight", "rewards"), [(True, 1, (1, 0, 0)), (False, 1, (1, 1, 0)), (True, -1, (-1, -1, 0))]
)
def test_a_truncated_answer_can_be_made_worthless_but_escapes_no_penalty(tiny_model, require_stop, weight, rewards):
    task = task_with(tiny_model, require_stop=require_stop, num_generations=3, reward_weights=[weight])
    group = scored(task, (4, END), (4,), (5, END))
    assert (group.prompt, group.rewards) == ((1, 2, 3), rewards)


def test_rewards_are_weighted_and_none_means_not_applicable(tiny_model, tmp_path):
    (tmp_path / "r.py").write_text(
        "def even(completions, **_): return [None if int(c) % 2 else 1 for c in completions]\n"
        "def small(completion_ids, **_): return [i[0] if i[0] < 5 else None for i in completion_ids]"
    )
    task = task_with(
        tiny_model, tmp_path, reward_funcs=["r.py:even", "r.py:small"], reward_weights=[10, 0.5], num_generations=4
    )
    group = scored(task, [2], [3], [6], [7])
    assert (group.rewards[:3], isnan(group.rewards[3]), group.parts["small"][:2]) == ((11, 1.5, 10), True, (2, 3))
    assert advantages([group])[0] == [*advantages([replace(group, rewards=group.rewards[:3])])[0], 0]
    assert not scored(task, [6], [7], [8], [9]).has_signal
    assert "returned None for every completion" in why_unrewarded([scored(task, [7], [7], [9], [9])])


def test_a_completion_that_fails_one_function_gets_no_reward_and_names_its_row(tiny_model, tmp_path):
    (tmp_path / "r.py").write_text("def inverse(completions, **_): return [1 / int(c) for c in completions]")
    task = task_with(tiny_model, tmp_path, reward_funcs=["exact_match", "r.py:inverse"], num_generations=3)
    group = scored(task, [4], [0], [2])
    assert (group.rewards[::2], isnan(group.rewards[1]), len(group.failures)) == ((1.25, 0.5), True, 1)
    assert why_unrewarded([group]).startswith("line 9 ('1 2 3'): The reward function r.py:inverse failed: ZeroDivision")


@pytest.mark.parametrize(
    ("rewards", "has_signal"),
    [
        ((0.1 + 0.2, 0.3), False),
        ((0.1 + 0.2 - 0.3, 0), False),
        ((torch.tensor(0.7).item(), 0.7), False),
        ((1e-9, 2e-9), True),
        ((1000, 1000.01), True),
    ],
)
def test_rounding_is_no_signal(rewards, has_signal):
    assert Group((1,), (), rewards).has_signal == has_signal


@pytest.fixture(scope="module")
def chat_model(tiny_model, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("chat"))
    return folder


@pytest.mark.parametrize(
    ("row", "settings", "with_template", "without", "gets_messages"),
    [
        (ROW, {}, "81237", "123", False),
        (ROW, {"system_prompt": "5", "chat_template_kwargs": {"extra": 6}}, "95812376", "5123", False),
        (ROW, {"prompt_form": "standard"}, "123", "123", False),
        (ROW, {"prompt_form": "standard", "system_prompt": "5"}, "5123", "5123", False),
        (ROW, {"prompt_form": "conversational", "system_prompt": "5"}, "9581237", "5123", True),
        (CHAT, {}, "8182837", "123", True),
    ],
)
def test_each_form_of_prompt(tiny_model, chat_model, row, settings, with_template, without, gets_messages):
    for folder, expected in ((chat_model, with_template), (tiny_model, without)):
        prompter = Prompter(folder, TaskSettings(**settings))
        assert prompter.tokens(row) == tuple(map(int, expected))
        assert prompter.completion(row, [4, END]) == ([{"role": "assistant", "content": "4"}] if gets_messages else "4")
        assert isinstance(prompter.prompt(row), list) == gets_messages


def test_a_prompt_that_the_model_cannot_read_is_named(chat_model):
    with pytest.raises(UserError, match="refuses line 9: No zeros"):
        Prompter(chat_model, TaskSettings(system_prompt="0")).tokens(ROW)
    with pytest.raises(UserError, match="line 9 has 5 tokens"):
        Prompter(chat_model, TaskSettings()).check([ROW], lambda tokens: f"{len(tokens)} tokens")
