"""What a chat model reads, and what reward functions get of its reply."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from pulse_swarm.config.settings import TaskSettings
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.prompts import Prompter
from pulse_swarm.errors import UserError

SPECIAL = ["<s>", "<pad>", "<system>", "<user>", "<assistant>", "<end>", "<think>", "</think>", "<answer>", "</answer>"]
WORDS = [*SPECIAL, "?", *"abcd"]
TEMPLATE = (
    "<s>{% for m in messages %}"
    "{% if m.role == 'system' and system == 'refused' %}{{ raise_exception('no system role') }}{% endif %}"
    "{% if m.role != 'system' or system != 'dropped' %}"
    "<{{ m.role }}> {{ m.content.split('</think>')[-1] if cuts else m.content }} <end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)
ASKED = "<s> <user> a <end> <assistant>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", pad_token="<pad>")
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def chat(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


def variables(**values):
    return {"chat_template_kwargs": values}


@pytest.mark.parametrize(
    ("prompt", "settings", "read"),
    [
        ("a", {}, ASKED),
        ("<s> a", {}, ASKED),
        (ASKED, {}, ASKED),
        (ASKED, {"prompt_form": "standard"}, ASKED),
        (ASKED, {"prompt_form": "conversational"}, ASKED),
        (ASKED.removeprefix("<s> "), {}, ASKED),
        (chat(user=ASKED), {}, ASKED),
        ("a <end> b", {}, "<s> <user> a <end> b <end> <assistant>"),
        ("a", {"prompt_form": "standard"}, "<s> a"),
        ("<s> a", {"prompt_form": "standard"}, "<s> a"),
        (chat(user=[{"type": "text", "text": "a"}]), {}, ASKED),
        (chat(user="a", assistant="<think> b"), {}, f"{ASKED} <think> b"),
        (chat(user="a", assistant=""), {}, ASKED),
        (
            chat(user="a", assistant="<think> b </think> c"),
            variables(cuts=True, opening="<think>\n"),
            f"{ASKED} <think> b </think> c",
        ),
        (chat(system="c", user="a"), {"system_prompt": "b"}, "<s> <system> b c <end> <user> a <end> <assistant>"),
        ("a", {"system_prompt": "b", **variables(system="dropped")}, "<s> <user> b a <end> <assistant>"),
        (chat(system="b", user="a"), variables(system="refused"), "<s> <user> b a <end> <assistant>"),
    ],
)
def test_what_the_model_reads(folder, prompt, settings, read):
    tokens = Prompter(folder, TaskSettings(**settings)).tokens(Row(prompt, {}))
    assert " ".join(WORDS[token] for token in tokens) == read


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [(ASKED, {"system_prompt": "b"}, "system_prompt has no place"), ("<|im_start|>user\na", {}, "another model's")],
)
def test_a_templated_prompt_that_cannot_be_read_as_meant_is_named(folder, prompt, settings, message):
    with pytest.raises(UserError, match=f"line 3 .*{message}"):
        Prompter(folder, TaskSettings(**settings)).check([Row(prompt, {}, "line 3")], lambda _: None)


@pytest.mark.parametrize(
    ("prompt", "opening", "sampled", "reply"),
    [
        ("a", "", "<think> b </think> <answer> c </answer> <end>", "<think> b </think> <answer> c </answer>"),
        ("a", "", "<answer> c <pad> </answer>", "<answer> c </answer>"),
        ("a", "<think>\n", "b </think> c <end>", "<think>\nb </think> c"),
        ("a", "<think>\n", "<think> b", "<think> b"),
        ("a", "<think> </think>", "c", "c"),
        ("a <think>", "", "c", "c"),
        (chat(user="a", assistant="<think> b"), "", "c", "<think> c"),
        (f"{ASKED} <think>", "", "c", "<think>c"),
    ],
)
def test_what_rewards_get(folder, prompt, opening, sampled, reply):
    stops = frozenset(map(WORDS.index, ["<end>", "</answer>"]))
    prompter = Prompter(folder, TaskSettings(**variables(opening=opening)), stops)
    assert prompter.reply(Row(prompt, {}), list(map(WORDS.index, sampled.split()))) == reply
