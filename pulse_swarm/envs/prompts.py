"""Turns a row into the tokens that a model reads, and its tokens into what reward functions get."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import AutoTokenizer

from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.datasets.rows import Messages, Prompt, Row, text_of
from pulse_swarm.errors import UserError

ROWS_TOKENIZED_AT_ONCE = 32
TEMPLATE_ERRORS = TemplateError, TypeError, ValueError

_OPEN_THINKING = re.compile(r"(<think>\s*)(?!.*</?think>)", re.DOTALL)
_CLOSING_TAG = re.compile(r"</\w\w+>")
_TEMPLATED = re.compile(r"\s*(<s>|<bos>)?\s*(<[|\uff5c][^<>\s]+>|<start_of_turn>|\[INST\])")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\S+?:")
_SYSTEM, _USER = "SYSTEM-PROBE", "USER-PROBE"

Schemas = Sequence[dict[str, Any]]
"""Tools, as chat templates take them."""


class ModelInput(NamedTuple):
    """A prompt as the model reads it."""

    start: tuple[int, ...]
    """The tokens that go before the text's own, such as BOS."""
    text: str


class Prompter:
    """Applies a run's system prompt and its model's chat template and tokenizer."""

    def __init__(
        self,
        model: Path | str,
        settings: TaskSettings,
        stops: frozenset[int] = frozenset(),
        revision: str | None = None,
    ) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model, revision=revision, trust_remote_code=False)
        tokenizer, self._settings = self.tokenizer, settings
        tokenizer.chat_template = settings.chat_template or tokenizer.chat_template
        self.template = ChatTemplate(tokenizer, settings.chat_template_kwargs) if tokenizer.chat_template else None
        plain, whole = tokenizer.encode("1", add_special_tokens=False), tokenizer.encode("1")
        self._start = tuple(whole[: whole.index(plain[0])] if plain else ())
        roles = {getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")}
        self._dropped_tokens = roles | {
            stop for stop in stops if not _CLOSING_TAG.fullmatch(str(tokenizer.decode([stop])))
        }

    def prompt(self, row: Row) -> Prompt:
        """Returns the prompt as reward functions get it."""
        is_conversational = self._settings.prompt_form == "conversational" or self._settings.has_episodes
        return self._messages(row) if is_conversational or not isinstance(row.prompt, str) else row.prompt

    def completion(self, row: Row, tokens: Sequence[int]) -> Prompt:
        """Returns a completion as reward functions get it."""
        text = self.reply(row, tokens)
        return text if isinstance(self.prompt(row), str) else [{"role": "assistant", "content": text}]

    def reply(self, row: Row, tokens: Sequence[int]) -> str:
        """Returns a completion's text, after the `<think>` that its prompt has left open, if any."""
        text, prompt = self.text(tokens), self.model_input(row).text
        if self.template and self.template.has_rendered(prompt):
            opened = _OPEN_THINKING.search(self.template.last_turn(prompt))
        else:  # instructions may mention the tag
            opened = re.search(r"(<think>\s*)\Z", prompt)
        return opened[1] + text if opened and not text.lstrip().startswith("<think>") else text

    def text(self, tokens: Sequence[int]) -> str:
        """Decodes tokens. Tags that are special tokens stay, and stop tokens, BOS and padding do not."""
        return str(self.tokenizer.decode([token for token in tokens if token not in self._dropped_tokens]))

    def tokens(self, row: Row, tools: Schemas = ()) -> tuple[int, ...]:
        return self._tokenized([row], tools)[0]

    def model_input(self, row: Row, tools: Schemas = ()) -> ModelInput:
        template = self.template
        if template and (rendered := self._rendered(row)):
            return ModelInput((), template.with_bos(rendered))
        if template and not (self._settings.prompt_form == "standard" and isinstance(row.prompt, str)):
            try:
                return ModelInput((), template.render(self._messages(row), tools))
            except TEMPLATE_ERRORS as error:
                raise UserError(f"The model's chat template refuses {row.place}: {error}") from None
        text = "\n\n".join(map(text_of, self._messages(row)))
        bos = self.tokenizer.bos_token
        return ModelInput(() if bos and text.startswith(bos) else self._start, text)

    def check(self, rows: Iterable[Row], problem_with: Callable[[Sequence[int]], str | None]) -> None:
        """Raises `UserError` for the first row that the model cannot read as it was meant."""
        remaining = iter(rows)
        while batch := list(islice(remaining, ROWS_TOKENIZED_AT_ONCE)):
            for row, tokens in zip(batch, self._tokenized(batch), strict=True):
                self._check_templating(row)
                if not (tokens or row.seeds_environment):
                    raise UserError(
                        f"The model's tokenizer makes nothing of {row.place}. Are its files with the model?"
                    )
                if tokens and (problem := problem_with(tokens)):
                    raise UserError(f"{row.place} has {problem}. Shorten that prompt, or grpo.max_completion_length.")

    def _check_templating(self, row: Row) -> None:
        if self._rendered(row):
            if self._settings.system_prompt:
                raise UserError(
                    f"{row.place} has been through the chat template already, so task.system_prompt has no place in "
                    "it. Remove that setting, or give the prompts without the template."
                )
        elif self.template and self._settings.prompt_form != "standard" and (tag := _TEMPLATED.match(row.question)):
            raise UserError(
                f"{row.place} begins with {tag[2]}, so it seems to have been through another model's chat template. "
                'Give the prompts without it or, to have them read as they are, set task.prompt_form = "standard".'
            )

    def _rendered(self, row: Row) -> str | None:
        """Returns the prompt's text if it has been through the model's chat template already."""
        is_one_text = isinstance(row.prompt, str) or len(row.prompt) == 1
        return row.question if is_one_text and self.template and self.template.has_rendered(row.question) else None

    def _tokenized(self, rows: Sequence[Row], tools: Schemas = ()) -> list[tuple[int, ...]]:
        inputs = [self.model_input(row, tools) for row in rows]
        encoded = self.tokenizer([each.text for each in inputs], add_special_tokens=False, return_attention_mask=False)
        return [(*each.start, *tokens) for each, tokens in zip(inputs, encoded["input_ids"], strict=True)]

    def _messages(self, row: Row) -> Messages:
        """Returns the prompt as messages. The run's system prompt goes before the row's own."""
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if not (system := self._settings.system_prompt):
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        own = text_of(messages[0])
        return [messages[0] | {"content": own if system in own else f"{system}\n\n{own}"}, *messages[1:]]


class ChatTemplate:
    """A tokenizer's chat template, with the layout that two probe conversations show."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        user, with_system, alone = {"role": "user", "content": _USER}, "", ""
        with suppress(*TEMPLATE_ERRORS):
            with_system = self.apply([{"role": "system", "content": _SYSTEM}, user], add_generation_prompt=True)
        with suppress(*TEMPLATE_ERRORS):
            alone = self.apply([user], add_generation_prompt=True)
        self._takes_system = _SYSTEM in with_system or not alone
        before, _, after = (alone or with_system).partition(_USER)
        self._openings = tuple({*_TAG.findall(before + with_system.partition(_USER)[0]), before.strip()} - {""})
        self._end_of_user_turn = next((tag for tag in _TAG.findall(after) if tag != "<think>"), "")
        self._bos = bos if (bos := tokenizer.bos_token) and before.startswith(bos) else ""

    def render(self, messages: Messages, tools: Schemas = ()) -> str:
        """Returns the text up to where the model goes on: in a new turn, or in a last message of its own."""
        messages = [each if each.get("content") is None else self._as_text(each) for each in messages]
        if not self._takes_system:
            messages = _without_system_turn(messages)
        if messages[-1]["role"] != "assistant":
            return self.apply(messages, tools, add_generation_prompt=True)
        if begun := text_of(messages[-1]):
            with suppress(ValueError):  # the template has cut the message, as many do with thinking
                return self.apply(messages, tools, continue_final_message=True)
        opened = self.apply(messages[:-1], tools, add_generation_prompt=True)
        return (re.sub(r"<think>\s*\Z", "", opened) if begun.startswith("<think>") else opened) + begun

    def has_rendered(self, text: str) -> bool:
        """Returns whether the text has this template's turns already."""
        end = self._end_of_user_turn
        return bool(end) and text.lstrip().startswith(self._openings) and end in text

    def with_bos(self, rendered: str) -> str:
        """Returns text that was rendered elsewhere with the template's BOS token, which is often stripped from it."""
        return rendered if rendered.lstrip().startswith(self._bos) else self._bos + rendered

    def last_turn(self, rendered: str) -> str:
        """Returns what follows the last turn that has ended."""
        return rendered.rpartition(self._end_of_user_turn)[2] if self._end_of_user_turn else rendered

    def _as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """Flattens a message to text without BOS. Templates add their own, and most cannot print a list of parts."""
        text = text_of(message)
        return message | {"content": text.removeprefix(self._bos) if self._bos and message["role"] == "user" else text}

    def apply(self, messages: Messages, tools: Schemas = (), **options: bool) -> str:
        variables = options | self._variables | ({"tools": list(tools)} if tools else {})
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **variables))


def _without_system_turn(messages: Messages) -> Messages:
    """Puts the system prompt at the start of the next message, for a template that drops or refuses the role."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{text_of(system)}\n\n{text_of(first)}"}, *rest]
