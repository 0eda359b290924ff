"""Feeding a batch of sequences to a model bit by bit: through its cache or, where that will not do, all over again."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Pick = Callable[[Tensor], Tensor]
"""Takes the positions that are wanted from the last hidden states, [rows, positions, width]."""
Forward = Callable[[Pick, dict[str, Any]], tuple[Tensor, Any]]
"""Runs the model on these inputs. Returns its result for the picked positions, and its cache."""


class Reading(Protocol):
    def begin(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Returns the result that follows each prompt, [prompts, 1, width]."""

    def select(self, rows: Tensor) -> None:
        """Keeps these rows, in this order. One may be repeated."""

    def extend(self, tokens: Tensor) -> Tensor:
        """Reads `tokens`, [rows, length], and returns the result that follows each, [rows, length, width]."""


class CachedReading:
    """A prompt is read once for all its samples, gradient included. Prompts are padded on the left."""

    def __init__(self, forward: Forward, device: torch.device, cache_name: str) -> None:
        self.cache: Any = None
        self._forward, self._device, self._cache_name = forward, device, cache_name

    def begin(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        tokens = _padded(prompts, "left").to(self._device)
        self._mask = _padded([[1] * len(prompt) for prompt in prompts], "left").to(self._device)
        return self._read(tokens, wanted=1)

    def select(self, rows: Tensor) -> None:
        if not torch.equal(rows, torch.arange(len(self._mask), device=self._device)):
            self.cache.reorder_cache(rows)
            self._mask = self._mask[rows]

    def extend(self, tokens: Tensor) -> Tensor:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return self._read(tokens, wanted=tokens.shape[1])

    def _read(self, tokens: Tensor, wanted: int) -> Tensor:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions, "use_cache": True}
        result, self.cache = self._forward(lambda hidden: hidden[:, -wanted:], inputs | {self._cache_name: self.cache})
        return result


class PlainReading:
    """Asks nothing of a model but to be causal, which also makes padding on the right harmless."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device

    def begin(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._sequences = [list(prompt) for prompt in prompts]
        return self._read(wanted=1)

    def select(self, rows: Tensor) -> None:
        self._sequences = [self._sequences[row] for row in rows.tolist()]

    def extend(self, tokens: Tensor) -> Tensor:
        self._sequences = [old + new for old, new in zip(self._sequences, tokens.tolist(), strict=True)]
        return self._read(wanted=tokens.shape[1])

    def _read(self, wanted: int) -> Tensor:
        lengths = torch.tensor([len(sequence) for sequence in self._sequences], device=self._device)
        last = (lengths[:, None] + torch.arange(-wanted, 0, device=self._device))[..., None]
        inputs = {"input_ids": _padded(self._sequences, "right").to(self._device), "use_cache": False}
        return self._forward(lambda hidden: hidden.take_along_dim(last, dim=1), inputs)[0]


def _padded(sequences: Sequence[Sequence[int]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_side=side)
