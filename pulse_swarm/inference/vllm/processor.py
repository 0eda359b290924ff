"""The logits processor that makes vLLM draw as pulse-swarm does, since vLLM's seeded draw differs between its builds.

It makes the draw itself, and leaves only the winner in each row, with its log-prob at the request's temperature. A
greedy request must take that token, and `logprobs_mode="processed_logits"` hands the entry back untouched.
"""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

DRAW = "pulse_swarm_draw"
"""The entry of a request's `extra_args` that has its noise key and its temperature."""


def keep_only_draws(logits: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    """Draws from each row, and blanks it in place but for the winner's log-prob. It does not wait for the device."""
    from pulse_kernels.inference import draw

    tokens, logprobs = draw(logits, torch.arange(len(logits), device=logits.device), temperatures, keys, positions)
    return logits.fill_(-math.inf).scatter_(1, tokens[:, None], logprobs[:, None])


class KeyedDraw(LogitsProcessor):  # type: ignore[misc]
    """Keeps each request's key and temperature by its slot, on the device."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._states = req_states
        self._on_host = torch.ones(req_states.max_num_reqs), torch.zeros(req_states.max_num_reqs, dtype=torch.long)
        self._on_device = [column.to(req_states.device, copy=True) for column in self._on_host]
        self._is_stale = False

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        if (settings := (sampling_params.extra_args or {}).get(DRAW)) is None:  # vLLM's own, as it warms up
            return False
        temperatures, keys = self._on_host
        (keys[req_idx], temperatures[req_idx]), self._is_stale = settings, True
        return True

    def apply_staged_writes(self) -> None:
        if self._is_stale:
            for source, target in zip(self._on_host, self._on_device, strict=True):
                target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
            self._is_stale = False

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        slots, (temperatures, keys) = ctx.expanded_idx_mapping.long(), self._on_device
        positions = ctx.pos.long() + 1 - self._states.prompt_len.gpu[slots]
        return keep_only_draws(logits, temperatures[slots], keys[slots], positions)
