"""Flat vectors that are read a span at a time, because a whole one would be as large as the model."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Protocol

import torch
from torch import Tensor

from pulse_swarm.heap import MAPPED_BYTES
from pulse_swarm.sync.tensors import CHUNK_BYTES, Weights

SPAN_ELEMENTS = 1 << 22  # small beside a model, and large beside the cost of a call on a GPU
MAX_SPARE_SPANS = 2

_spare_spans = deque[Tensor](maxlen=MAX_SPARE_SPANS)


class Spans(Protocol):
    """A flat vector that is read by slicing. A flat tensor is one."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class LazySpans:
    """`Spans` that are computed, gathered or read from a file when they are asked for."""

    size: int
    dtype: torch.dtype
    read: Callable[[slice], Tensor]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice, /) -> Tensor:
        return self.read(slice(*span.indices(self.size)[:2]))


def split_span(span: slice | int, most: int | None = None) -> list[slice]:
    """Cuts a span, or so many elements from 0, into spans of at most `most`, or else `SPAN_ELEMENTS`."""
    first, end = (0, span) if isinstance(span, int) else (span.start, span.stop)
    most = most or SPAN_ELEMENTS
    return [slice(start, min(start + most, end)) for start in range(first, end, most)]


def empty_span(size: int) -> Tensor:
    """Allocates an FP32 span on the host, in a freed one's memory if it can. Page faults cost more than filling it."""
    if not MAPPED_BYTES <= 4 * size <= 4 * SPAN_ELEMENTS:
        return torch.empty(size)
    try:
        memory = _spare_spans.pop()
    except IndexError:
        memory = torch.empty(SPAN_ELEMENTS)
    array = memory.numpy()[:size]  # which lives as long as any view of the result does
    weakref.finalize(array, _spare_spans.append, memory)
    return torch.from_numpy(array)


def copy_spans(target: Tensor, source: Spans) -> None:
    for span in split_span(len(target)):
        target[span] = source[span]


def spans_of(weights: Weights, name: str) -> Spans:
    """Returns one of the tensors, flat."""
    spec = weights.specs[name]
    length = CHUNK_BYTES // spec.dtype.itemsize

    def read(span: slice) -> Tensor:
        if span.start >= span.stop:
            return torch.empty(0, dtype=spec.dtype)
        numbers = range(span.start // length, -(-span.stop // length))
        chunks = torch.cat([torch.as_tensor(weights.chunk(name, number)) for number in numbers])
        return chunks.view(spec.dtype)[span.start % length :][: span.stop - span.start]

    return LazySpans(prod(spec.shape), spec.dtype, read)
