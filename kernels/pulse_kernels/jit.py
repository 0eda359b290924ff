"""The decorators that compile every Numba kernel."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# Casts whose results count as plain integers. Numba checks a signed index for wrapping around, and an unsigned one not.
Int64: Any = np.int64
Unsigned: Any = np.uint64
Loop = TypeVar("Loop", bound=Callable[..., Any])


def compiled(loop: Loop) -> Loop:
    """Compiles without the GIL, with a cache on disk, and without fastmath: all machines must get the same bits."""
    return cast(Loop, numba.njit(nogil=True, cache=True, error_model="numpy")(loop))


def reassociated(loop: Loop) -> Loop:
    """Compiles as `compiled` does, but lets sums be reordered and fused, for results that need only be close."""
    options = {"nogil": True, "cache": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
    return cast(Loop, numba.njit(**options)(loop))


def inlined(loop: Loop) -> Loop:
    """Compiles a function to be inlined in an inner loop. It may not allocate, so arrays need no reference counts."""
    return cast(Loop, numba.njit(error_model="numpy", forceinline=True, _nrt=False)(loop))
