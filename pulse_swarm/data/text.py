"""Text files that a person wrote or saved."""

from pathlib import Path

from pulse_swarm.errors import UserError


def read_file(path: Path, fix: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {fix}") from None


def decode_text(content: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark as Windows writes it. Every kind of line end becomes a line feed."""
    try:
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        line = text.count("\n", 0, text.index("\0")) + 1 if "\0" in text else None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
    if line:
        raise UserError(f"{source}, line {line} is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
