"""A run's prompts: reading them, and splitting off the held-out ones."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from pulse_swarm.errors import UserError


@dataclass(frozen=True)
class Row:
    prompt: str
    answer: str


def read_rows(path: Path) -> list[Row]:
    return parse_rows(read_file(path, "Give the path of a JSON Lines file of prompts and answers."), str(path))


def parse_rows(content: bytes, source: str) -> list[Row]:
    """Reads JSON Lines with a `prompt` and an `answer` on each. `source` names the file in errors."""
    text = decode_text(content, source)
    lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1)
    rows = [_parse_row(line, f"{source}, line {number}") for number, line in lines if line.strip()]
    if not rows:
        raise UserError(f'{source} has no rows. Write one a line, like {{"prompt": "What is 2+3?", "answer": "5"}}.')
    return rows


def format_rows(rows: Sequence[Row]) -> str:
    return "".join(json.dumps({"prompt": row.prompt, "answer": row.answer}) + "\n" for row in rows)


def split_rows(rows: Sequence[Row], held_out: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Returns the training rows and the held-out rows. Rows that share a prompt land on the same side."""
    prompts = sorted({row.prompt for row in rows}, key=lambda prompt: blake3(f"{seed}:{prompt}".encode()).digest())
    if held_out >= len(prompts):
        raise UserError(
            f"task.held_out is {held_out}, but the data has only {len(prompts)} different prompts, "
            "which leaves none to train on. Lower it or add data."
        )
    kept_out = set(prompts[:held_out])
    return [row for row in rows if row.prompt not in kept_out], [row for row in rows if row.prompt in kept_out]


def read_file(path: Path, fix: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {fix}") from None


def decode_text(content: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark as Windows writes it."""
    try:
        return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{source}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def _parse_row(line: str, place: str) -> Row:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{place} is not JSON ({error.msg}). The data must have one JSON object a line.") from None
    if not isinstance(fields, dict):
        raise UserError(f"{place} is not a JSON object. The data must have one a line.")
    prompt, answer = fields.get("prompt"), fields.get("answer")
    if not isinstance(prompt, str) or not prompt.strip():
        raise UserError(f'{place} needs some text under "prompt". Its keys are {list(fields)}.')
    if not isinstance(answer, str | int | float):
        raise UserError(f'{place} needs text or a number under "answer". Its keys are {list(fields)}.')
    return Row(prompt, str(answer))
