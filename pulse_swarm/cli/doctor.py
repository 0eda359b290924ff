"""`pulse-swarm doctor`: whether this machine can take part."""

import json
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.cli.console import Display
from pulse_swarm.cli.options import Device, Json, new_app, state_home
from pulse_swarm.cli.process import run_interruptibly
from pulse_swarm.net.address import PeerAddress

_STYLES = {"ok": None, "note": "yellow", "problem": "red"}

app = new_app()


@app.command()
def doctor(
    bootstrap: Annotated[
        str | None, typer.Option(metavar="MADDR", help="Of a run, to check the way to it, the clock and each role.")
    ] = None,
    state_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: under ~/.local/state.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Check this machine's device, disk, clock and reachability. The exit status is 1 if there is a problem."""
    address = PeerAddress.parse(bootstrap) if bootstrap else None
    from pulse_swarm.cli.examination import examine

    findings = run_interruptibly(examine(address, state_dir or state_home(), device))
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        for finding in findings:
            Display().say(f"{finding.verdict:<8} {finding.subject:<10} {finding.text}", _STYLES[finding.verdict])
    raise typer.Exit(any(finding.verdict == "problem" for finding in findings))
