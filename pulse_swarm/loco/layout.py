"""How a checkpoint's tensors lie end to end in one flat vector, and how that is cut into shards."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod

import torch
from torch import Tensor

from pulse_swarm.sync.chunks import Chunk, chunk_of
from pulse_swarm.sync.spans import LazySpans, Spans, spans_of
from pulse_swarm.sync.tensors import CHUNK_BYTES, Spec, Weights, as_integers


class Layout:
    """The span of each tensor, sorted by name, and of each shard in the flat vector."""

    def __init__(self, tensors: Mapping[str, Spec | Tensor], shards: int) -> None:
        self.shapes = {name: tuple(tensors[name].shape) for name in sorted(tensors)}
        edges = [0, *accumulate(map(prod, self.shapes.values()))]
        self.spans = {name: slice(*span) for name, span in zip(self.shapes, pairwise(edges), strict=True)}
        self.size = edges[-1]
        self.shards = shard_spans(self.size, shards)
        self._names, self._spans = list(self.spans), list(self.spans.values())

    def tensors_in(self, span: slice) -> Iterator[tuple[str, slice, slice]]:
        """Yields each tensor that a span overlaps, and the overlap counted from the tensor's start and the span's."""
        for number, in_tensor, in_span in overlaps(self._spans, span):
            yield self._names[number], in_tensor, in_span

    def concatenated(self, tensors: Mapping[str, Spans]) -> Spans:
        """Returns flat tensors end to end, in FP32 on the host. One that is missing counts as zeros."""

        def read(span: slice) -> Tensor:
            values = torch.zeros(span.stop - span.start)
            for name, in_tensor, in_span in self.tensors_in(span):
                if name in tensors:
                    values[in_span] = tensors[name][in_tensor]
            return values

        return LazySpans(self.size, torch.float32, read)

    def flat(self, weights: Weights) -> Spans:
        return self.concatenated({name: spans_of(weights, name) for name in self.shapes})

    def named(self, flat: Spans) -> Weights:
        """Returns a flat vector as the checkpoint's tensors, to be hashed or patched. Any thread may then read it."""
        return _NamedSpans(self, flat)


class _NamedSpans:
    def __init__(self, layout: Layout, flat: Spans) -> None:
        self._spans, self._flat = layout.spans, flat
        self.specs: Mapping[str, Spec] = {name: Spec(flat.dtype, shape) for name, shape in layout.shapes.items()}
        self.first: Mapping[str, str] = {name: name for name in self.specs}

    def chunk(self, name: str, number: int) -> Chunk:
        span, length = self._spans[name], CHUNK_BYTES // self._flat.dtype.itemsize
        start = span.start + number * length
        return chunk_of(as_integers(self._flat[start : min(start + length, span.stop)]))


def shard_spans(size: int, shards: int) -> list[slice]:
    return [slice(size * shard // shards, size * (shard + 1) // shards) for shard in range(shards)]


def overlaps(pieces: Sequence[slice], span: slice) -> Iterator[tuple[int, slice, slice]]:
    """Yields the number of each of some sorted pieces that a span overlaps, and the overlap within each of the two."""
    for number in range(bisect_right(pieces, span.start, key=lambda piece: piece.stop), len(pieces)):
        first, start, stop = (piece := pieces[number]).start, max(piece.start, span.start), min(piece.stop, span.stop)
        if first >= span.stop:
            break
        if start < stop:
            yield number, slice(start - first, stop - first), slice(start - span.start, stop - span.start)
