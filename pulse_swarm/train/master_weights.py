"""FP32 master weights in 2 bytes a parameter: the model holds their BF16 rounding, and this the other 16 bits."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pulse_kernels.optimizer import join_into, join_master, split_into, split_master
from pulse_swarm.loco.changes import Changes
from pulse_swarm.loco.error_feedback import MAX_SANE
from pulse_swarm.sync.spans import Spans, split_span
from pulse_swarm.train.parameters import LocalParameters, local_shard


class MasterWeights:
    """Reads and writes the master weights by spans. All ranks call each method, and only rank 0's arguments count."""

    def __init__(self, parameters: LocalParameters, on_host: bool) -> None:
        self.low_bits = parameters.zeros(torch.int16, on_host)
        self._parameters = parameters
        self._spans = split_span(parameters.layout.size)

    def read(self, span: slice) -> Tensor:
        parameters = self._parameters
        master = parameters.new_span(span, torch.float32)
        for number, own, places in parameters.pieces(span):
            held = local_shard(parameters.tensors[number])[own], self.low_bits[number][own].to(master.device)
            if isinstance(places, slice):
                join_into(master[places], *held)
            else:
                master[places] = join_master(*held)
        return parameters.gathered(master)

    def load(self, theta: Spans) -> None:
        for span in self._spans:
            self._write(span, self._parameters.fetch(theta, span, torch.float32))

    def shift(self, span: slice, distances: Spans) -> None:
        """Adds to a span of the master weights."""
        moved = self._parameters.fetch(distances, slice(0, span.stop - span.start), torch.float32)
        self._write(span, self.read(span).add_(moved))

    def is_sane(self) -> bool:
        """Returns whether no weight is NaN or absurdly large."""
        extremes = [extreme.float() for each in self._parameters.weights() if len(each) for extreme in each.aminmax()]
        is_sane = (torch.stack(extremes).abs() < MAX_SANE).all().float()
        return bool(self._parameters.ranks.all_reduce(is_sane, "min"))

    def reset_beyond(self, theta: Spans, reach: float) -> bool:
        """Sets the weights that are further than `reach` from `theta` to it, and returns whether there were any."""
        has_reset = False
        for span in self._spans:
            own, start = self.read(span), self._parameters.fetch(theta, span, torch.float32)
            is_near = (own - start).abs() <= reach + start.abs() * 2**-8  # the second allows for rounding
            if not is_near.all():
                self._write(span, own.where(is_near, start))
                has_reset = True
        return has_reset

    @contextmanager
    def replaced_by(self, weights: Spans) -> Iterator[None]:
        """Lets the model compute with other BF16 weights for a while. The host keeps the few entries that differ."""
        parameters, undo = self._parameters, list[tuple[slice, list[Changes]]]()
        try:
            held = parameters.weights()
            for span in self._spans:
                other = parameters.fetch(weights, span, torch.bfloat16)
                pairs = ((other[places], held[n][own].bfloat16()) for n, own, places in parameters.pieces(span))
                undo.append((span, [Changes.between(*pair) for pair in pairs]))
                parameters.write(held, span, other)
            yield
        finally:
            held = parameters.weights()
            for span, changes in undo:
                for (number, own, _), each in zip(parameters.pieces(span), changes, strict=True):
                    held[number][_selected(own, each.indices)] = each.bits.view(torch.bfloat16).to(held[number])

    def _write(self, span: slice, master: Tensor) -> None:
        for number, own, places in self._parameters.pieces(span):
            held = local_shard(self._parameters.tensors[number]), self.low_bits[number]
            if isinstance(own, slice):
                split_into(master[places], *(tensor[own] for tensor in held))
            else:
                for tensor, values in zip(held, split_master(master[places]), strict=True):
                    tensor[own] = values.to(tensor)


def _selected(elements: slice | Tensor, indices: Tensor | None) -> slice | Tensor:
    """Returns those of a tensor's elements that `indices` picks, or all of them for None."""
    if indices is None:
        return elements
    return indices.long() + elements.start if isinstance(elements, slice) else elements[indices]
