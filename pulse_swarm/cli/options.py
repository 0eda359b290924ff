"""Defaults and flags that several commands have in common."""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.errors import UserError
from pulse_swarm.net.address import LOOPBACK, Endpoint, PeerAddress, Reach, bind, default_listen, parse_host_port

USUAL_DASHBOARD_PORT = 8787

Announce = Annotated[
    str | None, typer.Option(metavar="MADDR", help="The address that others dial, if a router forwards to this.")
]
Invite = Annotated[
    str | None, typer.Option(metavar="TOKEN", help="From the organiser. With it, no further approval is needed.")
]
MaxDisk = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Delete old rounds sooner, to keep the state folder under, say, 20GB."),
]

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", re.ASCII | re.IGNORECASE)


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True
    )


def default_state_dir(role: str, entry_point: PeerAddress) -> Path:
    """One for each role and run, so the same command line resumes and another run does not collide."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "pulse-swarm" / f"{role}-{entry_point.peer_id[-8:]}"


def read_reach(bootstrap: Sequence[str], listen: str | None, announce: str | None) -> Reach:
    entry_points = [PeerAddress.parse(text) for text in bootstrap]
    endpoint = (
        default_listen(entry_points) if not listen else None if listen == "none" else Endpoint.parse(listen, "--listen")
    )
    announced = [Endpoint.parse(announce, "--announce")] if announce else []
    if announced and not (announced[0].port and endpoint and endpoint.port):
        raise UserError("--announce needs a fixed port, in itself and in --listen, like /ip4/0.0.0.0/tcp/31337.")
    return Reach(entry_points, endpoint, announced)


def check_port(reach: Reach) -> None:
    if reach.listen:
        bind(reach.listen, "--listen").close()


def parse_size(text: str | None, flag: str) -> int | None:
    """In bytes."""
    if text is None:
        return None
    match = _SIZE.fullmatch(text.strip())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower()))
    if not size:
        raise UserError(f"{flag} {text!r} is not a size. Write it like 20GB or 500MB.")
    return size


def open_dashboard_socket(host_port: str | None) -> socket.socket:
    """A port that the user chose must be free. The default one need not be."""
    if host_port:
        return bind(parse_host_port(host_port, "--dashboard"), "--dashboard")
    try:
        return bind(LOOPBACK.on_port(USUAL_DASHBOARD_PORT), "--dashboard")
    except UserError:
        return bind(LOOPBACK, "--dashboard")
