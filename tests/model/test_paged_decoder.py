"""The paged KV cache, and each family of models that uses it, against transformers reading one row eagerly."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from pulse_swarm.config.model_shape import PACKED_MODEL_TYPES
from pulse_swarm.inference.builtin import sample
from pulse_swarm.model import paged_decoder
from pulse_swarm.model.forward import CachedDecoder
from pulse_swarm.model.kv_cache import PAGE_SLOTS, PagedKVCache
from pulse_swarm.model.paged_decoder import PagedDecoder
from pulse_swarm.model.policy import Policy
from support.architectures import CONFIGS, GROUPED, MIXTURES, random_model
from support.groups import job, worst_severity

CPU = torch.device("cpu")
# Every family is given a window, also those that ignore one.
WINDOWED = {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1, "pad_token_id": 0}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
PARTICULAR = {
    "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
    "gemma3_text": MIXED_LAYERS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"attention_multiplier": 0.7, "logits_scaling": 2.0},
    "olmo3": MIXED_LAYERS,
    "smollm3": {"no_rope_layer_interval": 2},
}


def assert_decodes_as_transformers(folder, loader):
    decoder, plain = (
        Policy(folder, CPU, trainable=False).logits_decoder(),
        loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager"),
    )
    assert isinstance(decoder, PagedDecoder)
    rng, rows = random.Random(0), []

    def check(logits, sequences):
        expected = [plain(input_ids=torch.tensor([row]), use_cache=False).logits[0, -1] for row in sequences]
        torch.testing.assert_close(logits[:, 0], torch.stack(expected), rtol=0, atol=1e-4)

    for lengths, kept in (((15, 1, 3), [2, 0, 0, 1]), ((7,), [4, 2, 1, 2])):
        prompts = [[rng.randrange(10) for _ in range(length)] for length in lengths]
        check(decoder.prefill(prompts), prompts)
        rows = [(rows + prompts)[row] for row in kept]
        decoder.reorder(torch.tensor(kept))
        for _ in range(2):
            rows = [[*row, rng.randrange(10)] for row in rows]
            check(decoder.decode(torch.tensor([row[-1:] for row in rows])), rows)


@pytest.mark.parametrize("family", sorted(PACKED_MODEL_TYPES))
@torch.no_grad()
def test_a_family_decodes_as_transformers_does(family, tmp_path, monkeypatch):
    monkeypatch.setattr(paged_decoder, "PREFILL_TOKENS", 16)
    config = CONFIGS.get(family, GROUPED) | WINDOWED | PARTICULAR.get(family, {})
    random_model(family, config).save_pretrained(tmp_path)
    assert_decodes_as_transformers(tmp_path, AutoModelForCausalLM)


@torch.no_grad()
def test_so_does_the_language_model_of_a_multimodal_one(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = GROUPED | WINDOWED | MIXED_LAYERS | {"initializer_range": 0.2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=1)
    AutoModelForMultimodalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    assert_decodes_as_transformers(tmp_path, AutoModelForMultimodalLM)


def test_another_family_samples_with_its_own_cache_one_batch_at_a_time(tmp_path):
    random_model("gpt_oss", MIXTURES["gpt_oss"] | {"num_hidden_layers": 2}).save_pretrained(tmp_path)
    policy = Policy(tmp_path, CPU, trainable=False)
    policy.limits.samples = 13
    assert isinstance(policy.logits_decoder(), CachedDecoder)
    assert worst_severity(policy, job(), sample(policy, job())) < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_rows_keep_their_tokens_and_freed_pages_are_used_again(seed):
    rng, cache, rows, serial, most_pages = random.Random(seed), PagedKVCache(), [], 0, 0

    def write(slots):
        nonlocal serial
        serial += len(slots)
        entries = torch.arange(serial - len(slots), serial)
        return entries.tolist(), cache.write(0, torch.from_numpy(slots), entries)

    for _ in range(400):
        if len(rows) < 4:
            rows.append(write(cache.add_row(rng.randint(1, 40)))[0])
        most_pages = max(most_pages, len(np.unique(cache.slots // PAGE_SLOTS)))
        kept = [row for row in range(len(rows)) for _ in range(rng.choices([0, 1, 2], [2, 30, 1])[0])] or [0]
        cache.reorder(np.array(kept))
        added, held = write(cache.extend_rows())
        rows = [[*rows[row], token] for row, token in zip(kept, added, strict=True)]
        assert [held[cache.slots[row, :length]].tolist() for row, length in enumerate(cache.lengths)] == rows
    assert len(held) < 1.5 * most_pages * PAGE_SLOTS < serial / 2
