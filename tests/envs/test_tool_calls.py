"""Working out a chat template's syntax for tools, on the real templates that TRL ships."""

import re
from importlib.resources import files

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from pulse_swarm.envs.prompts import ChatTemplate
from pulse_swarm.envs.tool_calls import ToolFormat
from pulse_swarm.errors import UserError

CHAT_ML, LLAMA, GLM = ["<|im_end|>"], ["<|eot_id|>", "<|eom_id|>"], ["<|observation|>", "<|user|>"]
STOPS = dict.fromkeys(("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_5_think", "qwen3_coder"), CHAT_ML)
STOPS |= {"llama3_1": LLAMA, "llama3_2": LLAMA, "glm4moe": GLM, "nemotron_3_nano": CHAT_ML, "gptoss": ["<|call|>"]}
ARGUMENTS = {"query": '12 "a"\n{b}', "zip": "75001", "limit": 3, "exact": True, "tags": ["x"]}
TYPES = {"query": "string", "zip": "string", "limit": "integer", "exact": "boolean", "tags": "array"}
SCHEMAS = [{"function": {"name": "search", "parameters": {"properties": {k: {"type": t} for k, t in TYPES.items()}}}}]
CALL = {"type": "function", "function": {"name": "search", "arguments": ARGUMENTS}}
USER = {"role": "user", "content": "?"}


def format_of(name, stops=CHAT_ML):
    """Its tokenizer has a token for each character and for each stop."""
    characters = Tokenizer(models.BPE({chr(code): code for code in range(256)}, []))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=stops[0], bos_token="<s>")
    tokenizer.add_tokens(stops)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    return ToolFormat(
        tokenizer, ChatTemplate(tokenizer, {}), frozenset(tokenizer.convert_tokens_to_ids(stops))
    ), tokenizer


def read(found, text):
    return found.message(text, [], [], SCHEMAS)


@pytest.mark.parametrize("name", STOPS)
def test_calls_are_read_and_results_written_as_the_template_does(name):
    found, tokenizer = format_of(name, STOPS[name])
    calls = [CALL] * (1 if name.startswith(("llama", "gptoss")) else 2)
    results = [{"role": "tool", "name": "search", "content": f"found {n}"} for n in range(len(calls))]
    conversation = [USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    whole = tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
    turn = re.split(
        "|".join(map(re.escape, STOPS[name])), whole[whole.rindex("assistant", 0, whole.index("75001")) :], maxsplit=1
    )
    written = turn[0].removeprefix("assistant").removeprefix("<|end_header_id|>").removeprefix("|>").lstrip("\n")
    message = read(found, written)
    assert (message["tool_calls"], message["content"]) == (calls, "")
    assert tokenizer.decode(found.tokens_between(results)) == turn[1]
    assert read(found, "It is {4}.") == {"role": "assistant", "content": "It is {4}."}


@pytest.mark.parametrize(
    "text",
    [
        'So: <tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        '<think>\nHm.\n</think>\n\n<tool_call>{"arguments": {}, "name": "add"}</tool_call>',
        '<tool_call>\n{"name": "add"}\n</tool_call>',
        '<tool_call>\n{"name": "add", "arguments": {"a": }}\n</tool_call>',
        '<tool_call>\n{"name": 3, "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "add", "arguments": {"a": 1',
        "<think>\nHm.\n</think>\n\nFour.",
    ],
)
def test_messages_agree_with_trls_with_or_without_a_response_template(text):
    from trl.chat_template_utils import add_response_schema, parse_response

    worked_out, tokenizer = format_of("qwen3")
    tokens, prefix = tokenizer.encode(text + CHAT_ML[0]), tokenizer.encode("<|im_start|>assistant\n")
    expected = parse_response(add_response_schema(tokenizer), tokens, prefix=prefix)
    given = ToolFormat(tokenizer, ChatTemplate(tokenizer, {}), frozenset([tokenizer.eos_token_id]))
    for found in (worked_out, given):
        message = found.message(text, tokens, prefix, [])
        assert message | {"content": message["content"].strip()} == expected | {"content": expected["content"].strip()}


@pytest.mark.parametrize("value", ["[" * 100_000, "[" * 99 + "]" * 99, "9" * 9999])
def test_a_call_that_could_not_be_passed_on_stays_text(value):
    text = f'<tool_call>{{"name": "a", "arguments": {{"b": {value}}}}}</tool_call>'
    assert read(format_of("qwen3")[0], text) == {"role": "assistant", "content": text}


def test_a_call_in_the_thinking_is_not_made():
    call, found = '<tool_call>{"name": "a"}</tool_call>', format_of("qwen3")[0]
    assert not any("tool_calls" in read(found, text) for text in (f"<think>{call}", f"<think>{call}</think>No."))


@pytest.mark.parametrize(("name", "message"), [("smollm2", "leaves out tool calls"), ("lfm2_2_5", "response_template")])
def test_a_template_that_will_not_do_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        format_of(name)
