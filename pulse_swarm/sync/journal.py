"""Writing to chunks in place, so that a failure takes all of it back."""

from typing import Self

import torch
from torch import Tensor

import pulse_kernels
from pulse_kernels import Sparse

Change = Sparse | Tensor
"""Some entries of a chunk, or all of it."""


class Journal:
    """Any thread may write. What it keeps of a chunk is never larger than the chunk."""

    def __init__(self) -> None:
        self._undo: list[tuple[Tensor, Change]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            for chunk, change in reversed(self._undo):
                write(chunk, change)

    def write(self, chunk: Tensor, change: Change) -> None:
        if isinstance(change, Sparse) and change.indices.nbytes + change.values.nbytes < chunk.nbytes:
            self._undo.append((chunk, pulse_kernels.apply(chunk, change.to(chunk.device))))
        else:
            self._undo.append((chunk, chunk.to("cpu", copy=True)))
            write(chunk, change)


@torch.inference_mode()  # the only mode in which the tensors of an inference server can be written
def write(target: Tensor, change: Change) -> None:
    if isinstance(change, Sparse):
        pulse_kernels.apply(target, change.to(target.device))
    else:  # torch refuses to write a broadcast element more than once
        once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        target.detach()[once].copy_(change[once])
