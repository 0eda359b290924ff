"""Turns the failed writes of safetensors and tokenizers into the `OSError` that they are."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Inside, a write that finds no room raises an `OSError` that names `target`, whichever library made it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = target  # it names no file, a staged one, or the source of a copy
        raise
    except Exception as error:  # tokenizers raises this very class, and both have the system's error only as text
        if not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), target) from None
