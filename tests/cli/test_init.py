"""`init` picks a reward that fits, and stops where the prompts are plainly not the task."""

import json
import re
import shlex

import pytest

from pulse_swarm.config.draft import Draft
from pulse_swarm.config.new_run import OwnData, create_run
from pulse_swarm.envs.datasets.columns import Columns
from pulse_swarm.errors import UserError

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
