"""Parsing and probing the network addresses that users type, before anything slow starts."""

import errno
import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import base58

from pulse_swarm.errors import UserError
from pulse_swarm.protocol.identity import PEER_ID_PATTERN

_ENDPOINT = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([\w.:-]+)/tcp/(\d{1,5})/?", re.ASCII)
_LOCAL_DOMAINS = (".local", ".lan", ".internal", ".home.arpa", ".localhost")


@dataclass(frozen=True)
class Endpoint:
    """A TCP multiaddr. QUIC is not offered: the daemon's loses the tails of streams."""

    family: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        match = _ENDPOINT.fullmatch(text.strip())
        if not match or int(match[3]) > 65535 or (match[1].startswith("ip") and _family_of(match[2]) != match[1]):
            raise UserError(f"{flag} {text!r} is not a valid address. Write it like /ip4/127.0.0.1/tcp/31337.")
        return cls(match[1], match[2], int(match[3]))

    def __str__(self) -> str:
        return f"/{self.family}/{self.host}/tcp/{self.port}"

    @property
    def is_loopback(self) -> bool:
        return _ip_of(self.host).is_loopback if _family_of(self.host) else self.host == "localhost"

    @property
    def is_public(self) -> bool:
        """Whether the internet can route to it. A name is taken to be public, unless it is of a local kind."""
        if _family_of(self.host):
            return ipaddress.ip_address(self.host).is_global
        return "." in self.host and not self.host.endswith(_LOCAL_DOMAINS)

    @property
    def is_special(self) -> bool:
        """Whether it is of a kind that no peer is at, such as the link-local one of a cloud's metadata service."""
        if not _family_of(self.host):
            return False
        address = _ip_of(self.host)
        return address.is_link_local or address.is_multicast or address.is_unspecified

    def on_port(self, port: int) -> Self:
        return replace(self, port=port)


LOOPBACK = Endpoint("ip4", "127.0.0.1", 0)
EVERY_INTERFACE = Endpoint("ip4", "0.0.0.0", 0)


@dataclass(frozen=True)
class PeerAddress:
    """An endpoint, and the id of the peer that must answer there."""

    endpoint: Endpoint
    peer_id: str

    @classmethod
    def parse(cls, text: str) -> Self:
        location, _, peer_id = text.strip().partition("/p2p/")
        try:
            endpoint = Endpoint.parse(location, "--bootstrap")
        except UserError:
            problem = "it must start like /ip4/HOST/tcp/PORT"
        else:
            if re.fullmatch(PEER_ID_PATTERN, peer_id) and base58.b58decode(peer_id)[5] == 32:
                return cls(endpoint, peer_id)
            problem = "its peer id is cut short or mistyped" if peer_id else "it must end in /p2p/PEER_ID"
        raise UserError(
            f"--bootstrap {text!r} is not a valid address: {problem}. "
            "Copy the whole address that pulse-bootstrap prints."
        )

    def __str__(self) -> str:
        return f"{self.endpoint}/p2p/{self.peer_id}"


@dataclass(frozen=True)
class NetworkConfig:
    """How a process connects, and how others connect to it. Without `listen` it only dials out."""

    entry_points: Sequence[PeerAddress]
    listen: Endpoint | None
    announce: Sequence[Endpoint] = ()
    max_upload: int | None = None
    """The limit in bytes a second."""


@dataclass(frozen=True)
class Listener:
    """An open port for HTTP, and the names under which it may be reached besides its addresses."""

    socket: socket.socket
    host_names: Sequence[str] = ()


def endpoints_in(addresses: Iterable[str]) -> list[Endpoint]:
    """Returns the plain TCP endpoints among some multiaddrs, the most widely reachable first."""
    found = []
    for address in addresses:
        with suppress(UserError):
            found.append(Endpoint.parse(address, "an address"))
    return sorted(found, key=lambda endpoint: (not endpoint.is_public, endpoint.is_loopback))


def default_listen(entry_points: list[PeerAddress]) -> Endpoint:
    """Returns where to listen. A node that joins over loopback has no reason to open a port to the network."""
    return LOOPBACK if all(address.endpoint.is_loopback for address in entry_points) else EVERY_INTERFACE


def parse_host_port(text: str, flag: str) -> Endpoint:
    host, _, port = text.strip().rpartition(":")
    host = host.strip("[]") or LOOPBACK.host
    if not (port.isascii() and port.isdigit() and int(port) <= 65535):
        raise UserError(f"{flag} {text!r} is not a valid HOST:PORT. Write it like 127.0.0.1:8787.")
    return Endpoint(_family_of(host) or "dns", host, int(port))


def first_free(endpoint: Endpoint, ports: Iterable[int]) -> Endpoint:
    """Returns the endpoint on the first of these ports that is free, if it leaves the port open and one is."""
    for port in () if endpoint.port else ports:
        with suppress(UserError):
            bind(endpoint.on_port(port), "").close()
            return endpoint.on_port(port)
    return endpoint


def bind(endpoint: Endpoint, flag: str) -> socket.socket:
    """Returns a listening socket. It also probes a port for the daemon, which would silently share it with another."""
    try:
        family = socket.AF_INET6 if endpoint.family == "ip6" else socket.AF_INET
        return socket.create_server((endpoint.host, endpoint.port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {endpoint.port} on {endpoint.host} is already in use. "
                f"Stop the program that has it, or choose another port with {flag}."
            ) from None
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UserError(
            f"Cannot listen on {endpoint.host}, port {endpoint.port}: {cause}. Give {flag} an address of this machine."
        ) from None


def _ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _family_of(host: str) -> str | None:
    try:
        return f"ip{ipaddress.ip_address(host).version}"
    except ValueError:
        return None
