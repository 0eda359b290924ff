"""Builds rows from a table: which columns make the prompt, and which is the answer."""

import json
import re
import unicodedata
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pulse_swarm.envs.datasets.cells import Column, as_options, as_text, describe_columns, find_column, unpacked
from pulse_swarm.envs.datasets.rows import Messages, Prompt, Row, Rows, store_rows, text_of
from pulse_swarm.envs.datasets.table import OnProgress, Record, Table, folded, is_blank, no_progress, tracked
from pulse_swarm.errors import UserError
from pulse_swarm.rewards.code_cases import TEST_COLUMNS

PROMPT_NAMES = ("prompt", "question", "problem")
ANSWER_NAMES = ("answer", "reward_model.ground_truth", "solution")  # the second is verl's
# Reward functions get these anyway.
RESERVED_NAMES = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
# About 250,000 tokens. Tokenizing takes some 60 bytes of memory a character, so this is checked first.
MAX_PROMPT_CHARACTERS = 1_000_000

# `\boxed{answer}` shows the model a format. Filling it in would give the answer away.
FIELD = re.compile(r"(?<!\\boxed)\{([^{}]+)\}")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Columns:
    """The columns that a user has named, in any letter case. One that is None is guessed."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None
    """Each `{column}` in it is filled in. Other braces stay, so that it can contain \\boxed{}."""
    answers_as_text: bool = True
    seeds_environment: bool = False
    """Whether an environment is reset with each row, and so may supply the prompt."""

    @property
    def names(self) -> list[str]:
        """The column names to look for in a header."""
        given = [*filter(None, (self.prompt, self.answer)), *FIELD.findall(self.template or "")]
        return [*given, *(name.partition(".")[0] for name in given), *PROMPT_NAMES, *ANSWER_NAMES, *TEST_COLUMNS]

    def resolve(self, table: Table) -> "RowBuilder":
        """Finds the columns in a table, or raises `UserError` with those that it has."""
        if not table.size:
            raise UserError(f'{table.source} has no rows. Write some like {{"prompt": "What is 2+3?", "answer": "5"}}.')
        answer, listed = _find(self.answer, ANSWER_NAMES, table), describe_columns(table)
        prompt = None if self.template else _find(self.prompt, PROMPT_NAMES, table)
        fields = {name: found for name in FIELD.findall(self.template or "") if (found := find_column(name, table))}
        if self.template and not fields:
            raise UserError(f"prompt_template has no column of {table.source} in braces. {listed}")
        if not (self.template or prompt or (self.seeds_environment and not self.prompt)):
            names = repr(self.prompt) if self.prompt else " or ".join(PROMPT_NAMES)
            raise UserError(
                f"{table.source} has no column named {names}. {listed} Choose one with prompt_column or, "
                "if those are the cells of a row, add a header."
            )
        if self.answer and not answer:
            raise UserError(f"{table.source} has no column named {self.answer!r} for answer_column. {listed}")
        reserved = (*RESERVED_NAMES, *["environments"] * self.seeds_environment)
        if clash := next((name for name in reserved if name in table.columns and prompt != Column((name,))), None):
            raise UserError(f"{table.source} has a column {clash!r}, which reward functions get anyway. Rename it.")
        return RowBuilder(table, prompt, answer, self.template, fields, self.answers_as_text, self.seeds_environment)


@dataclass(frozen=True)
class RowBuilder:
    """A table with its prompt and answer columns, which builds a row from each record."""

    table: Table
    prompt: Column | None
    answer: Column | None
    template: str | None
    fields: Mapping[str, Column]
    """The template's columns, by what stands in its braces."""
    answers_as_text: bool
    seeds_environment: bool = False

    def rows(self, *, need_answers: bool, progress: OnProgress = no_progress) -> Rows:
        """Builds a row from every record, or raises `UserError` for the first that cannot be one."""
        table, numbers = self.table, array("q")
        if need_answers and not self.answer:
            raise UserError(
                f"The reward needs answers, and {table.source} has no column named answer or solution. "
                f"{describe_columns(table)} Choose one with answer_column."
            )
        if self.answer and (ambiguity := table.ambiguities.get(self.answer.name)):
            raise UserError(ambiguity)
        others = [name for name in table.columns if folded(name) != "prompt" and name not in RESERVED_NAMES]

        def build() -> Iterator[Row]:
            for record in tracked(table.records(), "reading the rows", table.size, progress):
                columns = {name: record.fields.get(name) for name in others}
                if self.answer:
                    columns["answer"] = self._answer(record, self.answer, need_answers)
                numbers.append(record.number)
                prompt = _checked_prompt(self._prompt(record, columns.get("answer")), record.place)
                yield Row(prompt, columns, seeds_environment=self.seeds_environment)

        label = table.sample[0].label
        return store_rows(build(), lambda index: f"{label} {numbers[index]}")

    def _answer(self, record: Record, column: Column, is_needed: bool) -> Any:
        answer = column.cell(record)
        is_nested, is_error = isinstance(answer, list | dict), _SPREADSHEET_ERROR.fullmatch(str(answer))
        if is_needed and (is_blank(answer) or is_nested or is_error):
            part = next(iter(answer), 0) if isinstance(answer, dict) else 0
            hint = (
                f'To take one part of it, name the column "{column.name}.{part}".'
                if is_nested
                else _describe_filled(record)
            )
            raise UserError(f'{record.place} needs text or a number under "{column.name}". {hint}')
        if is_blank(answer):
            return None
        if isinstance(answer, str):
            return _composed(answer)
        return as_text(answer) if self.answers_as_text and isinstance(answer, int | float | Decimal) else answer

    def _prompt(self, record: Record, answer: object) -> Prompt:
        if self.prompt:
            return _as_prompt(_required_cell(self.prompt, record), record.place)
        if not self.template:
            return ""
        cells = {name: _required_cell(column, record) for name, column in self.fields.items()}
        chats = {name: _messages(cell, record.place) for name, cell in cells.items() if _is_conversation(cell)}
        texts = {name: as_options(cell, answer) or as_text(cell) for name, cell in cells.items() if name not in chats}
        if not chats:
            return self._fill(texts)
        # The template goes around the last message of the user, and the others stay.
        (name, messages), *more = chats.items()
        turns = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if more or not turns:
            raise UserError(f"{record.place}: prompt_template takes one column of messages, with one from the user.")
        asked = messages[turns[-1]] | {"content": self._fill(texts | {name: text_of(messages[turns[-1]])})}
        return [*messages[: turns[-1]], asked, *messages[turns[-1] + 1 :]]

    def _fill(self, texts: Mapping[str, str]) -> str:
        return FIELD.sub(lambda field: texts.get(field[1], field[0]), self.template or "")


