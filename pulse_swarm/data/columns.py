"""Giving a table's columns their meaning: which is the prompt, and which the answer."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

from pulse_swarm.data.rows import Prompt, Row, text_of
from pulse_swarm.data.table import Record, Table, folded, is_blank
from pulse_swarm.errors import UserError

PROMPT_NAMES = ("prompt", "question", "problem")
ANSWER_NAMES = ("answer", "solution")
# Reward functions get these anyway.
RESERVED_NAMES = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

_FIELD = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class Columns:
    """Names match in any letter case. One that is None is guessed."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None
    """Each `{column}` in it is filled in. Other braces stay, so that it can speak of \\boxed{}."""
    answers_as_text: bool = True

    @property
    def names(self) -> list[str]:
        """That a header may have."""
        given = [name for name in (self.prompt, self.answer) if name]
        return [*given, *_FIELD.findall(self.template or ""), *PROMPT_NAMES, *ANSWER_NAMES]

    def found_in(self, table: Table) -> Self:
        if not table.records:
            raise UserError(f'{table.source} has no rows. Write some like {{"prompt": "What is 2+3?", "answer": "5"}}.')
        columns = table.columns
        answer = _find(self.answer, ANSWER_NAMES, columns)
        prompt = None if self.template else _find(self.prompt, PROMPT_NAMES, columns)
        there = f"Its columns are: {', '.join(map(repr, columns))}."
        if self.template and not any(_find(name, (), columns) for name in _FIELD.findall(self.template)):
            raise UserError(f"prompt_template has no column of {table.source} in braces. {there}")
        if not (self.template or prompt):
            names = repr(self.prompt) if self.prompt else " or ".join(PROMPT_NAMES)
            raise UserError(f"{table.source} has no column named {names}. {there} Choose one with prompt_column.")
        if self.answer and not answer:
            raise UserError(f"{table.source} has no column named {self.answer!r} for answer_column. {there}")
        if clash := next((name for name in columns if name in RESERVED_NAMES and name != prompt), None):
            raise UserError(f"{table.source} has a column {clash!r}, which reward functions get anyway. Rename it.")
        return replace(self, prompt=prompt, answer=answer)

    def rows(self, table: Table, *, need_answers: bool) -> list[Row]:
        """Follows `found_in`. Every record becomes a row, or is named in an error."""
        columns = table.columns
        if need_answers and not self.answer:
            raise UserError(
                f"The reward needs answers, and {table.source} has no column named {' or '.join(ANSWER_NAMES)}. "
                f"Its columns are: {', '.join(map(repr, columns))}. Choose one with answer_column."
            )
        others = [name for name in columns if folded(name) != "prompt" and name not in RESERVED_NAMES]
        rows = []
        for record in table.records:
            fields = {name: record.fields.get(name) for name in others}
            if self.answer:
                fields["answer"] = self._answer(record, self.answer, need_answers)
            rows.append(Row(self._prompt(record, columns), fields, record.place))
        return rows

    def _answer(self, record: Record, column: str, is_needed: bool) -> Any:
        answer = record.fields.get(column)
        if is_needed and (is_blank(answer) or isinstance(answer, list | dict)):
            raise UserError(f'{record.place} needs text or a number under "{column}". {_has(record)}')
        if is_blank(answer):
            return None
        return _as_text(answer) if self.answers_as_text and isinstance(answer, int | float | Decimal) else answer

    def _prompt(self, record: Record, columns: Sequence[str]) -> Prompt:
        def cell(column: str) -> Any:
            if is_blank(value := record.fields.get(column)):
                raise UserError(f'{record.place} needs some text under "{column}". {_has(record)}')
            return value

        def fill(field: re.Match[str]) -> str:
            return _as_text(cell(column)) if (column := _find(field[1], (), columns)) else field[0]

        prompt = _FIELD.sub(fill, self.template) if self.template else _as_prompt(cell(self.prompt or ""), record.place)
        try:
            json.dumps(prompt, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise UserError(f"{record.place} has half of a Unicode character in its prompt. Remove it.") from None
        return prompt


def _find(given: str | None, guesses: Sequence[str], columns: Sequence[str]) -> str | None:
    for name in [given] if given else guesses:
        if matches := [name] if name in columns else [column for column in columns if folded(column) == folded(name)]:
            return matches[0]
    return None


def _as_prompt(value: Any, place: str) -> Prompt:
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value):  # messages in a cell
        with suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list | dict):
        return _as_text(value)
    with suppress(AttributeError, KeyError, TypeError):
        if all(isinstance(message["role"], str) for message in value) and "".join(map(text_of, value)).strip():
            return list(value)
    raise UserError(f'{place} needs a prompt that is text, or messages like [{{"role": "user", "content": "2+3?"}}].')


def _as_text(value: object) -> str:
    """A spreadsheet or pandas may have made 18.0 of 18."""
    if isinstance(value, float | Decimal) and (number := Decimal(str(value))).is_finite():
        return f"{number.normalize():f}"
    return str(value)


def _has(record: Record) -> str:
    filled = [repr(name) for name, value in record.fields.items() if not is_blank(value)]
    return f"It has: {', '.join(filled) or 'nothing'}."
