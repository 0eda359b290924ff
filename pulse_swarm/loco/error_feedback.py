"""Error feedback: the part of a trainer's progress that the swarm has not received yet."""

from collections.abc import Iterable, Iterator
from itertools import count

import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Gate, Sparse
from pulse_kernels.optimizer import accumulate
from pulse_swarm.config.settings import Settings
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.rules import at_rate, gate_rule
from pulse_swarm.sync.spans import Spans, split_span

# No weight or update comes near this. One whose top exponent bit has flipped is far beyond it.
MAX_SANE = 2.0**60


class ErrorFeedback:
    """A trainer's error buffer and local momentum. If they are on its card, only the entries to send leave that."""

    def __init__(self, layout: Layout, settings: Settings, device: torch.device | str = "cpu") -> None:
        self.values = torch.zeros(layout.size, device=device)
        self.momentum = self.values.new_zeros(layout.size * settings.swarm.has_local_momentum, dtype=torch.bfloat16)
        """Empty unless there is local momentum."""
        self._settings, self._outer = settings, settings.swarm
        self._shards = layout.shards
        self._rounding_keys = count()

    def compress(self, theta: Tensor, master: Spans, steps: int = 0, rate: float | None = None) -> Iterator[Sparse]:
        """Adds the pseudo-gradient of so many steps to the buffer, and yields each shard's entries that are visible."""
        rule = gate_rule(at_rate(self._settings, rate), steps)
        return (self._gate(theta, master, shard, rule) for shard in self._shards)

    def accumulate(self, origin: Spans, master: Spans) -> None:
        """Adds the pseudo-gradient, `origin` less `master`, to the buffer, to be sent later."""
        for span in split_span(len(origin)):
            start = origin[span].to(self.values.device)
            self.values[span] += start - self._outer_step(start, master, span)

    def add_back(self, shards: Iterable[Sparse], sign: int, rate: float | None = None) -> None:
        """Adds back (+1) a contribution that no commit included, or takes it out again (-1)."""
        unit = sign * (gate_rule(at_rate(self._settings, rate)).quantum or 1.0)
        for span, entries in zip(self._shards, shards, strict=True):
            indices, values = entries.to(self.values.device)
            self.values[span][indices] += values.float() * unit

    def repair(self) -> list[str]:
        """Zeroes the entries that are corrupt, and returns where there were any."""
        tensors = {"the error buffer": self.values, "the momentum": self.momentum}
        corrupt = [name for name, tensor in tensors.items() if not is_sane(tensor)]
        for name in corrupt:
            for piece in (tensors[name][span] for span in split_span(len(self.values))):
                piece.copy_(piece.where(piece.abs() < MAX_SANE, 0.0))
        return corrupt

    def _gate(self, theta: Tensor, master: Spans, shard: slice, rule: Gate) -> Sparse:
        found = []
        for span in split_span(shard) or [shard]:
            start = theta[span].to(self.values.device)
            indices, values = pulse_kernels.gate(start, self._outer_step(start, master, span), self.values[span], rule)
            found.append(Sparse(indices.add_(span.start - shard.start), values).to("cpu"))
        return Sparse(*map(torch.cat, zip(*found, strict=True)))

    def _outer_step(self, start: Tensor, master: Spans, span: slice) -> Tensor:
        """Returns where this trainer's own outer step leads from `start`, and updates its momentum if it has any."""
        reached, rate, beta = master[span].to(start.device), self._outer.outer_learning_rate, self._outer.outer_momentum
        if self._outer.has_shared_momentum or (rate, beta) == (1, 0):
            return reached
        step = progress = start - reached
        if beta:
            step = self.momentum[span].to(progress, copy=True).mul_(beta * beta).add_(progress, alpha=1 + beta)
            accumulate(self.momentum[span], progress, next(self._rounding_keys) % 2**31, beta)
        return torch.add(start, step, alpha=-rate, out=step)


def is_sane(tensor: Tensor) -> bool:
    """Returns whether no entry is NaN or absurdly large. It takes one pass, and no scratch memory."""
    return not tensor.numel() or all(bool(extreme.abs() < MAX_SANE) for extreme in tensor.aminmax())
