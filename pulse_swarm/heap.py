"""Making glibc return the memory of freed tensors. With another C library, this does nothing."""

import ctypes
import os
from pathlib import Path

MAPPED_BYTES, KEPT_BYTES = 2 << 20, 64 << 20

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def map_large_tensors() -> None:
    """Gives each tensor of 2 MB or more a mapping of its own, in huge pages. Call it before PyTorch is imported.

    In the heap, small objects pin the gaps that such tensors leave: 4 bytes a parameter in one outer step. Without huge
    pages, faults on the fresh mappings would slow a step by a third.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if configure := getattr(_LIBC, "mallopt", None):
        configure(_M_MMAP_THRESHOLD, MAPPED_BYTES)
        configure(_M_TRIM_THRESHOLD, KEPT_BYTES)


def trim_heap() -> None:
    """Returns the gaps that smaller tensors have left. Call it between steps only, since a step reuses them."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
