"""A tiny random model that calls tools often, since a whole call is one of its few tokens."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for tool in tools or [] %}<system>{{ tool.function.name }}<end>{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALLS = [("double", {"number": 2}), ("double", {"number": "x"}), ("push", {"steps": 1}), ("push", {"steps": 3})]
CALL_TOKENS = [f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>" for name, arguments in CALLS]
ROLES = ["<system>", "<user>", "<assistant>", "<tool>"]
WORDS = [*"01234", "<end>", "<unknown>", *CALL_TOKENS, *ROLES, "double", "push"]
END = WORDS.index("<end>")

CODE = '''
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    if not isinstance(number, int):
        raise TypeError("0")
    return 2 * number


class Track:
    def reset(self, start, **kwargs):
        self.place = start
        return f" {start}"

    async def push(self, steps: int) -> int:
        """Moves on.

        Args:
            steps: How far.
        """
        self.place += steps
        return self.place % 5

    def get_reward(self):
        return float(self.place % 3)


def talkative(completions, environments, prompts, **kwargs):
    assert all(prompt[-1]["content"].count(" ") for prompt in prompts)
    results = [[m["content"] for m in messages if m["role"] == "tool"] for messages in completions]
    return [len("".join(own)) / 9 + environment.place for own, environment in zip(results, environments)]
'''


def write_tool_model(folder):
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", unk_token="<unknown>")
    tokenizer.add_tokens([*CALL_TOKENS, *ROLES])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, bos_token_id=None, eos_token_id=END, initializer_range=0.06, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    return folder
