"""The built-in rewards read strangers' text: in bounded time and memory, from any thread, and never as code."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pulse_swarm import rewards
from pulse_swarm.rewards import format_check, math_answer
from pulse_swarm.rewards.worker import LimitedWorker

SYMBOLIC = ([r"\boxed{\sqrt{8}}", r"\boxed{\sqrt{7}}"], [r"2\sqrt2"] * 2)


def run_python(code: str) -> str:
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_a_completion_that_would_never_finish_costs_only_itself():
    assert math_answer([r"\boxed{9^{9^{9^9}}}", *SYMBOLIC[0]], [r"2\sqrt2"] * 3) == [0, 1, 0]


def test_a_pattern_that_backtracks_costs_only_that_completion():
    assert format_check(["a" * 100, "aab"], format_pattern="(a+)+b") == [0, 1]


@pytest.mark.parametrize(
    "piece", ["9", "1,", "\\boxed{", "####", "\\frac{1", "\\text{", " ", "a ", "1e9", "-", "\\(", "((1)", "<<", "$"]
)
def test_megabytes_of_text_get_a_reward_of_0(piece):
    for name in ("math_answer", "exact_match", "last_number"):
        assert getattr(rewards, name)(completions=[piece * 2_000_000], answer=["5"]) == [0]


def test_the_end_of_a_long_completion_is_read():
    assert math_answer(["So far so good. " * 100_000 + r"\boxed{5}"], ["5"]) == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on memory")
def test_a_worker_that_takes_too_much_memory_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "greedy.py").write_text(
        "from pulse_swarm.rewards.worker import serve\nserve(lambda size: len(bytes(int(size))) > 0)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    allocates = LimitedWorker("greedy")
    assert [allocates(str(size)) for size in (1 << 20, 1 << 30, 1 << 20)] == [True, False, True]


def test_a_worker_that_cannot_start_raises_rather_than_returning_false():
    with pytest.raises(RuntimeError, match="did not start"):
        LimitedWorker("pulse_swarm.rewards.no_such_module")("")


def test_a_killed_worker_is_replaced():
    math_answer(*SYMBOLIC)
    (worker,) = (child for child in psutil.Process().children() if _is_symbolic_worker(child))
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert math_answer(*SYMBOLIC) == [1, 0]


def _is_symbolic_worker(process: psutil.Process) -> bool:
    return process.status() != psutil.STATUS_ZOMBIE and "pulse_swarm.rewards.symbolic" in process.cmdline()


def test_any_thread_may_compute_rewards():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: math_answer(*SYMBOLIC), range(8))) == [[1, 0]] * 8


def test_the_callers_alarm_is_left_alone():
    handler = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    timer = signal.setitimer(signal.ITIMER_REAL, 10_000)
    try:
        assert math_answer(*SYMBOLIC) == [1, 0]
        assert signal.getsignal(signal.SIGALRM) is signal.SIG_IGN
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 9_000
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def test_plain_numbers_need_neither_sympy_nor_a_worker():
    code = """
import sys, psutil
from pulse_swarm.rewards import math_answer
rewards = math_answer(["7", "3 + 4 = 8", "3 + 4", "No idea", "+", ""], [7] * 6)
print(rewards, "sympy" in sys.modules, psutil.Process().children())
"""
    assert run_python(code) == "[1.0, 0.0, 0.0, 0.0, 0.0, 0.0] False []"


def test_no_completion_is_run_as_code(tmp_path):
    file = tmp_path / "ran"
    spelled = "+".join(f"chr({ord(character)})" for character in str(file))
    programs = [f"open('{file}','w')", f"__import__('os').mknod('{file}')", f"open({spelled},chr(119))"]
    places = ["@", r"\boxed{@}", "The answer is $1+@$", r"\boxed{\text{@}}", r"\boxed{\gcd(\variable{@}, 2)}"]
    texts = [place.replace("@", program) for place in places for program in programs]
    assert not any(math_answer(texts * 2, ["5"] * len(texts) + ["x+1"] * len(texts)))
    assert not any(math_answer(["x+1"] * len(texts), texts))
    assert not file.exists()


def test_sympy_itself_cannot_run_code_in_the_worker(tmp_path):
    code = f"""
import sympy
from pulse_swarm.rewards.symbolic import prepare
prepare()
for run in (sympy.sympify, sympy.parse_expr, lambda text: sympy.lambdify([], text)()):
    try:
        run("open({str(tmp_path / "ran")!r}, 'w')")
    except PermissionError:
        print("refused", end=" ")
"""
    assert run_python(code) == "refused refused refused"
    assert not (tmp_path / "ran").exists()
