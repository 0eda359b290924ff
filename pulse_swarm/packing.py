"""Reading MessagePack that anybody may have written, in memory that is a small multiple of its length."""

from typing import Any, NoReturn, TypeVar

import msgpack

MAX_DEPTH = 12
MAX_KEYS = 256
# An empty map takes one byte here and 64 in memory, so lists and maps are rationed by the length of the whole.
FREE_CONTAINERS = 4096
BYTES_PER_CONTAINER = 16

Container = TypeVar("Container")


class LimitError(ValueError):
    pass


def unpack(data: bytes, bytes_per_container: int = BYTES_PER_CONTAINER) -> Any:
    """Raises `ValueError`, whose message completes "it is"."""
    allowance = FREE_CONTAINERS + len(data) // bytes_per_container

    def count(container: Container) -> Container:
        nonlocal allowance
        if (allowance := allowance - 1) < 0:
            raise LimitError("made of more lists and maps than the limit")
        return container

    try:
        walk = msgpack.Unpacker(max_buffer_size=len(data))
        walk.feed(data)
        walk.skip()  # allocates nothing, and proves that every declared length is there
        value = msgpack.unpackb(data, list_hook=count, object_hook=count, ext_hook=_refuse, max_map_len=MAX_KEYS)
    except LimitError:
        raise
    except msgpack.StackError:
        raise LimitError(f"nested more than {MAX_DEPTH} deep") from None
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ValueError("not MessagePack") from None
    _check_depth(value)
    return value


def _check_depth(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        members = (member for holder in level for member in (holder.values() if type(holder) is dict else holder))
        if not (level := [member for member in members if type(member) in (list, dict)]):
            return
    raise LimitError(f"nested more than {MAX_DEPTH} deep")


def _refuse(_code: int, _data: bytes) -> NoReturn:
    raise ValueError
