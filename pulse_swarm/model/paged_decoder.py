"""Prefill and decode with a paged KV cache: an unchanged transformers model, with our attention plugged into it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

from pulse_kernels.inference import Attention, paged_attention
from pulse_swarm.model.forward import Forward, Pick
from pulse_swarm.model.kv_cache import Integers, PagedKVCache

# These take positions from `position_ids` alone, and tell the attention function all that it needs. A short probe
# cannot show that, since windows and chunks are thousands of tokens long. So each is tested with short ones.
PAGED_MODEL_TYPES = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3"}
    | {"phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
PREFILL_TOKENS = 2048  # in one forward pass, unless a single prompt has more

_ATTENTION_NAME = "pulse_swarm"  # transformers builds no mask for a name that it has no mask function for

Attend = Callable[[int, Tensor, Tensor, Attention], Tensor]
"""Takes a layer's number, queries [tokens, heads, width], and keys and values [tokens, 2, KV heads, width]."""


class PagedDecoder:
    """Decodes a token at a time, without gradients or padding. A prefill adds rows after those that it has."""

    can_add_rows = True

    def __init__(self, forward: Forward, device: torch.device, config: PreTrainedConfig) -> None:
        AttentionInterface.register(_ATTENTION_NAME, _attention)
        self._forward, self._device, self._config = forward, device, config.get_text_config()
        self._cache = PagedKVCache()

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        return torch.cat([self._prefill(some) for some in _prefill_batches(prompts)])

    def reorder(self, rows: Tensor) -> None:
        self._cache.reorder(rows.cpu().numpy())

    def decode(self, tokens: Tensor) -> Tensor:
        cache = self._cache
        written, slots, lengths = map(self._upload, (cache.extend_rows(), cache.slots, cache.lengths))

        def attend(layer: int, queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
            return paged_attention(queries, cache.write(layer, written, entries), slots, lengths, rule)

        return self._run(tokens, lengths[:, None] - 1, attend, lambda hidden: hidden)

    def _prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Reads the prompts end to end, as one row of the model's input."""
        lengths = [len(prompt) for prompt in prompts]
        columns = prompts, map(np.arange, lengths), map(self._cache.add_row, lengths)
        tokens, positions, written = (self._upload(np.concatenate(list(column))) for column in columns)
        lasts = self._upload(np.array(list(accumulate(lengths))) - 1)

        def attend(layer: int, queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
            self._cache.write(layer, written, entries)
            return torch.cat(
                list(map(partial(_causal_attention, rule), queries.split(lengths), entries.split(lengths)))
            )

        return self._run(tokens[None], positions[None], attend, lambda hidden: hidden[0, lasts, None])

    def _run(self, tokens: Tensor, positions: Tensor, attend: Attend, pick: Pick) -> Tensor:
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False, "attend": attend}
        usual, self._config._attn_implementation = self._config._attn_implementation, _ATTENTION_NAME
        try:
            return self._forward(pick, inputs)[0]
        finally:
            self._config._attn_implementation = usual

    def _upload(self, array: Integers) -> Tensor:
        """Copies to the device. From pinned memory, that does not wait for a GPU's earlier work."""
        tensor = torch.from_numpy(array).contiguous()
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    attend: Attend,
    scaling: float,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Is called by each attention layer, with tensors of [rows, heads, tokens, width]."""
    queries, keys, values = (part.to(value.dtype).transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    rule = Attention(scaling, softcap or 0.0, sliding_window or Attention.window)
    result = attend(module.layer_idx, queries, torch.stack([keys, values], dim=1), rule)
    return result.unflatten(0, (len(query), -1)), None


def _causal_attention(rule: Attention, queries: Tensor, entries: Tensor) -> Tensor:
    """Returns the attention of each token of one prompt over those up to it."""
    keys, values = entries.repeat_interleave(queries.shape[1] // entries.shape[2], dim=2).permute(1, 2, 0, 3)[:, None]
    heads, length = queries.transpose(0, 1)[None], len(queries)
    is_seen = None
    if rule.softcap or rule.window < length:
        is_seen = queries.new_ones(length, length, dtype=torch.bool).tril().triu(1 - min(rule.window, length))
    if is_seen is not None and rule.softcap:
        scores = ((heads @ keys.mT).float() * (rule.scale / rule.softcap)).tanh() * rule.softcap
        result = torch.matmul(scores.masked_fill(~is_seen, -math.inf).softmax(dim=-1).to(values.dtype), values)
    else:
        result = scaled_dot_product_attention(heads, keys, values, is_seen, is_causal=is_seen is None, scale=rule.scale)
    return result[0].transpose(0, 1)


def _prefill_batches(prompts: Sequence[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    batch: list[Sequence[int]] = []
    for prompt in prompts:
        if batch and sum(map(len, batch)) + len(prompt) > PREFILL_TOKENS:
            yield batch
            batch = []
        batch.append(prompt)
    yield batch
