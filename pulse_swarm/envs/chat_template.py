"""Rendering messages with a tokenizer's chat template, and recognising text that has been through one."""

import re
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from pulse_swarm.envs.datasets.rows import Messages, text_of

REFUSALS = TemplateError, TypeError, ValueError

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\S+?:")
_SYSTEM, _USER = "SYSTEM-PROBE", "USER-PROBE"


class ChatTemplate:
    """A tokenizer's template, with what two probe conversations show of its layout."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        user, with_system, alone = {"role": "user", "content": _USER}, "", ""
        with suppress(*REFUSALS):
            with_system = self._apply([{"role": "system", "content": _SYSTEM}, user], add_generation_prompt=True)
        with suppress(*REFUSALS):
            alone = self._apply([user], add_generation_prompt=True)
        self._takes_system = _SYSTEM in with_system or not alone
        before, _, after = (alone or with_system).partition(_USER)
        self._openings = tuple({*_TAG.findall(before + with_system.partition(_USER)[0]), before.strip()} - {""})
        self._end_of_user_turn = next((tag for tag in _TAG.findall(after) if tag != "<think>"), "")
        self._bos = bos if (bos := tokenizer.bos_token) and before.startswith(bos) else ""

    def render(self, messages: Messages) -> str:
        """Returns the text up to where the model goes on: in a new turn, or in a last message of its own."""
        messages = [each if each.get("content") is None else self._as_text(each) for each in messages]
        if not self._takes_system:
            messages = _without_system_turn(messages)
        if messages[-1]["role"] != "assistant":
            return self._apply(messages, add_generation_prompt=True)
        if begun := text_of(messages[-1]):
            with suppress(ValueError):  # the template has cut the message, as many do with thinking
                return self._apply(messages, continue_final_message=True)
        opened = self._apply(messages[:-1], add_generation_prompt=True)
        return (re.sub(r"<think>\s*\Z", "", opened) if begun.startswith("<think>") else opened) + begun

    def has_rendered(self, text: str) -> bool:
        """Whether the text has this template's turns already."""
        end = self._end_of_user_turn
        return bool(end) and text.lstrip().startswith(self._openings) and end in text

    def with_bos(self, rendered: str) -> str:
        """Returns text that was rendered elsewhere with the template's BOS token, which is often stripped from it."""
        return rendered if rendered.lstrip().startswith(self._bos) else self._bos + rendered

    def last_turn(self, rendered: str) -> str:
        """Returns what follows the last turn that has ended."""
        return rendered.rpartition(self._end_of_user_turn)[2] if self._end_of_user_turn else rendered

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """Most templates would print a list of parts as Python does, and all add their own BOS token."""
        text = text_of(message)
        return message | {"content": text.removeprefix(self._bos) if self._bos and message["role"] == "user" else text}

    def _apply(self, messages: Messages, **options: bool) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options | self._variables))


def _without_system_turn(messages: Messages) -> Messages:
    """Puts the system prompt at the start of the next message, for a template that drops or refuses the role."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{text_of(system)}\n\n{text_of(first)}"}, *rest]
