"""How much a policy computes at once. It shrinks when memory runs out, and results do not depend on it."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from pulse_swarm.errors import UserError
from pulse_swarm.needs import MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS, SAMPLES_AT_ONCE

Result = TypeVar("Result")


@dataclass
class Budget:
    tokens: int = MICRO_BATCH_TOKENS
    """In a micro-batch, padding included. One always has at least a completion."""
    checkpointing: bool = False
    samples: int = SAMPLES_AT_ONCE
    on_shrink: Callable[[str], None] = lambda _: None

    def scoring(self, attempt: Callable[[], Result]) -> Result:
        """`attempt` must start from the beginning each time."""
        return self._retrying(attempt, self._score_less)

    def sampling(self, attempt: Callable[[], Result]) -> Result:
        return self._retrying(attempt, self._sample_less)

    def _retrying(self, attempt: Callable[[], Result], shrink: Callable[[], str | None]) -> Result:
        while True:
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
            gc.collect()  # not in the handler, where the traceback still holds the tensors
            torch.cuda.empty_cache()
            if not (remedy := shrink()):
                raise UserError(
                    "This machine ran out of memory, even for one completion at a time. "
                    "Close other programs, or use --role rollout, which needs far less than a trainer."
                )
            self.on_shrink(f"out of memory: trying again with {remedy}")

    def _score_less(self) -> str | None:
        if self.tokens > MIN_MICRO_BATCH_TOKENS:
            self.tokens //= 2
            return f"micro-batches of {self.tokens} tokens"
        if not self.checkpointing:
            self.checkpointing = True
            return "gradient checkpointing"
        return None

    def _sample_less(self) -> str | None:
        if self.samples == 1:
            return None
        self.samples //= 2
        return f"{self.samples} samples at a time"


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's CPU allocator raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
