"""The kernels' argument and result types."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Momentum and gradients below this become zero, so no result depends on how a device treats denormals.
FLUSH_BELOW = 2.0**-100

# Quantised entries stay exact in FP32, and 255 of them add up within int32.
MAX_QUANTA = 2**23


class Sparse(NamedTuple):
    """Some entries of a flat tensor. `indices` is int64 and strictly increasing."""

    indices: Tensor
    values: Tensor

    def to(self, device: torch.device | str) -> "Sparse":
        return Sparse(self.indices.to(device), self.values.to(device))


@dataclass(frozen=True)
class Gate:
    """The rule for which entries of a pseudo-gradient are sent, and in which form."""

    reach: float
    """The clamp's margin: an entry is limited to one BF16 ulp of its weight plus this."""
    quantum: float | None = None
    """A power of two: entries are sent as int32 multiples of it. Without one they are sent as FP32."""
    visible_only: bool = True
    """Whether entries that would not change their BF16 weight stay in the error buffer."""


@dataclass(frozen=True)
class Nesterov:
    """The constants of one outer step. Each is rounded to FP32 before use."""

    scale: float
    """The factor that turns a summed entry into a mean pseudo-gradient."""
    rate: float
    momentum: float


@dataclass(frozen=True)
class Attention:
    """How one layer's queries weigh its keys."""

    scale: float
    softcap: float = 0.0
    """Unless it is 0, scores pass through a tanh that keeps them within this."""
    window: int = 2**31 - 1
    """How many tokens a query sees, its own included."""
