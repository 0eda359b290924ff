"""Attention over sequences that are packed end to end, in which completions share their prompt.

It takes a block of queries at a time, with only the keys that those can see, and the backward pass computes each block
again. So no mask or table of scores outlives its block, and memory grows linearly with length on every device.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pulse_kernels.types import Attention

# Queries at a time. A larger block computes more scores only to mask them, and a smaller one leaves a GPU idle.
BLOCK_TOKENS = {"cpu": 128, "cuda": 512, "mps": 512}


class Segment(NamedTuple):
    """A prompt, or a completion of the nearest prompt before it."""

    length: int
    is_prompt: bool = True


class _Block(NamedTuple):
    """Some queries, and the segment and the prompt of the first. Later ones see nothing earlier than those."""

    queries: slice
    segment_start: int
    prompt: slice

    def keys(self, window: int) -> tuple[slice, slice]:
        return self.prompt, slice(max(self.segment_start, self.queries.start + 1 - window), self.queries.stop)


class Packing:
    """One row of packed segments: each token's position, and which tokens it attends to."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        lengths = np.array([segment.length for segment in segments])
        starts, numbers = np.array([0, *accumulate(lengths)]), np.arange(len(segments))
        is_prompt = np.array([segment.is_prompt for segment in segments])
        prompts = np.maximum.accumulate(np.where(is_prompt, numbers, 0))
        shared = np.where(is_prompt, 0, lengths[prompts])
        positions = np.arange(starts[-1]) + (shared - starts[:-1]).repeat(lengths)
        columns = positions, numbers.repeat(lengths), np.where(is_prompt, -1, prompts).repeat(lengths)
        self.positions, self._segments, self._prompts = torch.from_numpy(np.stack(columns)).to(device)
        self._longest = int((shared + lengths).max())
        self._blocks = [
            _Block(queries, int(starts[own]), slice(first := int(starts[prompts[own]]), first + int(shared[own])))
            for queries, own in _blocks(starts, BLOCK_TOKENS[device.type])
        ]

    def attend(self, _layer: int, queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
        """An `Attend` for this row."""
        result: Tensor = _BlockwiseAttention.apply(queries, entries, self, rule)  # type: ignore[no-untyped-call]
        return result

    def blocks(self, window: int) -> Iterator[tuple[slice, tuple[slice, slice], Tensor]]:
        """Yields each block's queries, its two spans of keys, and which of those keys each query sees."""
        for block in self._blocks:
            own, keys = block.queries, block.keys(window)
            segments, distances = (
                _joined(self._segments, keys),
                self.positions[own, None] - _joined(self.positions, keys),
            )
            is_seen = (segments == self._segments[own, None]).logical_or_(segments == self._prompts[own, None])
            is_seen &= distances >= 0
            yield own, keys, is_seen.logical_and_(distances < window) if window < self._longest else is_seen


class _BlockwiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, entries: Tensor, packing: Packing, rule: Attention) -> Tensor:
        context.save_for_backward(queries, entries)
        context.packing, context.rule, result = packing, rule, queries.new_empty(queries.shape)
        for own, keys, is_seen in packing.blocks(rule.window):
            result[own] = _attend(queries[own], _joined(entries, keys), is_seen, rule)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        queries, entries = (tensor.detach() for tensor in context.saved_tensors)
        of_queries, of_entries = torch.empty_like(queries), torch.zeros_like(entries, dtype=torch.float32)
        for own, (prompt, rest), is_seen in context.packing.blocks(context.rule.window):
            inputs = queries[own].requires_grad_(), _joined(entries, (prompt, rest)).requires_grad_()
            with torch.enable_grad():
                result = _attend(*inputs, is_seen, context.rule)
            of_queries[own], of_seen = torch.autograd.grad(result, inputs, gradient[own])
            of_entries[prompt].add_(of_seen[: prompt.stop - prompt.start])
            of_entries[rest].add_(of_seen[prompt.stop - prompt.start :])
        return of_queries, of_entries.to(entries.dtype), None, None


def attend_after(queries: Tensor, entries: Tensor, rule: Attention) -> Tensor:
    """Attends with the last tokens of one sequence, given the keys and values of all of it. It has no gradient."""
    positions, blocks = torch.arange(len(entries), device=entries.device), list[Tensor]()
    stop = len(entries) - len(queries)
    for block in queries.split(BLOCK_TOKENS[queries.device.type]):
        start, stop = stop, stop + len(block)
        distances = positions[start:stop, None] - positions[:stop]
        blocks.append(_attend(block, entries[:stop], (distances >= 0) & (distances < rule.window), rule))
    return torch.cat(blocks)


def _attend(queries: Tensor, entries: Tensor, is_seen: Tensor, rule: Attention) -> Tensor:
    """Computes one block, as a batch of KV heads that each have their query heads."""
    heads = queries.unflatten(1, (entries.shape[2], -1)).permute(1, 2, 0, 3)
    keys, values = (part.transpose(0, 1)[:, None].expand(-1, heads.shape[1], -1, -1) for part in entries.unbind(1))
    with torch.autocast(queries.device.type, enabled=False):
        if rule.softcap:
            scores = ((heads @ keys.mT).float() * (rule.scale / rule.softcap)).tanh() * rule.softcap
            result = torch.matmul(scores.masked_fill(~is_seen, -math.inf).softmax(dim=-1).to(values.dtype), values)
        else:
            result = scaled_dot_product_attention(heads, keys, values, is_seen, scale=rule.scale)
    return result.permute(2, 0, 1, 3).flatten(1, 2)


def _joined(tensor: Tensor, spans: tuple[slice, slice]) -> Tensor:
    return torch.cat([tensor[span] for span in spans])


def _blocks(starts: Any, size: int) -> Iterator[tuple[slice, int]]:
    """Yields spans of queries that end with a segment where they can, each with the number of its first segment."""
    start = 0
    while start < starts[-1]:
        own, last = np.searchsorted(starts, (start, start + size), side="right") - 1
        stop = int(starts[last]) if last > own else start + size
        yield slice(start, stop), int(own)
        start = stop
