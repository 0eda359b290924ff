"""Writing and reading run.toml, and the messages for its mistakes."""

import math
import runpy
import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from pulse_swarm.config import presets
from pulse_swarm.config.draft import Draft
from pulse_swarm.config.new_run import OwnData, create_run
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.config.settings import GrpoSettings, Settings
from pulse_swarm.envs.reward_workers.process import RewardProcess
from pulse_swarm.errors import UserError
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.wire import decode, encode

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = '{"prompt": "caf\u00e9\u2028?", "answer": 4}\n\n{"prompt": "b", "answer": "x", "extra": 1}'


def test_init_writes_a_run_that_loads_and_never_overwrites_one(tmp_path):
    path = create_run(tmp_path, rounds=7, is_open=True).path
    loaded = RunFile.load(path)
    assert loaded.settings() == presets.sums().settings.model_copy(update={"rounds": 7, "open": True})
    assert list(Draft.read(path).rows) == presets.sums().rows
    with pytest.raises(UserError, match="already exists"):
        create_run(tmp_path)


def test_own_data_gets_the_papers_settings_and_paths_relative_to_the_run_file(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model, "my model")
    Path('a "b".jsonl').write_text(ROWS)
    loaded = RunFile.load(create_run(Path("run"), model="my model", data=OwnData('a "b".jsonl')).path)
    assert (loaded.model, loaded.data, loaded.grpo) == ("../my model", '../a "b".jsonl', GrpoSettings())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate = 2e-05",
            "lerning_rate = 2e-05",
            r"'lerning_rate' under \[grpo\]. Did you mean 'learning_rate'",
        ),
        ("rounds =", "inner_steps =", r"Did you mean 'inner_steps' under \[swarm\]"),
        ("[swarm]", "[swram]", "Did you mean 'swarm'"),
        ("model =", "modle =", "Did you mean 'model'"),
        ("rounds =", "zzz =", "Remove it"),
        ('"packed"', '"packd"', "swarm.exchange: .*'packed', 'exact' or 'dense'"),
        ('"math_answer"', '"last"', "task.reward_funcs: .*math_answer, exact_match.*FILE.py:FUNCTION"),
        ("[task]", "[task]\nreward_weights = [1, 2]", "one weight for each of the 1 reward_funcs"),
        ("[task]", "[task]\nformat_pattern = '('", "format_pattern: it is not a regular expression"),
        ("held_out = 24", "held_out = 0\ntarget_score = 1", "need held-out prompts"),
        ("reward_funcs =", "reward =", "run.toml: task: reward is now called reward_funcs. Change only the name"),
        (
            "reward_funcs =",
            "eval_samples = 4\nreward =",
            "reward_funcs, and eval_samples is now called num_generations_eval",
        ),
        ("[grpo]", "[grpo]\nmax_steps = 9", "`rounds` times"),
        ("[grpo]", "[grpo]\nreward_weights = [1]", r"Did you mean 'reward_weights' under \[task\]"),
        ('"sums"', "\u201csums\u201d", "line 5.*curly quotes"),
        ('"prompts.jsonl"', r'"C:\Users\a.csv"', "line 4.*single quotes"),
        ("inner_steps = 2", "inner_steps = 0", "swarm.inner_steps: .*greater than or equal to 1"),
        ("inner_steps = 2", "inner_steps = true", "swarm.inner_steps: .*integer"),
        ("temperature = 1.0", "temperature = nan", "grpo.temperature"),
        ("format = 1", "format = 2", "format 2.*Upgrade"),
        ('name = "sums"', "name = sums", "not valid TOML.*line 5"),
    ],
)
def test_a_mistake_in_the_run_file_is_named(tmp_path, old, new, message):
    path = create_run(tmp_path).path
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=message):
        RunFile.load(path)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_the_run_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    expected = RunFile.load(path := create_run(tmp_path).path)
    path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    assert RunFile.load(path) == expected


def test_every_kind_of_setting_is_written_as_it_is_read(tmp_path):
    task = {"reward_funcs": ["exact_match", "a b/r.py:f"], "reward_weights": [1, 0.5], "target_score": 0.9}
    task |= {"chat_template_kwargs": {"enable_thinking": False}, "format_pattern": r"\d+\n"}
    file = RunFile.model_validate({"model": "m", "data": "d", "task": task, "grpo": {"delta": math.inf}})
    (tmp_path / "run.toml").write_text(file.to_toml())
    assert RunFile.load(tmp_path / "run.toml") == file
    assert decode(Settings, encode(file.settings())).task.reward_funcs == ("exact_match", "r.py:f")


@pytest.mark.parametrize("text", [r"Put it in \boxed{}", r"Use \frac{a}{b}", r"2 \times 3"])
def test_latex_between_double_quotes_is_not_taken_for_control_characters(tmp_path, text):
    written = (path := create_run(tmp_path).path).read_text()
    path.write_text(written.replace('"Be brief."', f'"{text}"'))
    with pytest.raises(UserError, match=r"backslash in system_prompt.*single quotes"):
        Draft.read(path)
    path.write_text(written.replace('"Be brief."', f"'{text}'"))
    assert Draft.read(path).file.task.system_prompt == text


