"""Summing the gradients of micro-batches, on the model's device or on the host."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count

import torch
from torch import Tensor

from pulse_kernels.optimizer import accumulate
from pulse_swarm.sync.spans import split_span
from pulse_swarm.train.parameters import LocalParameters, local_shard


class Gradients:
    """Takes each parameter's gradient as soon as a backward pass has it, and adds it to that parameter's total.

    With `on_host` the device holds one layer's at a time, and the head's, which every table of log-probs adds to.
    """

    def __init__(self, parameters: LocalParameters, head: Tensor, on_host: bool) -> None:
        self.totals: dict[int, Tensor] = {}
        """Flat, by the tensor's number. One that has had no gradient is missing."""
        self._parameters, self._keys = parameters, count()
        self._offloaded = {
            number: torch.empty_like(local_shard(tensor), device="cpu")
            for number, tensor in enumerate(parameters.tensors)
            if on_host and tensor is not head
        }

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Starts from zero, and sums the gradients of the backward passes in the block."""
        self.clear()
        with ExitStack() as stack:
            for number, tensor in enumerate(self._parameters.tensors):
                if tensor.requires_grad:
                    stack.enter_context(tensor.register_post_accumulate_grad_hook(partial(self._add, number)))
            yield

    def clear(self) -> None:
        self.totals, self._keys = {}, count()
        for tensor in self._parameters.tensors:
            tensor.grad = None

    def norm(self) -> float:
        """Returns the length of the whole gradient, over all ranks."""
        spans = (total[span] for total in self.totals.values() for span in split_span(len(total)))
        norms = [torch.linalg.vector_norm(each, dtype=torch.float32).to(self._parameters.device) for each in spans]
        return float(self._parameters.ranks.all_reduce(torch.stack(norms).square().sum()).sqrt())

    def _add(self, number: int, parameter: Tensor) -> None:
        part, parameter.grad = local_shard(parameter.grad), None
        if number not in self.totals:
            self.totals[number] = self._offloaded[number].copy_(part) if number in self._offloaded else part
            return
        total = self.totals[number]
        for span in split_span(len(total)):
            accumulate(total[span], part[span].to(total.device), next(self._keys))
