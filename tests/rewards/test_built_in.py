from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pulse_swarm.rewards import exact_match, format_check, last_number, math_answer
from pulse_swarm.rewards.answers import is_math

GRADERS = [math_answer, last_number, exact_match]


@pytest.mark.parametrize("reward_function", GRADERS)
def test_a_completion_may_be_messages(reward_function):
    contents = ["4", [{"type": "text", "text": "4"}], "5", None]
    completions = [[{"role": "assistant", "content": content}] for content in contents]
    assert reward_function(completions=[*completions, []], answer=[4] * 5, prompts=[""] * 5) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("reward_function", GRADERS)
def test_only_what_follows_the_thinking_counts(reward_function):
    completions = ["<think>3</think>\n4", "3</think>4", "<think>4</think>3", "<think>4", "<think>4</think>", "4<think>"]
    assert reward_function(completions, ["4"] * 6) == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("reward_function", GRADERS)
def test_a_missing_answer_matches_nothing(reward_function):
    assert reward_function(["None", "nan", "", "<think>"], [None, float("nan"), "", " "]) == [0, 0, 0, 0]


@pytest.mark.parametrize("reward_function", [math_answer, last_number])
def test_sums_of_digits_are_rewarded_by_their_result(reward_function):
    forms = ["{c}", " {c}.", "{a} + {b} = {c}", "{a}+{b}={c}", "The answer is {c}.", "{a} plus {b} is {c}."]
    for form, a, b in product(forms, range(10), range(10)):
        completions = [form.format(a=a, b=b, c=c) for c in (a + b, a + b + 1)]
        assert reward_function(completions, [a + b] * 2) == [1, 0], completions


@settings(deadline=None)
@given(*[st.lists(st.sampled_from([*"0179.,/-e${} \n", "\\boxed{", "####", "\\frac", "\u0663"])).map("".join)] * 2)
def test_any_text_gets_a_reward(completion, answer):
    functions = exact_match, format_check, last_number, math_answer
    assert all(function(completions=[completion], answer=[answer]) in ([0], [1]) for function in functions)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("2 + 3 = 5.", "5", 1),
        ("5 + 1", "5", 0),
        ("7-5", "5", 0),
        ("It is 3/2", "1/2", 0),
        ("It is 2/4", "1/2", 1),
        (r"It is $-\frac12$", "-.5", 1),
        (r"So x = \boxed{1.5e3} and that is all", 1500, 1),
        (r"\boxed{3}, and then 4", "4", 1),
        (r"It is \frac{\pi}{4}", r"\frac{\pi}{4}", 1),
        ("It is 4:30.", "4:30", 1),
        ("It is 5:30.", "4:30", 0),
        ("it is -5", "5", 0),
        ("$1,234.50", "#### 1234.5", 1),
        ("3,4", 4, 0),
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


def test_a_mark_counts_only_after_the_thinking_but_a_pattern_sees_it_all():
    texts = [r"<think>\boxed{4}</think>4", r"<think>\boxed{4}", r"<think>4</think>\boxed{4}", "#### Plan\nAdd."]
    assert format_check(texts) == [0, 0, 1, 0]
    assert format_check(texts, format_pattern="<think>.*</think>.+") == [1, 0, 1, 0]


def test_is_math():
    math = ["5", "-1,250.5", "1\u00a0000", "3/4", "12 kg", "So.\n#### 7", r"\frac{\pi}{2}", "x+y", "2, 4", "C", "(b)"]
    words = ["", "Paris", "no", "New York", "Apollo 11", "She left at 5 and never came back.", "7-", "北京", "e-mail"]
    assert [answer for answer in [*math, *words] if is_math(answer)] == math
