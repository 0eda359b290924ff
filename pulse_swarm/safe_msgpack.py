"""Reading MessagePack that anybody may have written, in memory that is a small multiple of its length.

The library reads only the single values. Left to build lists and maps, it would allocate any length that is declared,
and intern every key, which in Python 3.12 is for good.
"""

from typing import Any

import msgpack

MAX_DEPTH = 12
MAX_KEYS = 256
# An empty map takes one byte here and 64 in memory, so lists and maps are rationed by the length of the whole.
FREE_CONTAINERS = 4096
BYTES_PER_CONTAINER = 16

_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_EXTENSIONS = frozenset([*range(0xC7, 0xCA), *range(0xD4, 0xD9)])
_NOT_SINGLE = _MAPS | _LISTS | _EXTENSIONS


class _LimitError(ValueError):
    pass


def unpack(data: bytes, bytes_per_container: int = BYTES_PER_CONTAINER) -> Any:
    """Returns the value in `data`, or raises `ValueError`, whose message completes "it is"."""
    try:
        return _Reader(data, FREE_CONTAINERS + len(data) // bytes_per_container).whole()
    except _LimitError:
        raise
    except (ValueError, TypeError, IndexError, msgpack.UnpackException):
        raise ValueError("not MessagePack") from None


class _Reader:
    def __init__(self, data: bytes, containers: int) -> None:
        self._data = data
        self._containers_left = containers
        self._values = msgpack.Unpacker(max_buffer_size=len(data) or 1)
        self._values.feed(data)

    def whole(self) -> Any:
        value = self._next(0)
        if self._values.tell() < len(self._data):
            raise ValueError
        return value

    def _next(self, depth: int) -> Any:
        values = self._values
        if (kind := self._data[values.tell()]) not in _NOT_SINGLE:
            return values.unpack()
        self._containers_left -= 1
        if kind in _EXTENSIONS:
            raise _LimitError("of an extension type")
        if depth == MAX_DEPTH:
            raise _LimitError(f"nested more than {MAX_DEPTH} deep")
        if self._containers_left < 0:
            raise _LimitError("made of more lists and maps than the limit")
        if kind in _LISTS:
            return [self._next(depth + 1) for _ in range(values.read_array_header())]
        if (keys := values.read_map_header()) > MAX_KEYS:
            raise _LimitError(f"a map of more than {MAX_KEYS} keys")
        return {self._next(depth + 1): self._next(depth + 1) for _ in range(keys)}
