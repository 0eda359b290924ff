"""The pulse-node command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.cli.console import showing
from pulse_swarm.cli.memory import hand_back_freed_memory
from pulse_swarm.cli.options import (
    Announce,
    Invite,
    MaxDisk,
    check_port,
    default_state_dir,
    new_app,
    open_dashboard_socket,
    parse_size,
    read_reach,
)
from pulse_swarm.cli.process import run_until_stopped
from pulse_swarm.events import EventLog
from pulse_swarm.store.folder import StateFolder

app = new_app()


class NodeRole(StrEnum):
    trainer = "trainer"
    rollout = "rollout"


@app.command()
def node(
    role: Annotated[NodeRole, typer.Option(help="A trainer learns. A rollout node only samples, in far less memory.")],
    bootstrap: Annotated[
        list[str], typer.Option(metavar="MADDR", help="The address that pulse-bootstrap prints. May be repeated.")
    ],
    invite: Invite = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For its key and data. Default: under ~/.local/state.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Shown to everyone in the run.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads to compute on. Default: all cores.")] = None,
    dashboard: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve the dashboard here too.")] = None,
    max_disk: MaxDisk = None,
    listen: Annotated[
        str | None, typer.Option(metavar="MADDR", help="Like /ip4/0.0.0.0/tcp/31338, or `none`. Default: any port.")
    ] = None,
    announce: Announce = None,
) -> None:
    """Join a pulse-swarm run, and work for it until its last round or Ctrl-C."""
    reach, disk_bytes = read_reach(bootstrap, listen, announce), parse_size(max_disk, "--max-disk")
    dashboard_socket = open_dashboard_socket(dashboard) if dashboard else None
    with StateFolder.claim(state_dir or default_state_dir(role.value, reach.entry_points[0])) as folder:
        identity = folder.key()
        check_port(reach)
        events = EventLog(folder.events_file)
        with showing(events):
            events.working("loading PyTorch")
            hand_back_freed_memory()
            import torch

            from pulse_node.roles import work
            from pulse_swarm.rl.policy import choose_device
            from pulse_swarm.swarm.presence import Profile

            if threads:
                torch.set_num_threads(threads)
            shown_name = (name or f"{role.value}-{identity.peer_id[-6:]}")[:80]
            profile = Profile(identity, role.value, shown_name, str(choose_device(device)), disk_bytes, invite)
            run_until_stopped(work(profile, reach, folder, events, dashboard_socket))
