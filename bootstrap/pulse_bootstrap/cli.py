"""The pulse-bootstrap command."""

from pathlib import Path
from typing import Annotated

import typer

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.options import (
    Announce,
    DashboardHost,
    Invite,
    MaxDisk,
    ReportTo,
    check_port,
    default_state_dir,
    new_app,
    open_dashboard_port,
    parse_size,
    prefer_command_line,
    read_network_config,
)
from pulse_swarm.cli.process import run_until_stopped
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.errors import UserError
from pulse_swarm.heap import trim_heap
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder

app = new_app()


@app.command()
def bootstrap(
    context: typer.Context,
    run: Annotated[Path | None, typer.Option(metavar="run.toml", help="Start or resume this run.")] = None,
    bootstrap: Annotated[
        list[str] | None, typer.Option(metavar="MADDR", help="Or be one more entry point to an existing run.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="MADDR", help="Like /ip4/0.0.0.0/tcp/31337. Default: this machine only.")
    ] = None,
    announce: Announce = None,
    dashboard: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:8787, or a free port.")
    ] = None,
    dashboard_host: DashboardHost = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="For its keys and data, or a backup to resume. Default: `bootstrap` beside run.toml."
        ),
    ] = None,
    report_to: ReportTo = None,
    max_disk: MaxDisk = None,
    invite: Invite = None,
) -> None:
    """Be a run's entry point and relay: serve its model and history, and show its dashboard, until Ctrl-C."""
    run, bootstrap = prefer_command_line(context, run=run, bootstrap=bootstrap)
    if (run and bootstrap) or not (run or bootstrap or _holds_own_run(state_dir)):
        raise UserError("Give either --run run.toml to start a run, or --bootstrap MADDR to help an existing one.")
    network_config = read_network_config(bootstrap or [], listen, announce)
    disk_bytes = parse_size(max_disk, "--max-disk")
    if network_config.listen is None:
        raise UserError("A bootstrap has to listen. Give --listen an address like /ip4/0.0.0.0/tcp/31337.")
    if run:
        RunFile.load(run)  # a mistyped path must not leave a state folder behind
    state_dir = state_dir or (
        run.parent / "bootstrap" if run else default_state_dir("bootstrap", network_config.entry_points[0])
    )

    with StateFolder.claim(state_dir) as folder:
        listener = open_dashboard_port(dashboard, dashboard_host or (), folder)
        check_port(network_config)
        events = EventLog(folder.events_file)
        with showing(events):
            if run:
                create_or_resume_run(run, folder, events)
                trim_heap()
            events.working("starting libp2p")
            from pulse_bootstrap.main import run_bootstrap
            from pulse_swarm.swarm.membership import Profile

            identity = folder.key()
            name = f"bootstrap-{identity.peer_id[-6:]}" if bootstrap else "bootstrap"
            profile = Profile(identity, "bootstrap", name, max_disk=disk_bytes, invite=invite)
            run_until_stopped(run_bootstrap(profile, network_config, folder, events, listener, report_to or ()))


def _holds_own_run(state_dir: Path | None) -> bool:
    """Returns whether the folder is an organiser's, such as a backup, and so needs no run file."""
    return state_dir is not None and all((state_dir / name).is_file() for name in ("manifest", "organiser.key"))
