"""Writing to chunks in place, so that a failure takes all of it back."""

from typing import Self

import numpy as np

from pulse_swarm.sync.chunks import Chunk, Entries, exchange, write


class Journal:
    """Any thread may write. What it keeps of a chunk is never larger than the chunk."""

    def __init__(self) -> None:
        self._undo: list[tuple[Chunk, Entries | Chunk]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            for chunk, change in reversed(self._undo):
                write(chunk, change)

    def write(self, chunk: Chunk, change: Entries | Chunk) -> None:
        if isinstance(change, Entries) and change.indices.nbytes + change.values.nbytes < chunk.nbytes:
            self._undo.append((chunk, exchange(chunk, change)))
        else:
            self._undo.append((chunk, chunk.copy() if isinstance(chunk, np.ndarray) else chunk.to("cpu", copy=True)))
            write(chunk, change)
