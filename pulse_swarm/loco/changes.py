"""Another version of some BF16 weights, kept as its differences from the version that is at hand."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

import pulse_kernels
from pulse_swarm.loco.layout import overlaps
from pulse_swarm.sync.spans import LazySpans, Spans


class Changes(NamedTuple):
    """The new bits of the weights that differ in one span, or of all of them if that takes less memory."""

    indices: Tensor | None
    bits: Tensor
    changed: int

    @classmethod
    def between(cls, old: Tensor, new: Tensor, device: torch.device | str) -> Self:
        """Compares two spans of BF16 weights, and keeps the result on `device`."""
        indices, bits = pulse_kernels.diff(old.view(torch.int16), new.view(torch.int16))
        if 3 * len(indices) > len(new):
            return cls(None, new.view(torch.int16).to(device, copy=True), len(indices))
        return cls(indices.int().to(device), bits.to(device), len(indices))

    def apply(self, weights: Tensor, start: int = 0) -> Tensor:
        """Writes the changes into BF16 weights that begin at `start` of the span, and returns those."""
        bits, stop = weights.view(torch.int16), start + len(weights)
        if self.indices is None:
            bits.copy_(self.bits[start:stop])
        else:
            within = slice(*torch.searchsorted(self.indices, self.indices.new_tensor([start, stop])).tolist())
            bits[self.indices[within].to(bits.device) - start] = self.bits[within].to(bits.device)
        return weights


def rounded(theta: Tensor, spans: Sequence[slice] = (), versions: Sequence[Sequence[Changes]] = ()) -> Spans:
    """Returns `theta` in BF16, after each version's changes in turn. A version has `Changes` for each of `spans`."""

    def read(span: slice) -> Tensor:
        weights = theta[span].bfloat16()
        for number, in_piece, in_span in overlaps(spans, span):
            for version in versions:
                version[number].apply(weights[in_span], in_piece.start)
        return weights

    return LazySpans(len(theta), torch.bfloat16, read)
