"""Finds the tokens with which a chat model ends its turn."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

_REPLY = "This is the reply"
_QUESTION = {"role": "user", "content": "A question"}
_EXCHANGE = [_QUESTION, {"role": "assistant", "content": _REPLY}]


def end_of_turn_tokens(tokenizer: Any) -> list[int]:
    """The added tokens that the default chat template, or without one each named template, ends a reply with."""
    templates = tokenizer.chat_template or {}
    templates = templates if isinstance(templates, dict) else {"default": templates}
    chosen = [templates["default"]] if "default" in templates else templates.values()
    added = set(tokenizer.get_added_vocab().values())
    return [token for template in chosen for token in _endings(tokenizer, template) if token in added]


def _endings(tokenizer: Any, template: str) -> list[int]:
    """The last token after a final reply, which is TRL's rule, and the end of the turn if that only ends the text.

    Phi-3 writes `<|end|>` after every reply, and `<|endoftext|>` after that at the end of a conversation.
    """
    final = _after_reply(tokenizer, template, _EXCHANGE)
    midway = _after_reply(tokenizer, template, [*_EXCHANGE, _QUESTION])
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(final, midway, strict=False))]
    return final[-1:] + (shared[-1:] if final[-1:] == [tokenizer.eos_token_id] else [])


def _after_reply(tokenizer: Any, template: str, messages: list[dict[str, str]]) -> list[int]:
    """The tokens that follow the reply, without white space. None if the template refuses the conversation."""
    text = ""
    with suppress(TemplateError, TypeError, ValueError):
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    tokens = tokenizer.encode(text.partition(_REPLY)[2], add_special_tokens=False)
    return [token for token in tokens if tokenizer.decode([token]).strip()]
