"""Plugging our own attention into an unchanged transformers model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from pulse_kernels.types import Attention
from pulse_swarm.model.forward import Forward, Pick

_NAME = "pulse_swarm"  # transformers builds no mask for a name that it has no mask function for

Attend = Callable[[int, Tensor, Tensor, Attention], Tensor]
"""Takes a layer's number, queries [tokens, heads, width], and keys and values [tokens, 2, KV heads, width]."""


def forward_with(
    attend: Attend, forward: Forward, config: PreTrainedConfig, tokens: Tensor, positions: Tensor, pick: Pick
) -> Tensor:
    """Runs the model on tokens at these positions, both [rows, length], with `attend` as each layer's attention."""
    AttentionInterface.register(_NAME, _attention)
    with implementation(config, _NAME):
        return forward(pick, {"input_ids": tokens, "position_ids": positions, "use_cache": False, "attend": attend})[0]


@contextmanager
def implementation(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """Makes the layers of a text config use the attention that has this name."""
    usual, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = usual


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
