import pytest
from hypothesis import given
from hypothesis import strategies as st

from pulse_swarm.rewards import BUILT_IN, exact_match, format_check, last_number, math_answer

WORKED = "She has 4 * 300 = <<4*300=1200>>1,200 and then 34 more.\n#### 1,234"


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("So she has 1234.", WORKED),
        ("#### 1,234", WORKED),
        ("It comes to **$1,234.00** in all", WORKED),
        (r"\boxed{1{,}234} after 2 steps", WORKED),
        (r"$\boxed{\$1,234}$ is 3 more", 1234),
        (r"First \boxed{7}, no: \boxed{1234 \text{ dollars}}", "1234"),
        ("#### 1234\nQuestion 2 is next", 1234.0),
        ("#### Step 1\nAdd them: 1234", "1234"),
        ("<answer>1234</answer> 5", "1234"),
        ("<answer>She has 1234 now</answer> 5", "1234"),
        ("A: -5", "-5"),
        ("it is \u22125", r"\boxed{-5}"),
        ("-$5", "#### -5"),
        ("7-5", "5"),
        (".5", "1/2"),
        (r"\boxed{-\dfrac{1}{2}}", "-0.5"),
        (r"\boxed{x = 3}", "3"),
        (r"\boxed{25\%}", "25"),
        (r"\boxed{2 \sqrt{3}}", r"Hence $\boxed{2\sqrt{3}}$."),
        ("18", "She sells 9 eggs at 2 each, and so she makes 18."),
    ],
)
def test_math_answer_accepts(completion, answer):
    assert math_answer(completions=[completion], answer=[answer]) == [1]
    assert math_answer(completions=[[{"role": "assistant", "content": completion}]], answer=[answer]) == [1]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("1200", WORKED),
        ("234", WORKED),
        ("1234 or 1235", WORKED),
        (r"\boxed{7} though 1234 is near", WORKED),
        (r"\boxed{1234, 7}", "7"),
        (r"\boxed{\sqrt{2}}", "2"),
        (r"\boxed{2 \pi}", "2"),
        (r"\boxed{2+3}", "5"),
        ("3", r"\boxed{2\sqrt{3}}"),
        ("1/2", "2"),
        ("1/0", "0"),
        ("-5", "5"),
        ("", ""),
        ("__import__('sys').exit(3)", "5"),
    ],
)
def test_math_answer_refuses(completion, answer):
    assert math_answer(completions=[completion], answer=[answer]) == [0]


@pytest.mark.parametrize("piece", ["9", "1,", "\\boxed{", "####", "\\frac{1", "\\text{", " ", "a ", "1e9", "-"])
def test_a_long_and_hostile_completion_scores_nothing(piece):
    for function in (math_answer, exact_match, last_number):
        assert function(completions=[piece * 50_000], answer=["5"]) == [0]


@given(*[st.lists(st.sampled_from([*"0179.,/-e${} \n", "\\boxed{", "####", "\\frac", "\u0663"])).map("".join)] * 2)
def test_any_text_gets_a_reward(completion, answer):
    assert all(function(completions=[completion], answer=[answer]) in ([0], [1]) for function in BUILT_IN.values())


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("2 + 3 = 5.", "5", 1),
        ("5 + 1", "5", 0),
        ("7-5", "5", 1),
        ("it is -5", "5", 0),
        ("$1,234.50", "#### 1234.5", 1),
        ("3,4", 4, 1),
        ("five", "five", 0),
    ],
)
def test_last_number(completion, answer, reward):
    assert last_number(completions=[completion], answer=[answer], prompts=[""]) == [reward]


def test_exact_match():
    assert exact_match(completions=[" Paris\n", "paris", "4"], answer=["Paris", "Paris", 4]) == [1, 0, 1]


def test_format_check():
    texts = [r"So \boxed{4}.", "#### 4", "<answer>\n4</answer>", "4", r"\boxed{4", r"\boxed{}"]
    assert format_check(completions=texts) == [1, 1, 1, 0, 0, 0]
    assert format_check(completions=texts, format_pattern="<answer>.*</answer>") == [0, 0, 1, 0, 0, 0]
