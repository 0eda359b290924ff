"""The built-in toy model: a two-layer Llama with random weights that reads and writes digits."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from pulse_swarm.model.base_model import quiet_transformers

_VOCABULARY = [*"0123456789", "<end>", "<unknown>"]


def write_tiny_model(folder: Path) -> None:
    quiet_transformers()
    words = Tokenizer(models.WordLevel({word: token for token, word in enumerate(_VOCABULARY)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", unk_token="<unknown>")
    tokenizer.save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(_VOCABULARY),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        bos_token_id=None,
        eos_token_id=_VOCABULARY.index("<end>"),
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
