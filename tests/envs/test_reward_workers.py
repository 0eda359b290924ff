"""Reward functions in their own process, called as TRL calls them."""

import subprocess
import sys
from contextlib import closing
from math import isnan

import psutil
import pytest

from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.reward_workers.process import RewardError, RewardProcess
from pulse_swarm.envs.reward_workers.retries import MAX_FRUITLESS_RESTARTS, compute_with_retries
from support.processes import is_running, wait_until

CODE = """
import asyncio, ctypes, json, os, re, signal, subprocess, sys, threading
from helper import HALF

def plain(*, prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra):
    assert threading.current_thread() is threading.main_thread()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    asyncio.run(asyncio.sleep(0))
    print("step", trainer_state.global_step)
    log_metric("seen", len(prompts))
    return [len(p) + len(c) + sum(i) + n for p, c, i, n in zip(prompts, completions, completion_ids, level)]

loops, met = set(), asyncio.Barrier(2)

async def waits(level, **_):
    loops.add(asyncio.get_running_loop())
    await met.wait()
    return [HALF if n == 1 else None for n in level]

class Waits:
    async def __call__(self, level, **_):
        await met.wait()
        return (len(loops) for _ in level)

waits_too = Waits()

def scripted(completions, **_):
    print("pids", os.getpid(), subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
    return eval(completions[0])

def each(completions, **_):
    print(len(completions))
    return list(map(eval, completions))
"""
BATCH = {"prompts": ["ab", "c"], "completions": ["x", "yz"], "completion_ids": [[10], [20, 30]], "level": [1, 2]}
HANG = "re.match('(a*)*b', 'a' * 99)"  # which never lets another thread run


@pytest.fixture
def code(tmp_path):
    (tmp_path / "rewards.py").write_text(CODE)
    (tmp_path / "helper.py").write_text("HALF = 0.5")
    return tmp_path


def reward_process_for(code, *functions, **settings):
    return closing(RewardProcess(TaskSettings(reward_funcs=functions, **settings), code, code / "log"))


def started_processes(code):
    lines = (line.split()[1:] for line in (code / "log").read_text().splitlines() if line.startswith("pids"))
    return [psutil.Process(pid) for line in lines for pid in map(int, line) if psutil.pid_exists(pid)]


def test_sync_and_async_functions_get_the_columns_by_keyword(code):
    with reward_process_for(code, "rewards.py:plain", "rewards.py:waits", "rewards.py:waits_too") as reward_process:
        for step in (7, 8):
            found = reward_process.compute(BATCH, {"global_step": step}, on_logged=(logged := []).append)
    assert logged == [{"seen": 2}]
    assert (found["plain"], found["waits"][0], isnan(found["waits"][1])) == ([14, 55], 0.5, True)
    assert found["waits_too"] == [1, 1], "side by side, and on one loop for all batches"
    assert (code / "log").read_text() == "step 7\nseen 2\nstep 8\nseen 2\n"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1 / 0", r"rewards.py:scripted failed: ZeroDivisionError.*\(rewards.py, line \d+\)"),
        ("sys.exit(1)", "SystemExit"),
        ("os._exit(3)", r"crashed \(exit status 3\)"),
        ("ctypes.string_at(0)", r"crashed \(Segmentation fault"),
        (HANG, "took over 1 s"),
        ("[1, 2]", "2 rewards for 1 completions"),
        ("1.0", "must return a list"),
        ("['good']", "TypeError"),
        ("[float('inf')]", "beyond"),
        ("completions[0][0]['content']", 'prompt_form = "conversational"'),
    ],
)
def test_a_failure_costs_one_call_and_is_explained(code, expression, message):
    with reward_process_for(
        code, "rewards.py:scripted", reward_timeout_seconds=1 if expression == HANG else 60
    ) as reward_process:
        with pytest.raises(RewardError, match=message):
            reward_process.compute({"prompts": [""], "completions": [expression]}, {})
        started = started_processes(code)
        assert reward_process.compute({"prompts": [""], "completions": ["[True]"]}, {}) == {"scripted": [1]}
    wait_until(
        lambda: not any(map(is_running, started + started_processes(code))), "all that it started to end", seconds=10
    )


