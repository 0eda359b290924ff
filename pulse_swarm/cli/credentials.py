"""Finding what shows a bootstrap that the user of a command is an admitted peer."""

import os
from contextlib import suppress
from pathlib import Path

import typer

from pulse_swarm.cli.options import default_state_dir, prefer_command_line, state_home
from pulse_swarm.cli.process import VARIABLE_PREFIX
from pulse_swarm.errors import UserError
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.protocol.methods import MAX_VOUCHERS, Credentials
from pulse_swarm.store.folder import StateFolder


def read_source(
    context: typer.Context, state_dir: Path | None, bootstrap: str | None
) -> tuple[Path | None, PeerAddress | None]:
    """Returns the folder and the address to read a run from. With both, the folder gives only its key."""
    _, bootstrap = prefer_command_line(context, state_dir=state_dir, bootstrap=bootstrap)
    return state_dir, PeerAddress.parse(bootstrap) if bootstrap else None


def credentials_for(address: PeerAddress, state_dir: Path | None, invite: str | None) -> Credentials:
    """Takes the key in `state_dir`, or else those of this user's nodes that joined at the address."""
    is_inherited = state_dir == Path(os.environ.get(f"{VARIABLE_PREFIX}STATE_DIR", ""))  # and so perhaps not made yet
    if state_dir and (not is_inherited or (state_dir / "identity.key").exists()):
        if not (folder := StateFolder(state_dir)).has_key("identity"):
            raise UserError(f"{state_dir} has no key. Give the --state-dir of a node that the organiser has admitted.")
        return Credentials([folder.key()], invite)
    keys = []
    for path in (Path("bootstrap"), *sorted(state_home().glob(f"{default_state_dir('*', address).name}*"))):
        with suppress(UserError, OSError):
            if (folder := StateFolder(path)).has_key("identity"):
                keys += [folder.key()] * (path.parent == state_home() or folder.key().peer_id == address.peer_id)
    return Credentials(keys[:MAX_VOUCHERS], invite)
