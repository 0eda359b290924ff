"""Where the flat vector's elements are in a model's own tensors, which may be fused, transposed or sharded."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulse_swarm.loco.layout import Layout
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.binding import Binding
from pulse_swarm.sync.spans import Spans, empty_span


class Piece(NamedTuple):
    """The elements of a span that this rank has in one tensor."""

    number: int
    in_tensor: slice | Tensor
    in_span: slice | Tensor


class LocalParameters:
    """This rank's shard of each tensor of the model, flat. One rank alone has them whole.

    The optimizer keeps its state in tensors like these, and reads and writes it by spans of the checkpoint's flat
    vector. So what it saves depends on neither the number of ranks nor how transformers holds a model.
    """

    def __init__(self, policy: Policy, layout: Layout) -> None:
        self.device, self.ranks, self.layout = policy.device, policy.ranks, layout
        self._bindings = policy.loaded.bindings
        self.tensors = list({id(binding.base): binding.base for binding in self._bindings.values()}.values())
        """The model's own. Those that are sharded are `DTensor`s."""
        self._numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}

    def weights(self) -> list[Tensor]:
        return list(map(local_shard, self.tensors))

    def zeros(self, dtype: torch.dtype, on_host: bool) -> Sequence[Tensor]:
        """Allocates a tensor for each of the model's."""
        sizes = list(map(len, self.weights()))
        return list(torch.zeros(sum(sizes), dtype=dtype, device="cpu" if on_host else self.device).split(sizes))

    def read(self, tensors: Sequence[Tensor], span: slice) -> Tensor:
        """Returns a span of such tensors on the model's device, gathered from all ranks."""
        widest = max({tensor.dtype for tensor in tensors}, key=lambda dtype: dtype.itemsize)
        values = self.new_span(span, widest)
        for number, in_tensor, in_span in self.pieces(span):
            values[in_span] = tensors[number][in_tensor].to(values)
        return self.gathered(values)

    def new_span(self, span: slice, dtype: torch.dtype) -> Tensor:
        """Allocates a span on the model's device, for this rank to fill in its pieces."""
        size, is_on_host = span.stop - span.start, (self.device.type, dtype) == ("cpu", torch.float32)
        values = empty_span(size) if is_on_host else torch.empty(size, dtype=dtype, device=self.device)
        return values.zero_() if self.ranks.count > 1 else values

    def gathered(self, values: Tensor) -> Tensor:
        """Fills in the other ranks' pieces of such a span."""
        self.ranks.all_reduce(values.view(torch.uint8), "max")  # each byte is 0 on the ranks that lack it
        return values

    def write(self, tensors: Sequence[Tensor], span: slice, values: Tensor) -> None:
        """Writes this rank's part of a span."""
        for number, in_tensor, in_span in self.pieces(span):
            if isinstance(in_tensor, slice):
                tensors[number][in_tensor].copy_(values[in_span])  # converts without a temporary
            else:
                tensors[number][in_tensor] = values[in_span].to(tensors[number])

    def fetch(self, source: Spans, span: slice, dtype: torch.dtype) -> Tensor:
        """Returns a span on the model's device. Only rank 0 reads `source`."""
        is_first, size = self.ranks.rank == 0, span.stop - span.start
        values = source[span].to(self.device, dtype) if is_first else torch.empty(size, dtype=dtype, device=self.device)
        self.ranks.broadcast(values.view(torch.uint8))
        return values

    def pieces(self, span: slice) -> Iterator[Piece]:
        for name, in_tensor, in_span in self.layout.tensors_in(span):
            binding = self._bindings[name]
            number, (first, end) = self._numbers[id(binding.base)], self._owned(binding.base)
            if (places := _strided_places(binding, in_tensor)) is not None:
                is_own = (first <= places) & (places < end)
                yield Piece(number, places[is_own] - first, is_own.nonzero()[:, 0] + in_span.start)
                continue
            origin = binding.offset + in_tensor.start
            start, stop = max(first, origin), min(end, binding.offset + in_tensor.stop)
            if start < stop:
                shift = in_span.start - origin
                yield Piece(number, slice(start - first, stop - first), slice(start + shift, stop + shift))

    def _owned(self, tensor: Tensor) -> tuple[int, int]:
        """Returns where this rank's shard begins and ends. FSDP2 cuts the first dimension as `torch.chunk` does."""
        if not hasattr(tensor, "to_local"):
            return 0, tensor.numel()
        size = -(-len(tensor) // self.ranks.count) * prod(tensor.shape[1:])
        return self.ranks.rank * size, (self.ranks.rank + 1) * size


@torch.no_grad()
def local_shard(tensor: Any) -> Tensor:
    """Returns this rank's elements of a parameter or a gradient, flat, in the same memory."""
    local: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach().view(-1)


def _strided_places(binding: Binding, elements: slice) -> Tensor | None:
    """Returns where some elements of a checkpoint's tensor are in the model's, or None if they lie in order."""
    steps = [(size, stride) for size, stride in zip(binding.shape, binding.strides, strict=True) if size > 1]
    if all(stride == prod(size for size, _ in steps[later:]) for later, (_, stride) in enumerate(steps, 1)):
        return None
    rest = torch.arange(elements.start, elements.stop)
    places = torch.full_like(rest, binding.offset)
    for size, stride in reversed(steps):
        places += rest % size * stride
        rest //= size
    return places
