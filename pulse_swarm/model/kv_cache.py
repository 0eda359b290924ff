"""A paged KV cache, in which sequences share their common prefix, and join and leave without moving any other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE_SLOTS = 16
GROWTH = 1.25

Integers = NDArray[np.int64]
NO_SLOTS: Integers = np.zeros(0, np.int64)


class PagedKVCache:
    """Holds keys and values in slots, one for each token. A row lists the slots of one sequence, on the host."""

    def __init__(self) -> None:
        self.slots: Integers = np.zeros((0, 0), np.int64)
        """[rows, tokens], padded with 0."""
        self.lengths: Integers = np.zeros(0, np.int64)
        self.prefixes: list[tuple[Integers, Integers]] = []
        """The tokens and slots of finished sequences that a later turn may go on from, the oldest first."""
        self._next_slots: Integers = np.zeros(0, np.int64)  # a page's first slot means that the row needs a new page
        self._free_pages: Integers = np.zeros(0, np.int64)
        self._pages = 0
        self._layers: dict[int, Tensor] = {}

    def add_row(self, length: int, shared: Integers = NO_SLOTS) -> Integers:
        """Adds a row of so many tokens after those in the `shared` slots, and returns the new slots."""
        pages = self._take_pages(-(-length // PAGE_SLOTS))
        slots, total = (pages[:, None] * PAGE_SLOTS + np.arange(PAGE_SLOTS)).flatten()[:length], len(shared) + length
        self.slots = np.pad(self.slots, ((0, 1), (0, max(0, total - self.slots.shape[1]))))
        self.slots[-1, :total] = np.concatenate([shared, slots])
        self.lengths, self._next_slots = np.append(self.lengths, total), np.append(self._next_slots, slots[-1] + 1)
        return slots

    def keep_prefix(self, row: int, tokens: Sequence[int]) -> None:
        """Keeps the slots of a row's first tokens when the row is gone. That replaces the turns that led to it."""
        new = np.array(tokens, np.int64)
        self.prefixes = [each for each in self.prefixes if not np.array_equal(each[0], new[: len(each[0])])]
        self.prefixes.append((new, self.slots[row, : len(new)].copy()))

    def longest_prefix(self, tokens: Sequence[int]) -> Integers:
        """Returns the slots of as many of the first tokens as a kept prefix has."""
        wanted, best = np.array(tokens, np.int64), NO_SLOTS
        for kept, slots in self.prefixes:
            length = min(len(kept), len(wanted))
            if (common := int(np.append(kept[:length] == wanted[:length], False).argmin())) > len(best):
                best = slots[:common]
        return best

    def reorder(self, rows: Integers) -> None:
        """Keeps these rows, in this order. Repeats of a row share its slots, and go on in pages of their own."""
        firsts = np.unique(rows, return_index=True)[1]
        next_slots = np.zeros_like(rows)
        next_slots[firsts] = self._next_slots[rows[firsts]]
        self.lengths, self._next_slots = self.lengths[rows], next_slots
        self.slots = self.slots[rows, : self.lengths.max()]

    def extend_rows(self) -> Integers:
        """Adds a token to each row, and returns their slots."""
        slots, needs_page = self._next_slots, self._next_slots % PAGE_SLOTS == 0
        slots[needs_page] = self._take_pages(int(needs_page.sum())) * PAGE_SLOTS
        self.slots = np.pad(self.slots, ((0, 0), (0, 1)))
        self.slots[np.arange(len(slots)), self.lengths] = slots
        self.lengths, self._next_slots = self.lengths + 1, slots + 1
        return slots

    def write(self, layer: int, slots: Tensor, entries: Tensor) -> Tensor:
        """Stores a layer's keys and values, [tokens, 2, KV heads, width], and returns all that the layer holds."""
        held = self._layers.get(layer, entries[:0])
        if len(held) < self._pages * PAGE_SLOTS:
            self._layers[layer] = entries.new_empty(self._pages * PAGE_SLOTS, *entries.shape[1:])
            self._layers[layer][: len(held)] = held
        return self._layers[layer].index_copy_(0, slots, entries)

    def _take_pages(self, count: int) -> Integers:
        """Takes free pages. If too few are known, it finds those that no row lists any more, and then grows."""
        if len(self._free_pages) < count:
            is_listed = np.arange(self.slots.shape[1]) < self.lengths[:, None]
            listed = np.concatenate([self.slots[is_listed], *(slots for _, slots in self.prefixes)])
            used = np.flatnonzero(np.bincount(listed // PAGE_SLOTS))
            if len(used) + count > self._pages:
                self._pages = int(GROWTH * (len(used) + count))
            self._free_pages = np.setdiff1d(np.arange(self._pages), used, assume_unique=True)
        taken, self._free_pages = self._free_pages[:count], self._free_pages[count:]
        return taken
