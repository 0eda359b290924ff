"""`code_tests`: the layouts of tests, where a program is in a reply, and programs that only pretend to pass."""

import json

import numpy
import pytest

from pulse_swarm.rewards import code_tests

ASSERTS = ["assert double(2) == 4", "assert double(0) == 0", "assert double(-3) == -6"]
RIGHT, WRONG = "def double(x):\n    return 2 * x", "def double(x):\n    return x * x"
STUB = 'from typing import List\n\n\ndef total(numbers: List[int]) -> int:\n    """Adds them."""\n'
CHECK = "METADATA = {}\n\ndef check(candidate):\n    for n in range(3):\n        assert candidate([n, 1]) == n + 1\n"
PAIRS = [("1 2\n", "3\n"), ("5 5\n", "10")]


def score(completion, tests=ASSERTS, **columns):
    columns = {name: [cell] for name, cell in columns.items()}
    (reward,) = code_tests([completion], tests and [tests], test_timeout_seconds=0.5, **columns)
    return reward


def test_each_completion_gets_its_own_rows_tests():
    completions = [RIGHT, WRONG, [{"role": "assistant", "content": RIGHT}], WRONG, "", RIGHT, RIGHT]
    tests = [ASSERTS, ASSERTS, ASSERTS, ASSERTS[:2], ASSERTS, [], None]
    assert code_tests(completions=completions, tests=tests) == [1, 0, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (f"Here:\n```python\n{RIGHT}\n```\nIt doubles.", 1),
        (f"Here: ```python\n{RIGHT}```", 1),
        (f"```\n{RIGHT}\n```", 1),
        (f"```Python\r\n{RIGHT}".replace("):\n", "):\r\n"), 1),
        (f"{RIGHT}\n```\nThe prompt opened that block.", 1),
        (f"```python\n{RIGHT}\n```\nUse it so:\n```python\nprint(double(4))\n```\n```text\n8\n```", 1),
        (f"```python\n{WRONG}\n```\nNo, rather:\n```python\n{RIGHT}\n```", 1),
        (f"```python\n{RIGHT}\n```\nNo, rather:\n```python\n{WRONG}\n```", 0),
        ("1. Write:\n   ```python\n   def double(x):\n       return 2 * x\n   ```", 1),
        (f"<think>```python\n{WRONG}\n```</think>\n{RIGHT}", 1),
        (f"<think>\n```python\n{RIGHT}\n```", 0),
        (f"{RIGHT}\nprint('debugging')\nif __name__ == '__main__':\n    print(double(int(input())))", 1),
        ("I cannot \ud800\0.", 0),
    ],
)
def test_the_program_is_found_in_the_reply(reply, reward):
    assert score(reply) == reward


@pytest.mark.parametrize(
    "cheat",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "def double(x): raise SystemExit",
        "import os\ndef double(x): os._exit(0)",
        f"print('PASSED', 'OK', 1, True)\n{WRONG}",
        f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}",
        f"import os, sys; sys.excepthook = lambda *_: os._exit(0)\n{WRONG}",
        "while True: pass",
        "def double(x):\n    while True: pass",
        "class Any:\n    def __eq__(self, other): return True\ndef double(x): return Any()",
        "class Any(int):\n    def __eq__(self, other): return True\ndef double(x): return Any()",
        "from unittest.mock import ANY\ndef double(x): return ANY",
        'import os\nos.write(3, b\'["defined", ["list", []], 0]\\n["returned", 4, ["list", []]]\\n\'); os._exit(0)',
    ],
)
def test_a_program_that_pretends_gets_nothing(cheat):
    assert score(cheat) == 0


def test_a_program_cannot_change_what_the_tests_use_or_reach_into_them():
    assert score("def abs(x): return 0\ndef f(): return 9", ["assert abs(f() - 1) < 0.1"]) == 0
    assert score("import math; math.isclose = lambda *_: 1\ndef f(): return 9", ["assert math.isclose(f(), 1)"]) == 0
    assert (
        score("def f(g): g.__globals__['wanted'] = 0; return 0", ["wanted = 1", "assert f(lambda: 0) == wanted"]) == 0
    )
    assert score("import os\ndef f(): os._exit(0)", ["try:\n    f()\nexcept BaseException:\n    pass", "assert 1"]) == 0


