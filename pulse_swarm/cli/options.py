"""Defaults and flags that several commands have in common."""

import os
import socket
from pathlib import Path

import typer

from pulse_swarm.errors import UserError
from pulse_swarm.net.address import LOOPBACK, PeerAddress, bind, parse_host_port

USUAL_DASHBOARD_PORT = 8787


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True
    )


def default_state_dir(role: str, entry_point: PeerAddress) -> Path:
    """One for each role and run, so the same command line resumes and another run does not collide."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "pulse-swarm" / f"{role}-{entry_point.peer_id[-8:]}"


def open_dashboard_socket(host_port: str | None) -> socket.socket:
    """A port that the user chose must be free. The default one need not be."""
    if host_port:
        return bind(parse_host_port(host_port, "--dashboard"), "--dashboard")
    try:
        return bind(LOOPBACK.on_port(USUAL_DASHBOARD_PORT), "--dashboard")
    except UserError:
        return bind(LOOPBACK, "--dashboard")
