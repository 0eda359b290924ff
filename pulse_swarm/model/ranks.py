"""The processes that share a trainer's model and its work."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from torch import Tensor

Result = TypeVar("Result")
Reduction = Literal["sum", "min", "max"]


class Ranks:
    """One rank alone. A subclass spans several, and all of those must then make the same calls in the same order."""

    rank = 0
    count = 1

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Reduces a tensor on the model's device over all ranks, in place."""
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites a tensor on the model's device with rank 0's."""
        return tensor

    def in_lockstep(self, model: Any, work: Callable[[], Result], filler: Callable[[], object] | None = None) -> Result:
        """Runs passes through the model. If `work` fails on one rank, it fails on all.

        A rank that is done before the others repeats `filler`, a forward pass, which they need for their own.
        """
        return work()


ONE_RANK = Ranks()
