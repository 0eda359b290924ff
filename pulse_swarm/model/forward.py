"""Prefill and decode for a batch of sequences: with the model's KV cache or, where that is unreliable, without."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

Pick = Callable[[Tensor], Tensor]
"""Takes the positions that are wanted from the last hidden states, [rows, positions, width]."""
Forward = Callable[[Pick, dict[str, Any]], tuple[Tensor, Any]]
"""Runs the model on these inputs. Returns its result for the picked positions, and its cache."""


class Decoder(Protocol):
    """Runs a model over growing sequences. Its results are logits or last hidden states."""

    can_add_rows: bool
    """Whether `prefill` may be called again, for more rows after those that it has."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Starts a row for each prompt, and returns the result that follows it, [prompts, 1, width]."""

    def reorder(self, rows: Tensor) -> None:
        """Keeps these rows, in this order. One may be repeated."""

    def decode(self, tokens: Tensor) -> Tensor:
        """Appends `tokens`, [rows, length], and returns the result that follows each, [rows, length, width]."""


class CachedDecoder:
    """Decodes with a KV cache. A prompt is left-padded and prefilled once for all its samples."""

    can_add_rows = False

    def __init__(self, forward: Forward, device: torch.device, cache_name: str) -> None:
        self.cache: Any = None
        self._forward, self._device, self._cache_name = forward, device, cache_name

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        tokens = padded(prompts, "left").to(self._device)
        self._mask = padded([[1] * len(prompt) for prompt in prompts], "left").to(self._device)
        return self._run(tokens, wanted=1)

    def reorder(self, rows: Tensor) -> None:
        if not torch.equal(rows, torch.arange(len(self._mask), device=self._device)):
            self.cache.reorder_cache(rows)
            self._mask = self._mask[rows]

    def decode(self, tokens: Tensor) -> Tensor:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return self._run(tokens, wanted=tokens.shape[1])

    def _run(self, tokens: Tensor, wanted: int) -> Tensor:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions, "use_cache": True}
        result, self.cache = self._forward(lambda hidden: hidden[:, -wanted:], inputs | {self._cache_name: self.cache})
        return result


class UncachedDecoder:
    """Recomputes whole sequences at each call. It needs only a causal model, for which right padding is harmless."""

    can_add_rows = False

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._sequences = [list(prompt) for prompt in prompts]
        return self._run(wanted=1)

    def reorder(self, rows: Tensor) -> None:
        self._sequences = [self._sequences[row] for row in rows.tolist()]

    def decode(self, tokens: Tensor) -> Tensor:
        self._sequences = [old + new for old, new in zip(self._sequences, tokens.tolist(), strict=True)]
        return self._run(wanted=tokens.shape[1])

    def _run(self, wanted: int) -> Tensor:
        lengths = torch.tensor([len(sequence) for sequence in self._sequences], device=self._device)
        last = (lengths[:, None] + torch.arange(-wanted, 0, device=self._device))[..., None]
        inputs = {"input_ids": padded(self._sequences, "right").to(self._device), "use_cache": False}
        return self._forward(lambda hidden: hidden.take_along_dim(last, dim=1), inputs)[0]


def padded(sequences: Sequence[Sequence[int]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_side=side)


class RopeSwitches:
    """The sequence lengths at which a model's rotary frequencies change, as LongRoPE's do."""

    def __init__(self, config: PreTrainedConfig) -> None:
        parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
        self._lengths: set[int] = {
            rope["original_max_position_embeddings"]
            for rope in (parameters, *parameters.values())  # some models have a set for each type of layer
            if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
        }

    def limit(self, length: int) -> int:
        """Returns the longest sequence that has the same frequencies as one of this length."""
        return min((switch for switch in self._lengths if length <= switch), default=sys.maxsize)
