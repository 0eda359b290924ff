"""Tasks with small Llamas, so that hundreds of RL runs fit on a CPU. Two are pre-trained to half know theirs."""

from collections.abc import Callable
from functools import cache
from itertools import product
from os.path import commonprefix
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from pulse_swarm.atomic import staged_folder
from pulse_swarm.config import presets
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.model.base_model import quiet_transformers
from pulse_swarm.model.tiny import write_tiny_model
from records import CACHE

END = "<end>"
BATCH, PRETRAINING_RATE, WARMUP_STEPS = 64, 1e-3, 30


class Task(NamedTuple):
    """Rows for RL, and how long the base model is pre-trained on them."""

    rows: Callable[[], list[Row]]
    pretraining_steps: int


@cache
def sums() -> list[Row]:
    return [Row(f"What is {a}+{b}?", {"answer": str(a + b)}) for a, b in product(range(24), repeat=2)]


@cache
def spell_backward() -> list[Row]:
    import reasoning_gym

    entries = reasoning_gym.create_dataset("spell_backward", size=8000, seed=0, min_word_len=3, max_word_len=5)
    answers = {entry["question"]: entry["answer"] for entry in entries}
    return [Row(question, {"answer": answer}) for question, answer in answers.items()]


TASKS = {"sums": Task(sums, 450), "spell_backward": Task(spell_backward, 330)}
TINY = "tiny"
"""The task of the tiny demo, whose model is not pre-trained."""


def rows_of(name: str) -> list[Row]:
    return presets.successor().rows if name == TINY else TASKS[name].rows()


def small_model(name: str) -> Path:
    """Returns the folder of a task's base model, which is made once and kept."""
    folder = CACHE / f"small-{name}"
    if not folder.exists():
        quiet_transformers()
        with staged_folder(folder) as staged:
            if name == TINY:
                write_tiny_model(staged)
            else:
                (tokenizer := _tokenizer(rows_of(name))).save_pretrained(staged)
                _pretrained(TASKS[name], tokenizer).bfloat16().save_pretrained(staged)
    return folder


def _tokenizer(rows: list[Row]) -> PreTrainedTokenizerFast:
    """Has a token for each character, and one for the words that all prompts begin with."""
    opening = commonprefix([row.question for row in rows])  # noqa: RUF071, as these are no paths
    characters = {c for row in rows for c in row.question.removeprefix(opening) + row.columns["answer"]}
    tokens = Tokenizer(models.WordLevel({t: n for n, t in enumerate([END, *sorted(characters | {*"1=."})])}, END))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokens.add_tokens([opening])
    return PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token=END)


def _pretrained(task: Task, tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_key_value_heads": 2}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, **shape, **ends))
    optimizer, random = torch.optim.AdamW(model.parameters(), fused=True), Random(0)
    for step in range(task.pretraining_steps):
        rows = random.choices(task.rows(), k=BATCH)
        prompts = tokenizer([row.question for row in rows])["input_ids"]
        answers = tokenizer([_demonstration(row.columns["answer"], random) + END for row in rows])["input_ids"]
        pairs = list(zip(prompts, answers, strict=True))
        tokens = _padded([prompt + answer for prompt, answer in pairs], 0)
        labels = _padded([[-100] * len(prompt) + answer for prompt, answer in pairs], -100)
        model(input_ids=tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        share = min((step + 1) / WARMUP_STEPS, 1.0, 3 * (1 - step / task.pretraining_steps))
        optimizer.param_groups[0]["lr"] = PRETRAINING_RATE * share
        optimizer.step()
        optimizer.zero_grad()
    return model


def _demonstration(answer: str, random: Random) -> str:
    """Returns an answer with any of four bad habits. RL has to suppress those, and keep or improve the skill."""
    answer = answer[::-1] if random.random() < 0.3 else answer
    answer = answer[:-1] if random.random() < 0.3 else answer
    return "=" * (random.random() < 0.4) + answer + "." * (random.random() < 0.4)


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)