@pytest.mark.parametrize("fault", ["1 / 0", "os._exit(3)", "float('inf')", HANG])
def test_a_failure_costs_only_its_completion(code, fault):
    completions = ["0", "1", "2", fault, "4", "5"]
    with reward_process_for(
        code, "rewards.py:each", reward_timeout_seconds=1 if fault == HANG else 60
    ) as reward_process:
        grades = compute_with_retries(
            reward_process, {"prompts": [""] * 6, "completions": completions}, {}, group_size=2
        )
    rewards = grades.rewards["each"]
    assert (list(grades.failures), isnan(rewards.pop(3)), rewards) == ([3], True, [0, 1, 2, 4, 5])
    sizes = [int(line) for line in (code / "log").read_text().splitlines() if line.isdigit()]
    assert sizes == [6, 2, 4, 2, 2, 1, 1], "a group is split only once it has failed by itself"


@pytest.mark.parametrize(("last", "failures"), [("os._exit(3)", 24), ("1", 12)])
def test_a_function_that_always_crashes_is_given_up_but_one_bad_row_is_not(code, last, failures):
    batch = {"prompts": [""] * 24, "completions": ["os._exit(3)"] * 12 + [last] * 12}
    with reward_process_for(code, "rewards.py:each") as reward_process:
        assert len(compute_with_retries(reward_process, batch, {}, group_size=12).failures) == failures
    lone_calls = (code / "log").read_text().split().count("1")
    assert lone_calls == (MAX_FRUITLESS_RESTARTS if failures == 24 else 12)


def test_reward_code_gets_only_the_variables_that_python_needs_or_the_user_names(code, monkeypatch):
    names = ["HF_TOKEN", "PULSE_INVITE", "PYTHON_API_KEY", "https_proxy", "JUDGE_KEY", "PATH"]
    for name in names[:-1]:
        monkeypatch.setenv(name, "secret")
    batch = {"prompts": names, "completions": [f"{name!r} in os.environ" for name in names]}
    with closing(
        RewardProcess(TaskSettings(reward_funcs="rewards.py:each"), code, variables=["JUDGE_KEY"])
    ) as reward_process:
        assert reward_process.compute(batch, {}) == {"each": [0, 0, 0, 0, 1, 1]}


def test_a_hang_does_not_outlive_a_trainer_that_is_killed(code):
    script = f"""
from pathlib import Path
from pulse_swarm.envs.reward_workers.process import RewardProcess, TaskSettings
settings = TaskSettings(reward_funcs="rewards.py:scripted", reward_timeout_seconds=99)
RewardProcess(settings, Path(), Path("log")).compute({{"prompts": [""], "completions": [{HANG!r}]}}, {{}})
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=code) as trainer:
        wait_until(lambda: (code / "log").exists() and (code / "log").read_text().endswith("\n"), "the hang")
        started = started_processes(code)
        trainer.kill()
    assert len(started) == 2
    wait_until(lambda: not any(map(is_running, started)), "all of the reward code to end", seconds=30)


@pytest.mark.parametrize(
    ("function", "message"),
    [("rewards.py:absent", "no attribute 'absent'"), ("rewards.py:HALF", "not a function"), ("nowhere:f", "Install")],
)
def test_a_function_that_cannot_be_loaded_is_explained(code, function, message):
    with reward_process_for(code, function) as reward_process, pytest.raises(RewardError, match=message):
        reward_process.start()


def test_trls_own_reward_functions_run(code):
    (code / "made.py").write_text("from trl.rewards import get_soft_overlong_punishment as get\nbrief = get(4, 2)")
    texts = [r"<think>Halve it.</think> \boxed{\frac{1}{2}}", r"\boxed{2}", "4"]
    batch = {
        "prompts": [[{"role": "user", "content": "?"}]] * 3,
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": [[1], [1, 2, 3], [1] * 5],
        "solution": ["0.5", "0.5", "nothing to parse"],
    }
    with reward_process_for(
        code, "trl.rewards:think_format_reward", "trl.rewards:accuracy_reward", "made.py:brief"
    ) as reward_process:
        found = reward_process.compute(batch, {})
    assert isnan(found["accuracy_reward"].pop())
    assert found == {"think_format_reward": [1, 0, 0], "accuracy_reward": [1, 0], "brief": [0, -0.5, -1]}