@pytest.mark.parametrize(
    ("swarm", "rule"),
    [
        ({}, (1, 0, 16, False, False)),
        ({"local_momentum": False}, (0.7, 0.9, 1, True, False)),
        ({"local_momentum": True}, (0.7, 0.9, 16, False, True)),
        ({"outer_momentum": 0.5}, (0.7, 0.5, 16, False, True)),
        ({"outer_learning_rate": 2.0}, (2, 0, 16, False, False)),
        ({"local_momentum": False, "outer_learning_rate": 1.0, "outer_momentum": 0.0}, (1, 0, 1, True, False)),
    ],
)
def test_a_hand_written_file_gets_math_answer_and_the_outer_rule_that_it_asks_for(swarm, rule):
    file = RunFile.model_validate({"model": "m", "data": "d", "swarm": swarm})
    own = file.swarm
    numbers = own.outer_learning_rate, own.outer_momentum, own.critical_trainers
    assert (file.task.reward_funcs, (*numbers, own.has_shared_momentum, own.has_local_momentum)) == (
        ("math_answer",),
        rule,
    )
    assert RunFile.model_validate(tomllib.loads(file.to_toml())).swarm.model_dump() == own.model_dump()


def test_init_checks_reward_files_without_running_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(
        'raise SystemExit\ndef mine(completions, **_): return [c[0]["content"] for c in completions]'
    )
    task = RunFile.load(create_run(Path("run"), rewards=["r.py:mine", "math_answer"]).path).task
    assert (task.reward_funcs, task.prompt_form) == (("../r.py:mine", "math_answer"), "conversational")
    Path("bad.py").write_text("\ndef f(:")
    for name, message in (("r.py:min", "does not define 'min'.*: mine"), ("bad.py:f", "line 2"), ("no.py:f", "no.py")):
        with pytest.raises(UserError, match=message):
            create_run(Path("other"), rewards=[name])
    assert not Path("other").exists()


def test_init_gives_messages_to_trls_rewards_but_not_for_a_comment(tmp_path):
    (tmp_path / "r.py").write_text('def f(completions, **_): return map(len, completions)  # not c[0]["content"]')
    for form, reward in {"auto": f"{tmp_path}/r.py:f", "conversational": "trl.rewards:accuracy_reward"}.items():
        assert RunFile.load(create_run(tmp_path / form, rewards=[reward]).path).task.prompt_form == form


def test_the_examples_load_and_their_rewards_run():
    assert RunFile.load(EXAMPLES / "gsm8k" / "run.toml").task.reward_funcs[0] == "math_answer"
    draft = Draft.read(EXAMPLES / "custom-reward" / "run.toml")
    row, reply = draft.rows[0], [{"role": "assistant", "content": "An apple fell down."}]
    assert row.prompt == "Write a sentence of 5 words with the word 'apple' in it."
    with closing(RewardProcess(draft.file.settings().task, EXAMPLES / "custom-reward")) as reward_process:
        columns = {name: [value] for name, value in row.columns.items()}
        found = reward_process.compute({"prompts": [""], "completions": [reply], **columns}, {})
    assert found == {"uses_the_word": [1], "has_the_length": [0.5]}


def test_the_code_example_is_what_its_script_writes_and_the_tool_examples_tool_loads(tmp_path):
    (script := tmp_path / "make_data.py").write_bytes((EXAMPLES / "list-functions" / "make_data.py").read_bytes())
    runpy.run_path(script)
    assert (tmp_path / "tasks.jsonl").read_text() == (EXAMPLES / "list-functions" / "tasks.jsonl").read_text()
    assert "the sum of the even numbers" in Draft.read(EXAMPLES / "list-functions" / "run.toml").rows[0].prompt
    task = Draft.read(EXAMPLES / "calculator" / "run.toml").file.settings().task
    with closing(RewardProcess(task, EXAMPLES / "calculator")) as process:
        (reply,) = process.use_tools("call", 1, turns=[(0, [{"name": "multiply", "arguments": {"a": 6, "b": 7}}])])
    assert reply == {"results": [{"name": "multiply", "content": "42"}]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('tools = ["search"]', "FILE.py:NAME"),
        ('environment_factory = "env.py"', "FILE.py:NAME"),
        ('tools = "t.py:f"\nprompt_form = "standard"', "need the chat template"),
        ("reward_funcs = []", "at least one"),
        *(
            (f'allowed_hosts = ["{host}"]', "one host with its port")
            for host in ("a.com", "*:443", "https://a.com", "a:0")
        ),
    ],
)
def test_a_mistake_in_tools_or_hosts_is_named(tmp_path, line, message):
    (path := tmp_path / "run.toml").write_text(f'model = "m"\ndata = "d.csv"\n[task]\n{line}')
    with pytest.raises(UserError, match=message):
        RunFile.load(path)


def test_consent_covers_tools_environments_and_hosts():
    tasks = [
        {},
        {"tools": ["m:g"]},
        {"environment_factory": "m:G"},
        {"allowed_hosts": ["a:1"]},
        {"allowed_hosts": ["a:2"]},
    ]
    settings = (Settings(task={"reward_funcs": ["m:f"], **task}) for task in tasks)
    assert len({Manifest.model_construct(settings=each, code_files={}).code_hash for each in settings}) == len(tasks)
    assert Manifest.model_construct(settings=Settings(task={"reward_funcs": ["code_tests"]})).code_hash is None
