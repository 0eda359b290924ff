"""Reads tool calls from a model's turn, and writes tools' results for it, as its chat template has them.

Unless the tokenizer has a `response_template`, the syntax is found by rendering a probe call.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from pulse_swarm.envs.prompts import TEMPLATE_ERRORS, ChatTemplate
from pulse_swarm.errors import UserError

Json = dict[str, Any]

MAX_CALLS = 64  # in one turn. Any more are ignored
MAX_DEPTH = 32

_NAME, _KEY, _OTHER_KEY, _VALUE, _NUMBER, _TEXT = "Qname", "Qkey", "Qother", "Qvalue", 7391, "Qtext"
_ARGUMENTS, _ID = {_KEY: _VALUE, _OTHER_KEY: _NUMBER}, "probe0001"
_USER = {"role": "user", "content": "?"}
_THINKING = re.compile(r"<think>\s*</think>\s*")
_LAST_TAG = re.compile(r".*(?=<[^<>]+>|\[[^\[\]]+\])", re.DOTALL)
_FIRST_TAG = re.compile(r"<[^<>]+>")
_BAD_JSON = ValueError, RecursionError
_DECODER = json.JSONDecoder()

_ADVICE = "Choose a model that was trained to call tools, or set task.chat_template to a template that has them."


class ToolFormat:
    """How one chat template writes calls and results."""

    def __init__(self, tokenizer: Any, template: ChatTemplate | None, stops: frozenset[int]) -> None:
        """Raises `UserError` if the template has no place for tools, or a syntax that this cannot read."""
        if template is None:
            raise UserError(f"Tools need a chat template, and the model has none. {_ADVICE}")
        self._tokenizer, self._template = tokenizer, template
        self._stop = re.compile("|".join(re.escape(tokenizer.decode([stop])) for stop in sorted(stops)))
        try:
            call = self._probe_call()
            is_whole = _TEXT in self._after_call([{"role": "tool", "name": _NAME, "content": _TEXT}])
        except TEMPLATE_ERRORS:
            call, is_whole = "", False
        if not (is_whole and _NAME in call):
            raise UserError(f"The model's chat template leaves out tool calls or their results. {_ADVICE}")
        self._has_parser = bool(getattr(tokenizer, "response_template", None))
        self._syntax = _Syntax(call)
        schemas = [{"function": {"name": _NAME, "parameters": {"properties": {_OTHER_KEY: {"type": "integer"}}}}}]
        if not self._has_parser and self._syntax.split(call, schemas)[1] != [{"name": _NAME, "arguments": _ARGUMENTS}]:
            raise UserError(
                f"The model's chat template writes tool calls in a syntax that cannot be worked out: {call[:200]!r}. "
                "Give its tokenizer a `response_template`, as transformers documents, or set task.chat_template."
            )

    def message(self, text: str, tokens: Sequence[int], prefix: Sequence[int], schemas: Sequence[Json]) -> Json:
        """Returns a turn as a message, with any `reasoning_content` and `tool_calls`. A malformed call stays text."""
        if self._has_parser:
            with suppress(KeyError, TypeError, *_BAD_JSON):
                parsed = self._tokenizer.parse_response(list(tokens), prefix=list(prefix), tools=list(schemas))
                calls = [_checked(each["function"]) for each in parsed.pop("tool_calls", None) or ()]
                return _assistant(parsed | {"content": self._stop.sub("", parsed.get("content") or "")}, calls)
            return _assistant({"content": text}, [])
        thinking, closed, reply = text.rpartition("</think>")
        if "<think>" in reply:
            return _assistant({"reasoning_content": text.replace("<think>", "").strip(), "content": ""}, [])
        content, calls = self._syntax.split(reply.lstrip() if closed else reply, schemas)
        reasoning = {"reasoning_content": thinking.replace("<think>", "").strip()} if closed else {}
        return _assistant(reasoning | {"content": content}, calls)

    def tokens_between(self, results: Sequence[Json]) -> tuple[int, ...]:
        """Returns the tokens from after a turn's stop token to where the model goes on."""
        text = self._after_call(results).encode(errors="replace").decode()
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def _after_call(self, results: Sequence[Json]) -> str:
        answered = [each | {"tool_call_id": _ID} for each in results]
        rendered = self._template.apply([_USER, _calling(results[0]["name"]), *answered], add_generation_prompt=True)
        if not (end := self._stop.search(rendered, rendered.index(f"{_NUMBER}", rendered.index(_OTHER_KEY)))):
            raise ValueError("no stop token ends the call")
        return rendered[end.end() :]

    def _probe_call(self) -> str:
        """Returns what the model writes for a call, where it would write a plain reply."""
        plain, called = (
            _THINKING.sub("", self._template.apply([_USER, message]))
            for message in ({"role": "assistant", "content": _TEXT}, _calling(_NAME))
        )
        return self._stop.split(called[len(commonprefix([plain, called])) :])[0].strip()  # noqa: RUF071 (no paths)


