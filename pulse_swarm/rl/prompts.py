"""From a row to the tokens that a model reads, and from its tokens back to what reward functions get."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from pulse_swarm.data.rows import Messages, Prompt, Row, text_of
from pulse_swarm.errors import UserError
from pulse_swarm.settings import TaskSettings


class Prompter:
    def __init__(self, model_folder: Path, settings: TaskSettings) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        self._settings = settings

    def prompt(self, row: Row) -> Prompt:
        """As reward functions get it."""
        is_conversational = self._settings.prompt_form == "conversational" or not isinstance(row.prompt, str)
        return self._messages(row) if is_conversational else row.prompt

    def completion(self, row: Row, tokens: Sequence[int]) -> Prompt:
        text = self.text(tokens)
        return text if isinstance(self.prompt(row), str) else [{"role": "assistant", "content": text}]

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True))

    def tokens(self, row: Row) -> tuple[int, ...]:
        prompt, has_template = self.prompt(row), self.tokenizer.chat_template is not None
        if isinstance(prompt, str) and (self._settings.prompt_form == "standard" or not has_template):
            return tuple(self.tokenizer.encode(prompt))
        if not has_template:
            return tuple(self.tokenizer.encode("\n\n".join(map(text_of, self._messages(row)))))
        try:
            text = self.tokenizer.apply_chat_template(
                self._messages(row), add_generation_prompt=True, tokenize=False, **self._settings.chat_template_kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The model's chat template refuses {row.place}: {error}") from None
        return tuple(self.tokenizer.encode(str(text), add_special_tokens=False))

    def check(self, rows: Sequence[Row], problem_with: Callable[[Sequence[int]], str | None]) -> None:
        """Raises for the first row that the model cannot read."""
        for row in rows:
            if not (tokens := self.tokens(row)):
                raise UserError(f"The model's tokenizer makes nothing of {row.place}. Are its files with the model?")
            if problem := problem_with(tokens):
                raise UserError(f"{row.place} has {problem}. Shorten that prompt, or grpo.max_completion_length.")

    def _messages(self, row: Row) -> Messages:
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        if self._settings.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._settings.system_prompt}, *messages]
        return messages
