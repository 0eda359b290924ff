"""Another version of some BF16 weights, kept as its differences from the version that is at hand."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

import pulse_kernels
from pulse_swarm.loco.layout import overlaps
from pulse_swarm.sync.chunks import ChunkEntries, chunk_of, write
from pulse_swarm.sync.spans import LazySpans, Spans


class Changes(NamedTuple):
    """The new bits of the weights that differ in one span, or of all of them if that takes less memory."""

    indices: Tensor | None
    bits: Tensor
    changed: int

    @classmethod
    def between(cls, old: Tensor, new: Tensor) -> Self:
        """Compares two spans of BF16 weights, and keeps the result on the host."""
        indices, bits = pulse_kernels.diff(old.view(torch.int16), new.view(torch.int16))
        if 3 * len(indices) > len(new):
            return cls(None, new.view(torch.int16).to("cpu", copy=True), len(indices))
        return cls(indices.int().cpu(), bits.cpu(), len(indices))

    def apply(self, weights: Tensor, start: int = 0) -> Tensor:
        """Writes the changes into BF16 weights that begin at `start` of the span, and returns those."""
        bits, stop = weights.view(torch.int16), start + len(weights)
        if self.indices is None:
            bits.copy_(self.bits[start:stop])
        else:
            within = slice(*np.searchsorted(indices := self.indices.numpy(), np.array([start, stop], np.int32)))
            write(chunk_of(bits), ChunkEntries(indices[within] - np.int64(start), self.bits.numpy()[within]))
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
