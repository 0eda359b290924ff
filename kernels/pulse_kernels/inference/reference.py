"""The decode kernels in plain PyTorch: their definition, and the backend of a device that has no other."""

import math

import torch
from torch import Tensor

from pulse_kernels.inference.noise import gumbel_noise
from pulse_kernels.types import Attention

NOISE_ELEMENTS = 1 << 24  # held at a time


def draw(logits: Tensor, rows: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    vocabulary = torch.arange(logits.shape[1], device=logits.device)
    tokens, logprobs = torch.empty_like(rows), torch.empty_like(temperatures)
    size = max(1, NOISE_ELEMENTS // len(vocabulary))
    for some in (slice(start, start + size) for start in range(0, len(rows), size)):
        table = (logits[rows[some]].float() / temperatures[some, None]).log_softmax(dim=1)
        tokens[some] = (table + gumbel_noise(keys[some], positions[some], vocabulary)).argmax(dim=1)
        logprobs[some] = table.gather(1, tokens[some, None])[:, 0]
    return tokens, logprobs


def paged_attention(queries: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, rule: Attention) -> Tensor:
    keys, values = cache[slots].permute(2, 0, 3, 1, 4)  # each [rows, KV heads, tokens, width]
    scores = (queries.unflatten(1, (cache.shape[2], -1)) @ keys.mT).float() * rule.scale
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    ages = lengths[:, None] - 1 - torch.arange(slots.shape[1], device=slots.device)
    is_hidden = (ages < 0) | (ages >= rule.window)
    weights = scores.masked_fill(is_hidden[:, None, None], -math.inf).softmax(dim=-1)
    return torch.matmul(weights.to(values.dtype), values).flatten(1, 2)