class _Syntax:
    """One of three kinds: a JSON object that has the name, a name and then JSON, or a name and then tagged values."""

    def __init__(self, call: str) -> None:
        before, _, after = call.partition(_NAME)
        as_object = re.search(r'\[?\s*\{\s*"name":\s*"$', before)
        as_json = re.match(rf'(.*?)\{{\s*"{_KEY}"', after, re.DOTALL)
        opener = before[: as_object.start()] if as_object else before
        start = _literal(opener[tag.end() :] if (tag := _LAST_TAG.match(opener)) else opener)
        ending = call.partition(str(_NUMBER))[2]
        self._parameter: re.Pattern[str] | None = None
        if as_object or as_json:
            named = r"(?=[\[{])" if as_object else rf"(?P<name>[\w.-]+){_literal(as_json[1] if as_json else '')}"
            self._start, self._end = re.compile(start + named), re.compile(_literal(_first_tag(ending), spaces=False))
            return
        gaps = re.split("|".join(map(str, (_KEY, _VALUE, _OTHER_KEY, _NUMBER))), after)
        first, equals, between, *_ = *gaps, "", "", ""
        opens = commonprefix([first[::-1], between[::-1]])[::-1]  # noqa: RUF071
        closes = between.removesuffix(opens)
        self._parameter = re.compile(
            rf"{re.escape(opens)}([\w.-]+){re.escape(equals)}(.*?){re.escape(closes)}", re.DOTALL
        )
        self._start = re.compile(rf"{start}(?P<name>[\w.-]+)")
        self._end = re.compile(re.escape([*_FIRST_TAG.findall(ending)][-1] if _FIRST_TAG.search(ending) else "\0"))

    def split(self, text: str, schemas: Sequence[Json]) -> tuple[str, list[Json]]:
        """Returns a reply's text without its calls, and the calls."""
        pieces, calls, place = list[str](), list[Json](), 0
        try:
            while found := self._start.search(text, place):
                pieces.append(text[place : found.start()])
                own, place = self._read(text, found, schemas)
                calls += own
        except (KeyError, TypeError, *_BAD_JSON):
            return text, []
        return "".join([*pieces, text[place:]]).strip() if calls else text, calls

    def _read(self, text: str, start: re.Match[str], schemas: Sequence[Json]) -> tuple[list[Json], int]:
        name, stop = start.groupdict().get("name"), start.end()
        if not self._parameter:
            value, stop = _DECODER.raw_decode(text, stop)
        if not (end := self._end.search(text, stop)):
            raise ValueError("the call is not closed")
        if self._parameter:
            value = dict(_typed(self._parameter.findall(text, stop, end.start()), name, schemas))
        calls = [{"name": name, "arguments": value}] if name else value if isinstance(value, list) else [value]
        return list(map(_checked, calls)), end.end()


def _typed(pairs: Sequence[tuple[str, str]], name: str | None, schemas: Sequence[Json]) -> Iterator[tuple[str, Any]]:
    """Reads tagged values as JSON, unless their parameter is a string."""
    own = (each["function"]["parameters"]["properties"] for each in schemas if each["function"]["name"] == name)
    parameters: Json = next(own, {})
    for key, text in pairs:
        value: Any = text
        if "string" not in parameters.get(key, {}).get("type", ("string",) * (key not in parameters)):
            with suppress(*_BAD_JSON):
                value = json.loads(text.lower() if text in ("True", "False") else text)
        yield key, value


def _checked(call: Any) -> Json:
    if not isinstance(call, dict) or not isinstance(call["name"], str):
        raise TypeError("not a call")
    arguments: Any = next((call[key] for key in ("arguments", "parameters") if call.get(key) is not None), {})
    if _depth(arguments) > MAX_DEPTH:
        raise ValueError("its arguments are nested too deeply to pass on")
    return {"name": call["name"], "arguments": arguments}


def _depth(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if parts is None else 1 + max(map(_depth, parts), default=0)


def _assistant(fields: Json, calls: Sequence[Json]) -> Json:
    listed = [{"type": "function", "function": call} for call in calls[:MAX_CALLS]]
    return {"role": "assistant"} | fields | ({"tool_calls": listed} if listed else {})


def _calling(name: str) -> Json:
    call = {"id": _ID, "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _first_tag(text: str) -> str:
    return found[0] if (found := _FIRST_TAG.search(text)) else ""


def _literal(text: str, *, spaces: bool = True) -> str:
    """Returns a pattern for a piece of syntax, with any white space in and after it."""
    return r"\s*".join(map(re.escape, text.split())) + r"\s*" * (spaces and bool(text.strip()))
