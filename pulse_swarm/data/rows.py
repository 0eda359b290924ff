"""Prompts as trainers hold them, and splitting off the held-out ones."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from blake3 import blake3

from pulse_swarm.errors import UserError

Messages = list[dict[str, Any]]
Prompt = str | Messages
"""TRL's standard form, or its conversational one."""


@dataclass(frozen=True)
class Row:
    prompt: Prompt
    columns: Mapping[str, Any]
    """What reward functions get besides the prompt."""
    place: str = field(default="a row of the run's data", compare=False)

    @property
    def key(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else json.dumps(self.prompt, sort_keys=True)

    @property
    def question(self) -> str:
        """For people to read."""
        return self.prompt if isinstance(self.prompt, str) else text_of(self.prompt[-1])


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def format_rows(rows: Sequence[Row]) -> str:
    """Values that JSON has no form for, such as dates, become text."""
    return "".join(json.dumps({"prompt": row.prompt, **row.columns}, default=str) + "\n" for row in rows)


def parse_rows(content: bytes) -> list[Row]:
    """Reads what `format_rows` wrote."""
    try:
        return [Row(fields.pop("prompt"), fields) for fields in map(json.loads, content.splitlines())]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise UserError("The run's data is not JSON Lines with a prompt on each. Its organiser must mend it.") from None


def split_rows(rows: Sequence[Row], held_out: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Returns the training rows and the held-out rows. Rows that share a prompt land on the same side."""
    prompts = sorted({row.key for row in rows}, key=lambda prompt: blake3(f"{seed}:{prompt}".encode()).digest())
    if held_out >= len(prompts):
        raise UserError(
            f"task.held_out is {held_out}, but the data has only {len(prompts)} different prompts, "
            "which leaves none to train on. Lower it or add data."
        )
    kept_out = set(prompts[:held_out])
    return [row for row in rows if row.key not in kept_out], [row for row in rows if row.key in kept_out]
