"""Micro-batch and sampling batch sizes, and shrinking them when memory runs out."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self, TypeVar

from pulse_swarm.config.resources import MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS, SAMPLES_AT_ONCE, MemoryPlan
from pulse_swarm.errors import UserError
from pulse_swarm.model.devices import is_out_of_memory, release_cached_memory

Result = TypeVar("Result")


@dataclass
class BatchLimits:
    """How much a policy computes at once. Results do not depend on it."""

    tokens: int = MICRO_BATCH_TOKENS
    """The size of a micro-batch, any padding included. It always has room for one completion."""
    checkpointing: bool = False
    samples: int = SAMPLES_AT_ONCE
    on_shrink: Callable[[str], None] = lambda _: None
    checkpoint_above: float = math.inf
    """The tokens beyond which a micro-batch is checkpointed in any case, as one very long prompt may be."""
    _is_retrying: bool = field(default=False, init=False)

    @classmethod
    def of(cls, plan: MemoryPlan, on_shrink: Callable[[str], None] = lambda _: None) -> Self:
        return cls(plan.tokens, plan.placement.checkpointing, plan.samples, on_shrink, plan.checkpoint_above)

    def run_micro_batches(self, attempt: Callable[[], Result]) -> Result:
        """Runs `attempt`, and again from the start with smaller micro-batches whenever it runs out of memory."""
        return self._retrying(attempt, self._shrink_micro_batch)

    def run_sampling(self, attempt: Callable[[], Result]) -> Result:
        """Runs `attempt`, and again with fewer samples at once whenever it runs out of memory."""
        return self._retrying(attempt, self._shrink_sampling)

    def _retrying(self, attempt: Callable[[], Result], shrink: Callable[[], str | None]) -> Result:
        """Of nested calls only the outermost retries, so that several ranks start again together."""
        if self._is_retrying:
            return attempt()
        while True:
            self._is_retrying = True
            try:
                return attempt()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            finally:
                self._is_retrying = False
            gc.collect()  # not in the handler, where the traceback still holds the tensors
            release_cached_memory()
            if not (remedy := shrink()):
                raise UserError(
                    "This machine ran out of memory, even for one completion at a time. "
                    "Close other programs, or use --role rollout, which needs far less than a trainer."
                )
            self.on_shrink(f"out of memory: trying again with {remedy}")

    def _shrink_micro_batch(self) -> str | None:
        if self.tokens > MIN_MICRO_BATCH_TOKENS:
            self.tokens //= 2
            return f"micro-batches of {self.tokens} tokens"
        if not self.checkpointing:
            self.checkpointing = True
            return "gradient checkpointing"
        return None

    def _shrink_sampling(self) -> str | None:
        if self.samples == 1:
            return None
        self.samples //= 2
        return f"{self.samples} samples at a time"
