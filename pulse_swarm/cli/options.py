"""Defaults and flags that several commands have in common."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from pulse_swarm.errors import UserError
from pulse_swarm.net.address import (
    LOOPBACK,
    Endpoint,
    Listener,
    NetworkConfig,
    PeerAddress,
    bind,
    default_listen,
    first_free,
    parse_host_port,
)
from pulse_swarm.net.bandwidth import MIN_BYTES_PER_SECOND
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.ownership import FolderInUseError

USUAL_DASHBOARD_PORT = 8787


class Tracker(StrEnum):
    """An experiment tracker that `--report-to` can name."""

    tensorboard = "tensorboard"
    wandb = "wandb"


ReportTo = Annotated[list[Tracker] | None, typer.Option(help="Log the run's metrics there too. May be repeated.")]
Announce = Annotated[
    str | None, typer.Option(metavar="MADDR", help="The address that others dial, if a router forwards to this.")
]
Invite = Annotated[
    str | None,
    typer.Option(metavar="TOKEN", help="From the organiser. It saves waiting for approval, and is kept out of `ps`."),
]
ReaderInvite = Annotated[
    str | None, typer.Option(metavar="TOKEN", help="With --bootstrap, it stands in for an admitted node's key.")
]
MaxDisk = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Delete old rounds sooner, to keep the state folder under, say, 20GB."),
]
DashboardHost = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A host name at which the dashboard answers. May be repeated.")
]
RewardEnv = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Pass this variable on to the reward code. May be repeated.")
]

Tiny = Annotated[bool, typer.Option("--tiny", help="A built-in toy model and task, with no download.")]
Rounds = Annotated[int | None, typer.Option(min=1, help="How many rounds the run lasts.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True
    )


def default_state_dir(role: str, entry_point: PeerAddress) -> Path:
    """Returns the state folder of a role and run, so that the same command resumes and two runs do not collide."""
    return state_home() / f"{role}-{entry_point.peer_id[-8:]}"


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "pulse-swarm"


@contextmanager
def claim_first_free(path: Path) -> Iterator[StateFolder]:
    """Claims the state folder or, if another node has it, the same name with `-2`, and so on."""
    with ExitStack() as stack:
        for number in count(1):
            with suppress(FolderInUseError):
                folder = stack.enter_context(StateFolder.claim(Path(f"{path}-{number}") if number > 1 else path))
                break
        yield folder


def prefer_command_line(context: typer.Context, **values: Any) -> list[Any]:
    """Returns the values of flags that exclude each other. One on the command line overrules the environment's."""
    typed = [name for name in values if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"]
    return [value if name in typed or not typed else None for name, value in values.items()]


def read_network_config(
    bootstrap: Sequence[str], listen: str | None, announce: str | None, max_upload: str | None = None
) -> NetworkConfig:
    entry_points = [PeerAddress.parse(text) for text in bootstrap]
    endpoint = (
        default_listen(entry_points) if not listen else None if listen == "none" else Endpoint.parse(listen, "--listen")
    )
    announced = [Endpoint.parse(announce, "--announce")] if announce else []
    if announced and not (announced[0].port and endpoint and endpoint.port):
        raise UserError("--announce needs a fixed port, in itself and in --listen, like /ip4/0.0.0.0/tcp/31337.")
    return NetworkConfig(entry_points, endpoint, announced, parse_rate(max_upload, "--max-upload"))


def check_port(network_config: NetworkConfig) -> None:
    if network_config.listen:
        bind(network_config.listen, "--listen").close()


def parse_size(text: str | None, flag: str) -> int | None:
    """Parses a size such as 20GB into bytes."""
    if text is None:
        return None
    if not (size := _byte_size(text.strip())):
        raise UserError(f"{flag} {text!r} is not a size. Write it like 20GB or 500MB.")
    return size


def parse_rate(text: str | None, flag: str) -> int | None:
    """Parses a rate into bytes a second. Mb and Mbit are bits, and MB is bytes."""
    if text is None:
        return None
    amount = re.sub("(?i)(/s|ps)$", "", text.strip())
    if (rate := _byte_size(re.sub("(b|(?i:bits))$", "bit", amount))) is None:  # ByteSize would read Mb as MB
        raise UserError(f"{flag} {text!r} is not a rate. Write it like 10Mbit or 1.5MB, each a second.")
    if rate < MIN_BYTES_PER_SECOND:
        raise UserError(
            f"{flag} {text!r} is too slow to take part. The least is {MIN_BYTES_PER_SECOND // 1000}kB a second."
        )
    return rate


def _byte_size(text: str) -> int | None:
    if re.fullmatch(ByteSize.byte_string_pattern, text):  # ByteSize ignores what follows, so 1,5GB would be 1 byte
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(re.sub("(?i)i$", "iB", text)))
    return None


def open_dashboard_port(host_port: str | None, host_names: Sequence[str], folder: StateFolder) -> Listener:
    """Opens the dashboard's port. Where any will do it prefers the last one used, which an open page still has."""
    chosen = parse_host_port(host_port, "--dashboard") if host_port else None
    endpoint = chosen or LOOPBACK
    ports = [*folder.last_port("dashboard-port"), *([] if chosen else [USUAL_DASHBOARD_PORT])]
    socket = bind(first_free(endpoint, ports), "--dashboard")
    folder.set_note("dashboard-port", str(socket.getsockname()[1]))
    return Listener(socket, [*([chosen.host] if chosen else []), *host_names])
