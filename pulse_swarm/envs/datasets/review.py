"""Checks rows that are readable for signs that they are not the task that their author meant."""

import re
import shlex
from array import array
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy

from pulse_swarm.envs.datasets.cells import Column, as_text, column_names, describe_columns, find_column, unpacked
from pulse_swarm.envs.datasets.columns import FIELD, RowBuilder
from pulse_swarm.envs.datasets.rows import Row, text_of
from pulse_swarm.envs.datasets.table import OnProgress, folded, is_blank, no_progress, tracked
from pulse_swarm.rewards.answers import is_math, marked

# Public data sets have a few bad rows. A fault in at least this share of them is one of the whole file.
SERIOUS_SHARE = 0.01
NEAR_MISS = 0.75
SHOWN_CHARACTERS = 40

# JSON and TOML read the start of `\boxed` or `\frac` as a control character, unless the backslash is doubled.
LOST_BACKSLASH = re.compile(r"\x08[a-z]|\x0c(rac|box|orall)|\t(imes\b|ext(bf)?\{|heta\b|frac\b)|\r(ight|ho\b)")

_OPTIONS = re.compile(r"(\w+_)?(options|choices|endings|candidates|alternatives|distractors)")
_ONE_OPTION = re.compile(r"(op|option|choice|distractor)[ _]?[a-j\d]")
_CONTEXT = re.compile(r"context|passage|paragraph|article|story|body|premise|input|system|system_prompt")
_LATEX_BEFORE = re.compile(r"(\\[A-Za-z]+|[}^_])$")
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})|-?0,\d+")


class DataIssue(NamedTuple):
    """Something about the data that the organiser should know."""

    text: str
    is_serious: bool = False
    """Whether the run would plainly train on the wrong thing. `init` stops at such an issue."""


def review(
    builder: RowBuilder, rows: Sequence[Row], rewards: Sequence[str], progress: OnProgress = no_progress
) -> list[DataIssue]:
    """Returns the issues in the data. `rewards` are the names of the run's reward functions."""
    table = builder.table
    issues = [DataIssue(note) for note in table.notes]
    issues += (DataIssue(f"{text} Until then, that column stays text.") for text in table.ambiguities.values())
    issues += _template_mistakes(builder)
    if any(issue.is_serious for issue in issues):  # the prompts are not yet those that were meant
        return issues
    if not builder.seeds_environment:  # whose `reset` may add any column to the prompt
        issues += [*_parts_left_out(builder, rows), *_numbered_options(builder, rewards)]
    return issues + list(_suspect_rows(builder, rows, "math_answer" in rewards, progress))


def _template_mistakes(builder: RowBuilder) -> Iterator[DataIssue]:
    template, names = builder.template or "", {folded(name): name for name in column_names(builder.table)}
    for field in FIELD.finditer(template):
        before, column = template[: field.start()], builder.fields.get(field[1])
        if column and column == builder.answer:
            yield DataIssue(f"prompt_template has {field[0]}, which puts the answer into each prompt.", True)
        elif _LATEX_BEFORE.search(before.removesuffix("{")) and not any(
            before.endswith(f"{{{name}}}") for name in builder.fields
        ):
            continue
        elif column and before.endswith("{") and template.startswith("}", field.end()):
            yield DataIssue(
                f"prompt_template has {{{field[0]}}}, whose outer braces would stay. Write {field[0]}.", True
            )
        elif not column and re.fullmatch(r"\w[\w .!:\[\]-]+", field[1].strip()):
            close = get_close_matches(folded(re.split(r"[!:\[]", field[1])[0]), names, 1, NEAR_MISS)
            hint = f" Did you mean {{{names[close[0]]}}}? {describe_columns(builder.table)}" if close else ""
            yield DataIssue(
                f"prompt_template has {field[0]}, which is no column and stays as it is.{hint}", bool(close)
            )
    if re.search(r"\\n(?![a-z])", template):
        yield DataIssue(
            r"prompt_template has \n as two characters. For a line break, type one inside the quotes.", True
        )


def _parts_left_out(builder: RowBuilder, rows: Sequence[Row]) -> Iterator[DataIssue]:
    """Finds options, passages and system prompts that are in a column but not in the prompts."""
    table, pairs = builder.table, list(zip(builder.table.sample, rows, strict=False))
    has_letters = all(re.fullmatch(r"\(?[A-Ja-j]\)?", str(row.columns.get("answer"))) for _, row in pairs)
    left_out = []
    for column in _unused(builder):
        name, cells = folded(column.path[-1]), [(unpacked(column.cell(record)), row) for record, row in pairs]
        is_options = bool(_OPTIONS.fullmatch(name) or _ONE_OPTION.fullmatch(name))
        if has_letters and not is_options:
            is_options = bool(re.fullmatch("[a-j]", name)) or all(isinstance(c, list) and len(c) > 1 for c, _ in cells)
        lacking = [row for cell, row in cells if not is_blank(cell) and not _is_within(cell, row)]
        if (is_options or _CONTEXT.fullmatch(name)) and len(lacking) > len(cells) / 4:
            left_out.append(column.name)
    if left_out:
        yield DataIssue(
            f"The prompts leave out {', '.join(map(repr, left_out))} of {table.source}, which the model seems to need. "
            f"{_template_with(builder, left_out)}",
            True,
        )


