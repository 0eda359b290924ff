"""The pulse-swarm command."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.atomic import require_vacant
from pulse_swarm.cli import admin, amend, check, doctor, init, patch, samples, status
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.credentials import credentials_for, read_source
from pulse_swarm.cli.demo import DemoSwarm, run_demo
from pulse_swarm.cli.options import ReaderInvite, RewardEnv, Rounds, Tiny, new_app
from pulse_swarm.cli.process import cleaning_up_on_stop, run_interruptibly
from pulse_swarm.envs.reward_workers.variables import check_variables
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.store.folder import StateFolder

app = new_app("Post-train a language model with reinforcement learning across volunteers' machines.")
for module in (init, check, doctor, status, samples, amend, admin):
    app.add_typer(module.app)
app.add_typer(patch.app, name="patch")


@app.command()
def demo(
    tiny: Tiny = False,
    run: Annotated[Path | None, typer.Option(metavar="run.toml", help="Rehearse a run of your own.")] = None,
    rounds: Rounds = None,
    trainers: Annotated[int, typer.Option(min=1, max=255)] = 2,
    rollouts: Annotated[int, typer.Option(min=0)] = 2,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the state folders. Default: runs/demo-<time>.")
    ] = None,
    reward_env: RewardEnv = None,
) -> None:
    """Run a whole swarm on this machine, and show what it learned."""
    check_variables(reward_env or ())
    run_demo(DemoSwarm(tiny, trainers, rollouts, run, reward_env or ()), rounds, out)


@app.command()
def export(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Of any node or bootstrap, running or not.")
    ] = None,
    bootstrap: Annotated[
        str | None,
        typer.Option(metavar="MADDR", help="Or fetch it from the run. If that is private, as the node in --state-dir."),
    ] = None,
    invite: ReaderInvite = None,
    best: Annotated[bool, typer.Option("--best", help="The round with the best held-out score.")] = False,
    round_number: Annotated[
        int | None, typer.Option("--round", min=0, metavar="N", help="That round, if it is kept.")
    ] = None,
    unconfirmed: Annotated[bool, typer.Option("--unconfirmed", help="Count rounds that are not final too.")] = False,
) -> None:
    """Write a final round's model, by default the latest, as a folder for `from_pretrained`."""
    state_dir, address = read_source(context, state_dir, bootstrap)
    if not (address or state_dir):
        raise UserError("Give either --state-dir DIR or --bootstrap MADDR to say which run to export.")
    if best and round_number is not None:
        raise UserError("Give either --best or --round.")
    require_vacant(out, "Pass another --out.")
    source = address or StateFolder(state_dir or Path())
    from pulse_swarm.store.export import Wanted, export, write_model
    from pulse_swarm.swarm.client import copy_weights

    events, wanted = EventLog(None), Wanted(best, unconfirmed, round_number)
    with cleaning_up_on_stop(), tempfile.TemporaryDirectory(prefix="pulse-") as scratch, showing(events):
        progress = partial(events.working, "applying patches")
        if isinstance(source, PeerAddress):
            with StateFolder.claim(Path(scratch)) as copy:
                credentials = credentials_for(source, state_dir, invite)
                choice, patches, texts = run_interruptibly(copy_weights(source, credentials, copy, events, wanted))
            write_model(copy, choice.header, patches, texts, out, progress)
        else:
            choice = export(source, out, wanted, progress)
    if isinstance(source, StateFolder) and source.is_restored:
        print("This folder is a backup, so the run may have later rounds.")
    if choice.remark:
        print(choice.remark)
    print(f"Wrote round {choice.header.round} to {out}. Its weights hash is {choice.header.weights_hash}")
