"""Error feedback: the part of a trainer's progress that the swarm has not received yet."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

import pulse_kernels
from pulse_swarm.loco.layout import Layout
from pulse_swarm.loco.modes import gate_rule
from pulse_swarm.loco.shards import decode_shard, encode_shard
from pulse_swarm.run.settings import Settings


class Residual:
    def __init__(self, layout: Layout, settings: Settings) -> None:
        self.values = torch.zeros(layout.size)
        self._spans = layout.shards
        self._rule = gate_rule(settings)
        self._mode = settings.swarm.exchange

    def send(self, theta: Tensor, local: Tensor) -> Iterator[bytes]:
        """Adds the progress from `theta` to `local`, and takes out what passes the gate, one encoded shard a time."""
        for span in self._spans:
            sent = pulse_kernels.gate(theta[span], local[span].cpu(), self.values[span], self._rule)
            yield encode_shard(sent, span.stop - span.start, self._mode)

    def keep(self, theta: Tensor, local: Tensor) -> None:
        """Adds the progress from `theta` to `local`, to be sent later."""
        for span in self._spans:
            self.values[span] += theta[span] - local[span].cpu()

    def add(self, shards: Iterable[bytes], sign: int) -> None:
        """Takes back (+1) a contribution that no commit included, or gives it up again (-1)."""
        for span, data in zip(self._spans, shards, strict=True):
            indices, values = decode_shard(data, span.stop - span.start, self._mode)
            self.values[span][indices] += values.float() * (sign * (self._rule.quantum or 1.0))
