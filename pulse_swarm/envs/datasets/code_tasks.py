"""Recognises data sets of programming tasks, and checks their tests."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from pulse_swarm.envs.datasets.cells import find_column
from pulse_swarm.envs.datasets.columns import PROMPT_NAMES, Columns
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.datasets.table import Table
from pulse_swarm.errors import UserError
from pulse_swarm.rewards.code_cases import TEST_COLUMNS, Cases, cases_of, parsed

_TASK_NAMES = *PROMPT_NAMES, "text", "description", "problem_statement", "instruction"
_CODE_BLOCK = "Answer with one block of Python."


def first_cases(table: Table) -> Cases | None:
    """Returns the first row's tests, if the table has tests that `code_tests` can run."""
    with suppress(ValueError):
        return cases_of(table.sample[0].fields) if table.sample else None
    return None


def with_code_prompt(columns: Columns, table: Table, cases: Cases) -> Columns:
    """Returns columns whose template tells the model what the tests expect of it, unless the user has written one."""
    task = next(filter(None, (find_column(name, table) for name in filter(None, (columns.prompt, *_TASK_NAMES)))), None)
    if columns.template or task is None or (columns.prompt and not find_column(columns.prompt, table)):
        return columns
    if not isinstance(text := task.cell(table.sample[0]), str):  # a conversation has its own instructions
        return replace(columns, prompt=task.name)
    example = next(filter(None, (find_column(f"{name}.0", table) for name in TEST_COLUMNS)), None)
    if cases.pairs:
        template = f"{{{task.name}}}\n\nRead standard input, and print the result. {_CODE_BLOCK}"
    elif cases.entry_point and parsed(text):
        template = f"Complete this function. {_CODE_BLOCK}\n\n```python\n{{{task.name}}}\n```"
    elif example and not cases.entry_point:  # the task's text may not name the function
        template = f"{{{task.name}}}\nIt must pass this test:\n{{{example.name}}}\n{_CODE_BLOCK}"
    else:
        return replace(columns, prompt=task.name)
    return replace(columns, prompt=None, template=template)


def check_tests(rows: Iterable[Row]) -> None:
    """Raises `UserError` for the first row whose tests `code_tests` cannot run."""
    for row in rows:
        try:
            if cases_of(row.columns) is None:
                raise ValueError(f"it has no tests, in a column named one of: {', '.join(TEST_COLUMNS)}")
        except ValueError as error:
            raise UserError(f"code_tests cannot grade {row.place}: {error}.") from None