def _numbered_options(builder: RowBuilder, rewards: Sequence[str]) -> Iterator[DataIssue]:
    """Finds answers that are places in a list of options, which a built-in reward would take for the answers."""
    records = builder.table.sample
    if not builder.answer or any(":" in name for name in rewards):
        return
    answers = [as_text(builder.answer.cell(record)) for record in records]
    for column in (Column((name,)) for name in builder.table.columns if _OPTIONS.fullmatch(folded(name))):
        pairs = list(zip(answers, (unpacked(column.cell(record)) for record in records), strict=True))
        are_places = all(
            isinstance(options, list) and answer in map(str, range(len(options) + 1)) for answer, options in pairs
        )
        if are_places and not all(answer in map(as_text, options) for answer, options in pairs):
            yield DataIssue(
                f"The answers under {builder.answer.name!r} seem to be places in the list {column.name!r}, which the "
                "model cannot know. Write them as letters (A for the first), or bring a reward of your own.",
                True,
            )


def _suspect_rows(
    builder: RowBuilder, rows: Sequence[Row], expects_math: bool, progress: OnProgress
) -> Iterator[DataIssue]:
    prompts, answers = array("q"), array("q")
    garbled, not_math, commas = array("q"), array("q"), array("q")
    for index, row in enumerate(tracked(rows, "checking the rows", len(rows), progress)):
        answer = as_text(row.columns.get("answer"))
        prompts.append(hash(row.key))
        answers.append(hash(_final(answer)))
        if LOST_BACKSLASH.search(row.question) or LOST_BACKSLASH.search(answer):
            garbled.append(index)
        if expects_math and not is_math(answer):
            not_math.append(index)
        elif expects_math and _DECIMAL_COMMA.fullmatch(answer):
            commas.append(index)

    def first(indices: Sequence[int]) -> str:
        return f"{rows[indices[0]].place} has {_answer_of(rows[indices[0]])}"

    yield from _conflicts(builder, rows, numpy.asarray(prompts), numpy.asarray(answers))
    if garbled:
        text = rf"{rows[garbled[0]].place} has a control character where LaTeX has a backslash. In JSON, write \\frac"
        yield DataIssue(
            rf"{text} for \frac. Rows like it: {len(garbled):,}.", len(garbled) >= SERIOUS_SHARE * len(rows)
        )
    if not_math:
        yield DataIssue(
            f"{len(not_math):,} of the answers are neither mathematics nor marked as final: {first(not_math)}."
        )
    if commas:
        text = f"{len(commas):,} of the answers are read as lists of two numbers: {first(commas)}."
        yield DataIssue(f"{text} If that is one number, write it with a decimal point.")


def _conflicts(
    builder: RowBuilder, rows: Sequence[Row], prompts: numpy.ndarray, answers: numpy.ndarray
) -> Iterator[DataIssue]:
    """Finds equal prompts with different answers, from the hashes of both."""
    by_prompt = numpy.lexsort((answers, prompts))
    clashes = numpy.flatnonzero((numpy.diff(prompts[by_prompt]) == 0) & (numpy.diff(answers[by_prompt]) != 0))
    if not len(clashes):
        return
    place = clashes[numpy.argmin(by_prompt[clashes])]
    one, other = (rows[int(index)] for index in sorted(by_prompt[place : place + 2]))
    differing = [
        column.name
        for column in _unused(builder)
        if len(column.path) == 1 and isinstance(cell := one.columns.get(column.name), str | list | dict)
        if cell != other.columns.get(column.name) and not re.search(r"(^|_)(uu)?id$", folded(column.name))
    ]
    advice = (
        f"They differ in {', '.join(map(repr, differing))}. {_template_with(builder, differing[:1])}"
        if differing
        else describe_columns(builder.table)
    )
    yield DataIssue(
        f"One prompt has the answers {_answer_of(one)} ({one.place}) and {_answer_of(other)} ({other.place}), "
        f"so it may not be the whole question. Rows like these: {len(clashes):,}. {advice}",
        len(clashes) >= SERIOUS_SHARE * len(rows),
    )


def _unused(builder: RowBuilder) -> list[Column]:
    """Returns the columns, and the parts of nested ones, that are in neither the prompt nor the answer."""
    used = [column.path for column in (builder.prompt, builder.answer, *builder.fields.values()) if column]
    found = filter(None, (find_column(name, builder.table) for name in column_names(builder.table)))
    return [c for c in found if not any(c.path[: len(path)] == path[: len(c.path)] for path in used)]


def _is_within(cell: object, row: Row) -> bool:
    """Returns whether the prompt has the cell's text, or the last item of it."""
    while isinstance(cell, list | dict) and cell:
        cell = cell.get("text", list(cell.values())[-1]) if isinstance(cell, dict) else cell[-1]
    prompt = row.prompt if isinstance(row.prompt, str) else " ".join(map(text_of, row.prompt))
    return not cell or " ".join(as_text(cell).split()[-8:]) in " ".join(prompt.split())


def _template_with(builder: RowBuilder, names: Sequence[str]) -> str:
    """Returns advice on a template that has these columns too: passages before the question, and options after it."""
    own = builder.template or f"{{{builder.prompt.name if builder.prompt else ''}}}"
    after = [
        name
        for name in names
        if _OPTIONS.fullmatch(folded(name)) or len(name) == 1 or _ONE_OPTION.fullmatch(folded(name))
    ]
    parts = [*(f"{{{name}}}" for name in names if name not in after), own]
    parts += (f"{name}) {{{name}}}" if len(name) == 1 else f"{{{name}}}" for name in after)
    return f"Use a prompt_template such as {shlex.quote(' '.join(parts))}."


def _final(answer: str) -> str:
    """Returns a solution's final answer, so that two worked solutions that end alike agree."""
    return (marked(answer) or answer).strip().casefold()


def _answer_of(row: Row) -> str:
    return repr(as_text(row.columns.get("answer"))[-SHOWN_CHARACTERS:])
