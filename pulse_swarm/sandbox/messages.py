"""Messages between the sandbox server and its clients: a line of JSON, with open files beside it."""

import json
import socket
from collections.abc import Sequence
from typing import Any

MAX_MESSAGE_BYTES = 1 << 16
MAX_FILES = 8


def send(link: socket.socket, message: object, files: Sequence[int] = ()) -> None:
    socket.send_fds(link, [json.dumps(message).encode() + b"\n"], files)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """Returns the one message that is under way, and its files. Raises `EOFError` if the other end has closed."""
    data, files, _, _ = socket.recv_fds(link, MAX_MESSAGE_BYTES, MAX_FILES)
    if not data:
        raise EOFError
    return json.loads(data), files
