"""The kernels' argument and result types."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Momentum and gradients below this become zero, so no result depends on how a device treats denormals.
FLUSH_BELOW = 2.0**-100

# Quantised entries stay exact in FP32, and 255 of them add up within int32.
MAX_QUANTA = 2**23

# The root of Adam's second moment is stored as an 8-bit float: the low 5 bits of the exponent and 3 of the mantissa of
# the root plus this. So it is exact at 0, has 8 steps an octave above Adam's epsilon, and ends at 15.
ROOT_OFFSET = 2.0**-28
ROOT_SHIFT, FIRST_ROOT_CODE = 20, (127 - 28) << 3


class Sparse(NamedTuple):
    """Some entries of a flat tensor. `indices` is int64 and strictly increasing."""

    indices: Tensor
    values: Tensor

    def to(self, device: torch.device | str) -> "Sparse":
        return Sparse(self.indices.to(device), self.values.to(device))

    def within(self, span: slice) -> "Sparse":
        """Returns the entries in a span, with their indices as they are. They must be on the host."""
        first, end = self.indices.numpy().searchsorted((span.start, span.stop))
        return Sparse(self.indices[first:end], self.values[first:end])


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


class AdamStep(NamedTuple):
    """The constants of one Adam step."""

    gradient_scale: float
    """The factor that clips the gradient."""
    beta1: float
    beta2: float
    step_size: float
    """The learning rate, with the first moment's bias correction."""
    root_scale: float
    """The bias correction of the second moment's root."""
    epsilon: float
    ratio_unit: float
    """What 1 stands for in the stored ratio of the first moment to that root."""


@dataclass(frozen=True)
class Attention:
    """How one layer's queries weigh its keys."""

    scale: float
    softcap: float = 0.0
    """Unless it is 0, scores pass through a tanh that keeps them within this."""
    window: int = 2**31 - 1
    """How many tokens a query sees, its own included."""


def check_alike(*tensors: Tensor) -> None:
    """Raises `ValueError` unless a kernel, which checks no bounds, can run over these tensors together."""
    shape = (tensors[0].numel(),)
    for tensor in tensors:
        if tensor.shape != shape or tensor.device != tensors[0].device or not tensor.is_contiguous():
            raise ValueError("kernels take flat, contiguous tensors of one length, on one device")
