"""How every Numba loop is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

Array = NDArray[Any]
Loop = TypeVar("Loop", bound=Callable[..., Any])


def compiled(loop: Loop) -> Loop:
    """Without the GIL, cached on disk, and without fastmath: all machines must get the same bits."""
    return cast(Loop, numba.njit(nogil=True, cache=True, error_model="numpy")(loop))


def inlined(loop: Loop) -> Loop:
    """For a helper of an inner loop. It allocates nothing, so the references to its arrays need no counting."""
    return cast(Loop, numba.njit(error_model="numpy", forceinline=True, _nrt=False)(loop))
