"""`init` picks a reward that fits, and stops where the prompts are plainly not the task."""

import json
import re
import shlex

import pytest

from pulse_swarm.config.draft import Draft
from pulse_swarm.config.new_run import OwnData, create_run
from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.errors import UserError
from pulse_swarm.rewards import code_tests

SPLIT = [
    {"ID": "a", "Body": "Ann has 4 pens and gets 2.", "Question": "How many now?", "Answer": 6.0},
    {"ID": "b", "Body": "Bo has 9 pens and loses 1.", "Question": "How many now?", "Answer": 8.0},
]
SUMS = [{"question": f"{number}+1?", "answer": number + 1} for number in range(200)]


@pytest.fixture
def init(tmp_path):
    def init(rows, rewards=(), skips_checks=False, **columns):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data, init.printed = OwnData(str(tmp_path / "a.jsonl"), Columns(**columns), skips_checks=skips_checks), []
        return Draft.read(create_run(tmp_path / "run", data=data, rewards=rewards, say=init.printed.append).path)

    return init


@pytest.mark.parametrize(
    ("answer", "reward"),
    [(5, "math_answer"), ("C", "math_answer"), (r"\sqrt{x}", "math_answer"), ("Paris", "exact_match")],
)
def test_the_reward_fits_the_answers(init, answer, reward):
    assert init([{"Problem": "a", "solution": answer}]).file.task.reward_funcs == (reward,)


def test_without_answers_it_asks_unless_a_reward_is_named(init, tmp_path):
    with pytest.raises(UserError, match=r"(?s)Which column.*'label', 'label.value'.*--answer-column.*--reward"):
        init([{"prompt": "a", "label": {"value": 1}}])
    assert not (tmp_path / "run").exists()
    assert init([{"prompt": "a"}], ["format_check"]).file.answer_column is None


@pytest.mark.parametrize(
    ("rows", "missing"),
    [
        (SPLIT, "Ann has 4 pens"),
        (
            [{"setup" if name == "Body" else name: cell for name, cell in row.items()} for row in SPLIT],
            "Ann has 4 pens",
        ),
        ([{"question": "Which is even?", "options": ["A)3", "B)4"], "answer": "B"}], "B)4"),
        ([{"question": "Which is even?", "picks": ["three", "four"], "answer": "B"}], "B) four"),
        ([{"question": "Even?", "choices": {"text": ["3", "4"], "label": ["A", "B"]}, "answer": "B"}], "B) 4"),
        ([{"question": "Which is even?", "A": "three", "B": "four", "answer": "B"}], "B) four"),
        ([{"question": "Who left?", "context": "Bo left early.", "answer": "Bo"}], "Bo left early."),
        ([{"question": "2+3?", "system": "Be brief.", "answer": 5}], "Be brief."),
    ],
)
def test_half_a_question_stops_it_and_the_template_that_it_suggests_fixes_that(init, tmp_path, rows, missing):
    with pytest.raises(UserError, match="prompt_template such as") as stop:
        init(rows)
    assert not (tmp_path / "run").exists()
    (template,) = shlex.split(re.search("such as ('.*')", str(stop.value))[1])
    draft = init(rows, template=template)
    assert (missing in draft.rows[0].prompt, draft.notes) == (True, [])


@pytest.mark.parametrize(
    ("rows", "template", "message"),
    [
        (SPLIT, "{Bodyy} {Question}", r"\{Bodyy\}, which is no column.*Did you mean \{Body\}"),
        (SPLIT, "{Body}{Qestion}", r"Did you mean \{Question\}"),
        (SPLIT, "{Body} {{Question}}", "outer braces"),
        (SPLIT, r"{Body}\n{Question}", "two characters"),
        (SPLIT, "{Body} {Question} Say {answer}.", "puts the answer into each prompt"),
        ([{"question": "a", "choices": ["x", "y"], "answer": 1}], "{question} {choices}", "places in the list"),
        ([{"question": "a", "answer": "\frac{1}{2}"}], None, "line 1 has a control character"),
        ([{"question": "a", "answer": 1}, {"question": "a", "answer": 2}], None, r"'1' \(.*line 1\) and '2'"),
    ],
)
def test_other_plain_mistakes_stop_it_unless_told_otherwise(init, rows, template, message):
    with pytest.raises(UserError, match=f"(?s){message}.*--skip-checks"):
        init(rows, template=template)
    assert re.search(message, "\n".join(init(rows, template=template, skips_checks=True).notes))


@pytest.mark.parametrize(
    ("rows", "template"),
    [
        (SPLIT, r'{Body} {Question} Use \boxed{answer}, \text{questions}, x^{2} or {"a": 1}.'),
        ([{"question": "Even? A) three B) four", "options": ["three", "four"], "answer": "B"}], None),
        ([{"question": "a", "input": "", "tags": ["x", "y"], "answer": 1}], None),
        ([{"problem": "a", "solution": r"So \boxed{1}."}, {"problem": "a", "solution": "Thus\n#### 1"}], None),
    ],
)
def test_whole_questions_get_no_note(init, rows, template):
    assert init(rows, template=template).notes == []


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"question": "0+1?", "answer": 2}, "One prompt has the answers '1'"),
        ({"question": "a", "answer": "unknown"}, "line 201 has 'unknown'"),
        ({"question": "a", "answer": "0,5"}, "write it with a decimal point"),
    ],
)
def test_one_odd_row_among_many_gets_a_note(init, row, note):
    (found,) = init([*SUMS, row]).notes
    assert note in found and note in init.printed[0]


STUB = 'def double(x):\n    """Doubles {x}."""\n'
PAIRS = json.dumps({"inputs": ["2"], "outputs": ["4"]})
DOUBLES = "```python\ndef double(x):\n    return 2 * x\n```"


@pytest.mark.parametrize(
    ("row", "shown", "reply"),
    [
        (
            {"text": "Double.", "code": "", "test_list": ["assert double(2) == 4"]},
            "Double.\nIt must pass this test:\nassert d",
            DOUBLES,
        ),
        ({"prompt": "Double.", "Tests": ["assert double(2) == 4"], "solution": "x"}, "assert double(2)", DOUBLES),
        (
            {"prompt": STUB, "entry_point": "double", "test": "def check(f):\n    assert f(2) == 4"},
            f"```python\n{STUB.rstrip()}",
            "    return 2 * x",
        ),
        (
            {"question": "Double.", "solutions": "[]", "input_output": PAIRS},
            "standard input",
            "print(2 * int(input()))",
        ),
    ],
)
def test_programming_tasks_get_code_tests_and_a_prompt_that_says_what_those_expect(init, row, shown, reply):
    draft = init([row])
    (row,), task = draft.rows, draft.file.task
    assert (task.reward_funcs, task.custom_code, shown in row.prompt) == (("code_tests",), [], True)
    columns = {name: [cell] * 2 for name, cell in row.columns.items()}
    assert code_tests([reply, reply.replace("2 *", "3 *")], prompts=[row.prompt] * 2, **columns) == [1, 0]


@pytest.mark.parametrize(("tests", "cause"), [([], "tests"), (["f(1) == 1"], "any program would pass")])
def test_a_row_whose_tests_cannot_grade_is_named(init, tests, cause):
    with pytest.raises(UserError, match=f"line 2.*{cause}"):
        init([{"prompt": "a", "tests": ["assert f(1)"]}, {"prompt": "b", "tests": tests}])


def test_a_column_that_is_only_called_test_makes_no_programming_task(init):
    assert init([{"prompt": "1+1?", "answer": 2, "test": "yes"}]).file.task.reward_funcs == ("math_answer",)
