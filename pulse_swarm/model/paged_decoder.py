"""Prefill and decode with a paged KV cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from pulse_kernels.inference import Attention, paged_attention
from pulse_swarm.config.resources import PREFILL_TOKENS
from pulse_swarm.model.attention import forward_with
from pulse_swarm.model.forward import Forward
from pulse_swarm.model.kv_cache import Integers, PagedKVCache
from pulse_swarm.model.packed_attention import Packing, Segment, attend_after


class _Piece(NamedTuple):
    """The slots of a prompt's start, which the cache has, and the tokens that follow."""

    shared: Integers
    tokens: Sequence[int]


class PagedDecoder:
    """Decodes a token at a time, without gradients or padding. A prefill adds rows after those that it has."""

    can_add_rows = True

    def __init__(self, forward: Forward, device: torch.device, config: PreTrainedConfig) -> None:
        self._forward, self._device, self._config = forward, device, config.get_text_config()
        self._cache = PagedKVCache()

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Computes only what follows the longest kept prefix of each prompt, and at least its last token."""
        shared = [self._cache.longest_prefix(prompt[:-1]) for prompt in prompts]
        pieces = [_Piece(slots, prompt[len(slots) :]) for prompt, slots in zip(prompts, shared, strict=True)]
        return torch.cat([self._prefill(some) for some in _prefill_batches(pieces)])

    @property
    def has_prefixes(self) -> bool:
        return bool(self._cache.prefixes)

    def keep_prefixes(self, rows: Sequence[tuple[int, Sequence[int]]], most: int) -> None:
        """Keeps the KV cache of these rows' tokens for later prefills, and drops the oldest beyond `most`."""
        for row, tokens in rows:
            self._cache.keep_prefix(row, tokens)
        del self._cache.prefixes[: max(0, len(self._cache.prefixes) - most)]

    def reorder(self, rows: Tensor) -> None:
        self._cache.reorder(rows.cpu().numpy())

    def decode(self, tokens: Tensor) -> Tensor:
        cache = self._cache
        written, slots, lengths = map(self._upload, (cache.extend_rows(), cache.slots, cache.lengths))

        def attend(layer: int, queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
            return paged_attention(queries, cache.write(layer, written, entries), slots, lengths, rule)

        return forward_with(attend, self._forward, self._config, tokens, lengths[:, None] - 1, lambda hidden: hidden)

    def _prefill(self, pieces: Sequence[_Piece]) -> Tensor:
        """Reads the pieces end to end, as one row of the model's input."""
        cache, lengths = self._cache, [len(piece.tokens) for piece in pieces]
        new = [cache.add_row(len(piece.tokens), piece.shared) for piece in pieces]
        places = [np.arange(len(piece.tokens)) + len(piece.shared) for piece in pieces]
        columns = [piece.tokens for piece in pieces], new, places
        tokens, written, positions = (self._upload(np.concatenate(column)) for column in columns)
        lasts = self._upload(np.array(list(accumulate(lengths))) - 1)
        packing, rows = Packing(list(map(Segment, lengths)), self._device), list[Tensor]()
        if any(len(piece.shared) for piece in pieces):
            rows = [self._upload(np.concatenate([piece.shared, own])) for piece, own in zip(pieces, new, strict=True)]

        def attend(layer: int, queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
            held = cache.write(layer, written, entries)
            if not rows:
                return packing.attend(layer, queries, entries, rule)
            return torch.cat(
                [attend_after(own, held[row], rule) for own, row in zip(queries.split(lengths), rows, strict=True)]
            )

        inputs = tokens[None], positions[None]
        return forward_with(attend, self._forward, self._config, *inputs, lambda hidden: hidden[0, lasts, None])

    def _upload(self, array: Integers) -> Tensor:
        """Copies to the device. From pinned memory, that does not wait for a GPU's earlier work."""
        tensor = torch.from_numpy(array).contiguous()
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _prefill_batches(pieces: Sequence[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        if batch and sum(len(each.tokens) for each in (*batch, piece)) > PREFILL_TOKENS:
            yield batch
            batch = []
        batch.append(piece)
    yield batch
