"""Reading text files that a person wrote or saved."""

import re
from collections.abc import Iterator
from pathlib import Path

from pulse_swarm.errors import UserError

_NOT_TEXT = re.compile("[\udc80-\udcff]")


def read_file(path: Path, fix: str, size: int = -1) -> bytes:
    """Returns the file's first `size` bytes, or all of them. `fix` ends the error for a file that cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {fix}") from None


def read_lines(path: Path, fix: str = "") -> Iterator[str]:
    """Yields the lines of UTF-8 text, or of UTF-16 with a byte order mark. Every line end becomes a line feed."""
    encoding = "utf-16" if read_file(path, fix, 2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        number = 1
        try:
            for line in file:
                if "\0" in line:
                    raise UserError(f"{path}, line {number} has a NUL character. Remove it, or save the file as UTF-8.")
                if _NOT_TEXT.search(line):
                    raise UnicodeError
                yield line
                number += 1
        except UnicodeError:
            raise UserError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.") from None
