"""Connections from confined reward code to the hosts that its run declares, and to no others.

The kernel lets confined code make TCP sockets, but not connect them or look a name up. So Python's sockets are made
to ask the sandbox server, which checks the address and connects the very socket that it is handed.
"""

import errno
import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pulse_swarm.sandbox.client import borrowed_link
from pulse_swarm.sandbox.messages import receive, send

HINT = "Reward code and tools reach only the hosts in task.allowed_hosts"


class AllowedHosts:
    """The server's side. Each entry is a `host:port`."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._pairs = {(host.strip("[]").lower(), int(port)) for host, _, port in (e.rpartition(":") for e in entries)}

    def resolve(self, host: str) -> list[tuple[int, str]] | None:
        """Returns the families and addresses of an allowed host, or None. No other name leaves the machine."""
        if host.lower() not in {name for name, _ in self._pairs}:
            return None
        with suppress(socket.gaierror):
            return [
                (family, str(at[0])) for family, _, _, _, at in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
            ]
        return []

    def connect(self, file: int, host: str, port: int) -> int:
        """Connects a socket to an allowed host, as `connect_ex` does. It looks the name up itself."""
        with socket.socket(fileno=file) as client:
            if (host.lower(), port) not in self._pairs or client.family not in (socket.AF_INET, socket.AF_INET6):
                return errno.EACCES
            address = next((at for family, at in self.resolve(host) or () if family == client.family), None)
            return client.connect_ex((address, port)) if address else errno.EHOSTUNREACH


def route_sockets_through_server() -> None:
    """Makes this process's `socket` module, and so every HTTP client that is written in Python, use the server."""
    names: dict[tuple[str, int], str] = {}  # what each address was looked up as

    def getaddrinfo(host: Any, port: Any, family: int = 0, *_: object, **__: object) -> list[Any]:
        name, number = host.decode() if isinstance(host, bytes) else str(host), int(port or 0)
        if (found := _ask(["resolve", name])) is None:
            raise socket.gaierror(socket.EAI_NONAME, f"{name} is not allowed. {HINT}")
        if not (found := [(kind, at) for kind, at in found if family in (0, kind)]):
            raise socket.gaierror(socket.EAI_NONAME, f"{name} was not found")
        names.update({(at, number): name for _, at in found})
        return [(socket.AddressFamily(k), socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (at, number)) for k, at in found]

    def connect_ex(client: socket.socket, address: Any) -> int:
        host, port = address[:2]
        code: int = _ask(["connect", names.get((host, port)) or names.get((host, 0), host), port], client.fileno())
        if code == errno.EINPROGRESS and (timeout := client.gettimeout()):
            (poll := select.poll()).register(client, select.POLLOUT)
            return (
                client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if poll.poll(1000 * timeout) else errno.ETIMEDOUT
            )
        return code

    def connect(client: socket.socket, address: Any) -> None:
        if (code := connect_ex(client, address)) == errno.EACCES:
            raise PermissionError(code, f"{address[0]}:{address[1]} is not allowed. {HINT}")
        if code:
            raise OSError(code, os.strerror(code))

    vars(socket)["getaddrinfo"] = getaddrinfo
    for method in (connect, connect_ex):
        setattr(socket.socket, method.__name__, method)


def _ask(request: list[Any], *files: int) -> Any:
    with borrowed_link() as link:
        send(link, request, files)
        return receive(link)[0]
