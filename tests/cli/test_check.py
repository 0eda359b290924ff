"""`check` reports whether a run can learn, and why not."""

import json

import pytest
import torch

from pulse_swarm.cli.check import print_report
from pulse_swarm.cli.dry_run import try_run
from pulse_swarm.config.draft import Draft
from pulse_swarm.errors import UserError


def report_on(path):
    (scratch := path.with_name("scratch")).mkdir()
    return try_run(Draft.read(path), 4, torch.device("cpu"), scratch, lambda *_: None)


def test_a_run_that_cannot_learn_is_told_why(swarm, capsys):
    path = swarm.write_run(require_stop=True, held_out=0)
    path.with_name("prompts.jsonl").write_text('{"prompt": "1 [red]\\u001b[2J", "answer": "2"}\n' * 4)
    report = report_on(path)
    assert (report["can_learn"], report["no_signal"], report["reward"]["std"]) == (False, 1, 0)
    assert 0.8 < report["truncated"] < 1
    print_report(report)
    printed = capsys.readouterr().out
    for phrase in ("cannot learn", "max_completion_length", "No prompts are held out", "1 [red]\\x1b[2J", "memory on"):
        assert phrase in printed


def test_rewards_that_differ_by_rounding_are_no_signal(swarm):
    (swarm.folder / "r.py").write_text(
        "def f(prompts, **_): return [(0.3, 0.1 + 0.2)[n % 2] for n in range(len(prompts))]"
    )
    assert not report_on(swarm.write_run(reward_funcs=["r.py:f"]))["can_learn"]


def test_a_row_that_fails_is_named_by_its_line_and_the_others_get_rewards(swarm):
    (swarm.folder / "r.py").write_text(
        "def f(answer, completions, **_): return [len(c) / int(a) for a, c in zip(answer, completions)]"
    )
    path = swarm.write_run(reward_funcs=["r.py:f"], held_out=0)
    path.with_name("prompts.jsonl").write_text("".join(f'\n{{"prompt": "{n}", "answer": {n}}}' for n in range(4)))
    report = report_on(path)
    assert (report["unscored"], report["can_learn"]) == (0.25, True)
    assert "prompts.jsonl, line 2 ('0'): The reward function r.py:f failed: ZeroDivision" in report["warnings"][0]


def test_a_prompt_that_is_too_long_is_named_before_anyone_is_invited(swarm):
    path = swarm.write_run()
    with path.with_name("prompts.jsonl").open("a") as data:
        data.write(f'{{"prompt": "{"1 " * 2048}", "answer": "2"}}')
    with pytest.raises(UserError, match=r"prompts.jsonl, line 1001 has 2048 \+ 1 tokens"):
        report_on(path)


def test_code_keeps_its_lines_and_its_grading_is_timed(swarm, capsys):
    path = swarm.write_run(reward_funcs=["code_tests"], held_out=0, num_generations=2, reward_timeout_seconds=30.0)
    tests = ["import time; time.sleep(1)", "assert True"]
    path.with_name("prompts.jsonl").write_text(json.dumps({"prompt": "def f():\n\treturn 1", "tests": tests}))
    print_report(report := report_on(path))
    assert (report["reward"]["max"], report["step_reward_seconds"]) == (1, 16 * report["reward_seconds"])
    assert "| def f():\n|     return 1\n" in (printed := capsys.readouterr().out)
    assert "Raise task.reward_timeout_seconds" in printed
