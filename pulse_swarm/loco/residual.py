"""Error feedback: the part of a trainer's progress that the swarm has not received yet."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.modes import gate_rule
from pulse_swarm.loco.shards import decode_shard, encode_shard
from pulse_swarm.settings import Settings

# No weight, update or Adam moment comes near this. One whose top exponent bit has flipped is far beyond it.
MAX_SANE = 2.0**60


class Sent(NamedTuple):
    shard: bytes
    receipt: bytes
    """The same entries for the sender to keep, readable when `theta` has moved on."""


class Residual:
    """Lives on the same device as `theta`."""

    def __init__(self, layout: Layout, settings: Settings, device: torch.device | str = "cpu") -> None:
        self.values = torch.zeros(layout.size, device=device)
        self.momentum = torch.zeros(layout.size * settings.swarm.local_momentum, device=device)
        """Empty unless momentum is local."""
        self._outer = settings.swarm
        self._spans = layout.shards
        self._rule = gate_rule(settings)
        self._mode = settings.swarm.exchange

    def send(self, theta: Tensor, local: Tensor) -> Iterator[Sent]:
        """Adds the progress from `theta` to `local`, and takes out what passes the gate, one shard at a time."""
        for span in self._spans:
            entries = pulse_kernels.gate(theta[span], self._goal(theta, local, span), self.values[span], self._rule)
            shard = encode_shard(entries, theta[span], self._mode)
            yield Sent(shard, encode_shard(entries, _zeros(span), self._mode) if self._mode == "packed" else shard)

    def keep(self, theta: Tensor, local: Tensor) -> None:
        """Adds the progress from `theta` to `local`, to be sent later."""
        for span in self._spans:
            self.values[span] += theta[span] - self._goal(theta, local, span)

    def add(self, receipts: Iterable[bytes], sign: int) -> None:
        """Takes back (+1) a contribution that no commit included, or gives it up again (-1)."""
        for span, entries in zip(self._spans, self.read(receipts), strict=True):
            indices, values = entries.to(self.values.device)
            self.values[span][indices] += values.float() * (sign * (self._rule.quantum or 1.0))

    def repair(self) -> list[str]:
        """Zeroes the entries that are corrupt, and returns where there were any."""
        tensors = {"the residual": self.values, "the momentum": self.momentum}
        corrupt = [name for name, tensor in tensors.items() if not is_sane(tensor)]
        for name in corrupt:
            for piece in (tensors[name][span] for span in self._spans):
                piece.copy_(piece.where(piece.abs() < MAX_SANE, 0.0))
        return corrupt

    def read(self, receipts: Iterable[bytes]) -> Iterator[Sparse]:
        """Touches no tensor, so any thread may call it."""
        for span, data in zip(self._spans, receipts, strict=True):
            yield decode_shard(data, _zeros(span), self._mode)

    def _goal(self, theta: Tensor, local: Tensor, span: slice) -> Tensor:
        """Where this trainer would have the weights go. With local momentum, that is its own Nesterov step."""
        reached = local[span].to(theta.device)
        if not self._outer.local_momentum:
            return reached
        progress, beta = theta[span] - reached, self._outer.outer_momentum
        momentum = self.momentum[span].mul_(beta).add_(progress)
        return progress.add_(momentum, alpha=beta).mul_(-self._outer.outer_learning_rate).add_(theta[span])


def is_sane(tensor: Tensor) -> bool:
    """Whether no entry is NaN or absurdly large. It takes one pass, and no scratch memory."""
    return not tensor.numel() or all(bool(extreme.abs() < MAX_SANE) for extreme in tensor.aminmax())


def _zeros(span: slice) -> Tensor:
    """What a receipt is coded against in place of `theta`. They take no memory."""
    return torch.zeros(1).expand(span.stop - span.start)