def _find(given: str | None, guesses: Sequence[str], table: Table) -> Column | None:
    return next(filter(None, (find_column(name, table) for name in ([given] if given else guesses))), None)


def _required_cell(column: Column, record: Record) -> Any:
    if is_blank(value := column.cell(record)):
        raise UserError(f'{record.place} needs some text under "{column.name}". {_describe_filled(record)}')
    return value


def _is_conversation(value: Any) -> bool:
    if isinstance(value, str):
        return _MESSAGES.match(value) is not None
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _as_prompt(value: Any, place: str) -> Prompt:
    return _messages(value, place) if isinstance(value, list | dict) or _is_conversation(value) else as_text(value)


def _messages(value: Any, place: str) -> Messages:
    with suppress(AttributeError, KeyError, TypeError):
        messages = unpacked(value)
        if all(isinstance(message["role"], str) for message in messages) and "".join(map(text_of, messages)).strip():
            return list(messages)
    raise UserError(f'{place} needs a prompt that is text, or messages like [{{"role": "user", "content": "2+3?"}}].')


def _checked_prompt(prompt: Prompt, place: str) -> Prompt:
    """Returns the prompt with its accents composed. Raises `UserError` if no tokenizer should be given it."""
    text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UserError(
            f"{place} has a prompt of {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. "
            "Shorten it, or remove that row."
        )
    if text.isascii():
        return prompt
    if _SURROGATE.search(text):
        raise UserError(f"{place} has half of a Unicode character in its prompt. Remove it.")
    if isinstance(prompt, str):
        return _composed(prompt)
    return [
        each | {"content": _composed(each["content"])} if isinstance(each.get("content"), str) else each
        for each in prompt
    ]


def _composed(text: str) -> str:
    """Joins letters and accents that were saved apart, as macOS does. Unicode counts the two as the same text."""
    return composed if len(composed := unicodedata.normalize("NFC", text)) < len(text) else text


def _describe_filled(record: Record) -> str:
    filled = [repr(name) for name, value in record.fields.items() if not is_blank(value)]
    return f"It has: {', '.join(filled) or 'nothing'}."
