"""Error feedback: the part of a trainer's progress that the swarm has not received yet."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse
from pulse_kernels.optimizer import accumulate
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.rules import gate_rule
from pulse_swarm.loco.shards import decode_shard, encode_shard
from pulse_swarm.sync.spans import Spans, split_span

# No weight or update comes near this. One whose top exponent bit has flipped is far beyond it.
MAX_SANE = 2.0**60


class CompressedShard(NamedTuple):
    """One shard of a trainer's sparse pseudo-gradient."""

    shard: bytes
    local_copy: bytes
    """The same entries for the sender to keep, readable when `theta` has moved on."""


class ErrorFeedback:
    """A trainer's error buffer and local momentum, on the same device as `theta`."""

    def __init__(self, layout: Layout, settings: Settings, device: torch.device | str = "cpu") -> None:
        self.values = torch.zeros(layout.size, device=device)
        self.momentum = torch.zeros(layout.size * settings.swarm.local_momentum, dtype=torch.bfloat16, device=device)
        """Empty unless momentum is local."""
        self._outer = settings.swarm
        self._shards = layout.shards
        self._rounding_keys = count()
        self._rule = gate_rule(settings)
        self._mode = settings.swarm.exchange

    def compress(self, theta: Tensor, local: Spans) -> Iterator[CompressedShard]:
        """Adds the pseudo-gradient to the buffer, and yields the entries that are visible in BF16, shard by shard."""
        for span in self._shards:
            entries = self._gate(theta, local, span)
            shard = encode_shard(entries, theta[span], self._mode)
            yield CompressedShard(
                shard, encode_shard(entries, _zeros(span), self._mode) if self._mode == "packed" else shard
            )

    def accumulate(self, theta: Tensor, local: Spans) -> None:
        """Adds the pseudo-gradient, `theta` less `local`, to the buffer, to be sent later."""
        for span in split_span(len(theta)):
            self.values[span] += theta[span] - self._step_momentum(theta, local, span)

    def add_back(self, local_copies: Iterable[bytes], sign: int) -> None:
        """Adds back (+1) a contribution that no commit included, or takes it out again (-1)."""
        for span, entries in zip(self._shards, self.decode(local_copies), strict=True):
            indices, values = entries.to(self.values.device)
            self.values[span][indices] += values.float() * (sign * (self._rule.quantum or 1.0))

    def repair(self) -> list[str]:
        """Zeroes the entries that are corrupt, and returns where there were any."""
        tensors = {"the error buffer": self.values, "the momentum": self.momentum}
        corrupt = [name for name, tensor in tensors.items() if not is_sane(tensor)]
        for name in corrupt:
            for piece in (tensors[name][span] for span in split_span(len(self.values))):
                piece.copy_(piece.where(piece.abs() < MAX_SANE, 0.0))
        return corrupt

    def decode(self, local_copies: Iterable[bytes]) -> Iterator[Sparse]:
        """Yields the entries of a contribution's local copies. It touches no state, so any thread may call it."""
        for span, data in zip(self._shards, local_copies, strict=True):
            yield decode_shard(data, _zeros(span), self._mode)

    def _gate(self, theta: Tensor, local: Spans, shard: slice) -> Sparse:
        found = []
        for span in split_span(shard) or [shard]:
            reached = self._step_momentum(theta, local, span)
            indices, values = pulse_kernels.gate(theta[span], reached, self.values[span], self._rule).to("cpu")
            found.append((indices + (span.start - shard.start), values))
        return Sparse(*map(torch.cat, zip(*found, strict=True)))

    def _step_momentum(self, theta: Tensor, local: Spans, span: slice) -> Tensor:
        """Updates the local momentum, and returns where its Nesterov step leads. Without one, returns `local`."""
        reached = local[span].to(theta.device)
        if not self._outer.local_momentum:
            return reached
        progress, beta = theta[span] - reached, self._outer.outer_momentum
        step = self.momentum[span].to(progress, copy=True).mul_(beta * beta).add_(progress, alpha=1 + beta)
        accumulate(self.momentum[span], progress, next(self._rounding_keys) % 2**31, beta)
        return torch.add(theta[span], step, alpha=-self._outer.outer_learning_rate, out=step)


def is_sane(tensor: Tensor) -> bool:
    """Returns whether no entry is NaN or absurdly large. It takes one pass, and no scratch memory."""
    return not tensor.numel() or all(bool(extreme.abs() < MAX_SANE) for extreme in tensor.aminmax())


def _zeros(span: slice) -> Tensor:
    """Returns what a local copy is coded against in place of `theta`. It takes no memory."""
    return torch.zeros(1).expand(span.stop - span.start)
