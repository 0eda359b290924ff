"""Prefill and decode with a paged KV cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from pulse_kernels.inference import Attention, paged_attention
from pulse_swarm.config.resources import PREFILL_TOKENS
from pulse_swarm.model.attention import forward_with
from pulse_swarm.model.forward import Forward
from pulse_swarm.model.kv_cache import Integers, PagedKVCache
from pulse_swarm.model.packed_attention import Packing, Segment


class PagedDecoder:
    """Decodes a token at a time, without gradients or padding. A prefill adds rows after those that it has."""

    can_add_rows = True

    def __init__(self, forward: Forward, device: torch.device, config: PreTrainedConfig) -> None:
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

        return forward_with(attend, self._forward, self._config, tokens, lengths[:, None] - 1, lambda hidden: hidden)

    def _prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Reads the prompts end to end, as one row of the model's input."""
        lengths = [len(prompt) for prompt in prompts]
        columns = prompts, map(self._cache.add_row, lengths)
        tokens, written = (self._upload(np.concatenate(list(column))) for column in columns)
        lasts = self._upload(np.array(list(accumulate(lengths))) - 1)
        packing = Packing(list(map(Segment, lengths)), self._device)

        def attend(layer: int, queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
            self._cache.write(layer, written, entries)
            return packing.attend(layer, queries, entries, rule)

        inputs = tokens[None], packing.positions[None]
        return forward_with(attend, self._forward, self._config, *inputs, lambda hidden: hidden[0, lasts, None])

    def _upload(self, array: Integers) -> Tensor:
        """Copies to the device. From pinned memory, that does not wait for a GPU's earlier work."""
        tensor = torch.from_numpy(array).contiguous()
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _prefill_batches(prompts: Sequence[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    batch: list[Sequence[int]] = []
    for prompt in prompts:
        if batch and sum(map(len, batch)) + len(prompt) > PREFILL_TOKENS:
            yield batch
            batch = []
        batch.append(prompt)
    yield batch