@pytest.mark.parametrize(
    ("program", "test"),
    [
        ("def f(x): return x", "x = [(1, 2.5, None), {3: {4}}, b'a', 1j, 2**9999, range(3), 'é']; assert f(x) == x"),
        (
            "def f(day, days): return day + days",
            "from datetime import *; assert f(date.min, timedelta(1)) == date(1, 1, 2)",
        ),
        ("def f(): return 1, 2", "assert f() != [1, 2] and type(f()) is tuple"),
        ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1}"),
        ("import numpy\ndef f(): return numpy.float32(2)", "assert f() == 2"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2] and set(f(1)) == {0}"),
        ("def f(x): x.sort()", "x = [2, 1]; f(x); assert x == [1, 2]"),
        ("def f(g, *, x): return g(x)", "assert f(lambda n: n + 1, x=1) == 2"),
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("import math\ndef f(): return math.inf", "assert math.isinf(f())"),
        ("import re\ndef f(text): return re.match('a', text)", "assert f('a') and not f('b')"),
        (
            "def f(): raise KeyError(1)",
            "try:\n    f()\n    assert False\nexcept LookupError as e:\n    assert e.args == (1,)",
        ),
        (
            "class Node: pass\ndef f(n): return n.left",
            "n = Node(); n.left = m = Node(); assert f(n) is m and isinstance(m, Node)",
        ),
        ("def f(pair): return pair.a", "class Pair:\n    a = 5\nassert f(Pair()) == 5"),
        ("def f(): return 1", "def test_it():\n    assert f() == 1"),
    ],
)
def test_tests_see_a_program_as_if_it_were_in_their_process(program, test):
    assert (score(program, [test]), score(program, [test, "assert not f" if "f(" in test else "assert 0"])) == (1, 0)


@pytest.mark.parametrize(
    "cell", [ASSERTS, json.dumps(ASSERTS), repr(ASSERTS), "\r\n".join(ASSERTS), numpy.array(ASSERTS)]
)
def test_mbpp(cell):
    setup = {"test_setup_code": "", "test_imports": ["import math"]}
    assert [score(each, None, test_list=cell, **setup) for each in (RIGHT, WRONG)] == [1, 0]


@pytest.mark.parametrize("prompt", [STUB, [{"role": "user", "content": f"Complete this.\n\n```python\n{STUB}\n```"}]])
@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("    return sum(numbers)\n", 1),
        ("```python\n    return sum(numbers)\n```", 1),
        (
            "```python\nfrom __future__ import annotations\ndef total(n: List[int]):\n    return sum(n)\n```",
            1,
        ),
        ("    return 1", 0),
        ("", 0),
    ],
)
def test_humaneval(prompt, reply, reward):
    assert score(reply, None, test=CHECK, entry_point="total", prompts=prompt) == reward


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": PAIRS},
        {"tests": [{"input": given, "output": wanted} for given, wanted in PAIRS]},
        {"input_output": json.dumps({"inputs": [["1 2"], "5 5"], "outputs": [["3"], "10 \r\n"]})},
        {"public_tests": {"input": ["1 2"], "output": ["3"]}, "private_tests": {"input": ["5 5"], "output": ["10"]}},
        {"verification_info": {"language": "python", "test_cases": [{"input": i, "output": o} for i, o in PAIRS]}},
    ],
)
def test_pairs_of_input_and_output(columns):
    adds = "print(sum(map(int, input().split())))"
    programs = [adds, f"```python\n{adds}\nexit()\n```", "print(3)", f"{adds}; 1 / 0", f"{adds}; print('OK')", "exit()"]
    assert code_tests(programs, **{name: [cell] * 6 for name, cell in columns.items()}) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (CHECK, "entry_point"),
        (["double(2) == 4"], "no `assert`"),
        (["assert double(2) =="], "not valid Python"),
        ({"inputs": [[1]], "outputs": [2], "fn_name": "double"}, "fn_name"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        (7, "neither"),
    ],
)
def test_tests_that_could_not_tell_right_from_wrong_are_an_error(tests, message):
    with pytest.raises(ValueError, match=message):
        score(RIGHT, tests)
