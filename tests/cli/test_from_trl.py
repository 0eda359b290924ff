"""Recipes in the styles of TRL and open-r1, converted by the real command, and their keys in a run file."""

import dataclasses
import re

import pytest

from pulse_swarm.config.learning_rate import effective_rate
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.config.trl_recipe import TRL_DEFAULTS, TrlRecipe
from pulse_swarm.errors import UserError
from pulse_swarm.rewards import format_check
from support.processes import run

RECIPE = """
model_name_or_path: MODEL
torch_dtype: bfloat16
dataset_name: problems.csv
dataset_prompt_column: task
system_prompt: "1 2"
use_vllm: true
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
num_generations: 16
learning_rate: 2e-5
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_ratio: 0.1
max_steps: -1
num_train_epochs: 2
importance_sampling_level: sequence
loss_type: grpo
epsilon: 3e-4
beta: 0.0
scale_rewards: false
top_p: 0.9
top_k: 0
weight_decay: 0.1
save_strategy: no
mystery: 1
reward_funcs: [accuracy, tag_count, format]
reward_weights: [1.0, 2.0, 0.5]
"""


def test_a_recipe_means_what_it_meant_and_every_key_is_accounted_for(tmp_path, tiny_model):
    (tmp_path / "r1.yaml").write_text(RECIPE.replace("MODEL", str(tiny_model)))
    (tmp_path / "problems.csv").write_text("task,solution\n" + "".join(f"{n // 10} {n % 10},{n}\n" for n in range(96)))
    result = run("pulse-swarm", "init", "--from-trl", "r1.yaml", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    _, mapped, irrelevant, unsupported, _ = re.split(
        "(?m)^(?:Mapped|Does not matter.*|Not supported.*|Unlike.*):$", result.stdout
    )
    assert re.findall(r"(?m)^  (\w+)", unsupported) == ["reward_funcs", "top_p", "weight_decay", "mystery"]
    assert all(key in irrelevant for key in ("torch_dtype", "use_vllm", "top_k", "save_strategy", "max_steps"))
    assert all(key in mapped + irrelevant + unsupported for key in re.findall(r"(?m)^(?!reward_w)\w+", RECIPE))

    file = RunFile.load(tmp_path / "r1" / "run.toml")
    grpo, task = file.grpo, file.task
    assert (grpo.prompts_per_step, file.rounds * file.swarm.inner_steps) == (4, 2 * 96 / 4)
    assert [effective_rate(file, trainers) for trainers in (1, 8)] == [2e-5, 2e-5]
    assert (grpo.lr_scheduler_type, grpo.min_lr_rate, grpo.warmup_ratio) == ("cosine", 0.1, 0.1)
    assert (grpo.loss_type, grpo.importance_sampling_level, grpo.scale_rewards) == ("grpo", "sequence", "none")
    assert (grpo.epsilon, grpo.epsilon_high, grpo.adam_beta2, grpo.max_completion_length) == (3e-4, 3e-4, 0.999, 512)
    assert (task.reward_funcs, task.reward_weights) == (("math_answer", "format_check"), (1, 0.5))
    assert (file.prompt_column, task.system_prompt, task.require_stop) == ("task", "1 2", False)
    texts = ["<think>\na\n</think>\n<answer>\n1\n</answer>", "<think>a</think>1"]
    assert format_check(completions=texts, format_pattern=task.format_pattern) == [1, 0]


def test_a_lora_recipe_is_refused_with_the_reason(tmp_path):
    (tmp_path / "lora.yaml").write_text(f"{RECIPE}use_peft: true\nlora_r: 8")
    result = run("pulse-swarm", "init", "out", "--from-trl", "lora.yaml", cwd=tmp_path)
    assert result.returncode == 1 and "would wreck" in result.stderr and "weight_decay" in result.stdout
    assert not (tmp_path / "out").exists()


def test_the_defaults_are_trls_and_none_of_its_common_keys_is_called_unsupported(tmp_path):
    import yaml
    from trl import GRPOConfig

    defaults = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    assert {key: defaults[key] for key in TRL_DEFAULTS} == TRL_DEFAULTS
    plain = {key: value for key, value in defaults.items() if isinstance(value, str | int | float)}
    (path := tmp_path / "all.yaml").write_text(yaml.safe_dump(plain))
    recipe = TrlRecipe(path)
    assert [line for line in recipe.report() if re.search(r"^  \w+ = (?!.*no key of TRL's)", line)] == []
    ours = RunFile(model="m", data="d").grpo.model_dump()
    same = {key: plain[key] for key in ours.keys() & plain.keys() - TRL_DEFAULTS.keys()}
    assert {key: ours[key] for key in same} == same


@pytest.mark.parametrize(
    ("text", "message"),
    [("- a", "not a TRL config"), ("a: [", "not valid YAML"), ("epsilon: wide", "epsilon must be a number")],
)
def test_a_file_that_is_no_recipe_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        TrlRecipe(tmp_path / "a.yaml")


def test_a_run_file_takes_neutral_keys_and_names_all_others_at_once(tmp_path):
    start = 'model = "m"\ndata = "d"\n[grpo]\nbeta = 0\ntop_p = 1\nadam_epsilon = 1e-6\nweight_decay = 0.0\n'
    (path := tmp_path / "run.toml").write_text(start)
    assert RunFile.load(path).grpo.adam_epsilon == 1e-6
    path.write_text(
        f'{start}top_k = 50\nbf16 = true\nmax_steps = 9\ndataset_test_split = "a"\ntemperature = 0\nadam_eps = 1'
    )
    with pytest.raises(UserError) as raised:
        RunFile.load(path)
    said = str(raised.value)
    parts = "6 problems", "whole distribution", "does not matter", "`rounds` times", "'dataset_test_split' at the top"
    assert all(part in said for part in (*parts, "grpo.temperature", "mean 'adam_epsilon'")), said
