"""The pulse-swarm command."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.atomic import require_vacant
from pulse_swarm.cli import check, doctor, orders, patch, status
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.demo import Swarm, run_demo
from pulse_swarm.cli.options import new_app, typed_wins
from pulse_swarm.cli.process import cleaning_up_on_stop, printable, run_interruptibly
from pulse_swarm.data.columns import Columns
from pulse_swarm.data.sources import FORMATS
from pulse_swarm.errors import UserError
from pulse_swarm.events import EventLog
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.run.creation import OwnData, create_run
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.wording import OPEN_RISK

app = new_app("Post-train a language model with reinforcement learning across volunteers' machines.")
app.add_typer(check.app)
app.add_typer(doctor.app)
app.add_typer(status.app)
app.add_typer(orders.app)
app.add_typer(patch.app, name="patch")

Tiny = Annotated[bool, typer.Option("--tiny", help="A built-in toy model and task, with no download.")]
Rounds = Annotated[int | None, typer.Option(min=1, help="How many rounds the run lasts.")]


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
) -> None:
    """Run a whole swarm on this machine, and show what it learned."""
    run_demo(Swarm(tiny, trainers, rollouts, run), rounds, out)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    tiny: Tiny = False,
    model: Annotated[str | None, typer.Option(metavar="ID_OR_DIR", help="A Hugging Face id or a folder.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help=f"{FORMATS}, or a Hugging Face id. Default: small sums.")
    ] = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A built-in one, FILE.py:FUNCTION or MODULE:FUNCTION. May be repeated."),
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: prompt, question or problem.")
    ] = None,
    answer_column: Annotated[str | None, typer.Option(metavar="NAME", help="Default: answer or solution.")] = None,
    prompt_template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Or make the prompt of columns, as in 'Solve: {equation}'.")
    ] = None,
    dataset_config: Annotated[str | None, typer.Option(metavar="NAME", help="Of a Hugging Face data set.")] = None,
    dataset_train_split: Annotated[str, typer.Option(metavar="NAME", help="Of a Hugging Face data set.")] = "train",
    is_open: Annotated[bool, typer.Option("--open", help="Let anyone train, without your approval.")] = False,
    private: Annotated[bool, typer.Option("--private", help="Let nobody in without your approval.")] = False,
    rounds: Rounds = None,
) -> None:
    """Write DIR/run.toml, the description of a new run."""
    columns = Columns(prompt_column, answer_column, prompt_template)
    own = OwnData(data, columns, dataset_config, dataset_train_split) if data else None
    if not own and (columns != Columns() or dataset_config):
        raise UserError("Those flags describe your own data. Add --data FILE.")
    path = create_run(
        folder,
        tiny=tiny,
        model=model,
        data=own,
        rewards=reward or (),
        is_open=is_open,
        private=private,
        rounds=rounds,
        say=lambda note: print(printable(note)),
    )
    quoted = shlex.quote(str(path))
    print(f"Wrote {path}. Look it over, try it, and start the run:")
    print(f"  pulse-swarm check {quoted}\n  pulse-bootstrap --run {quoted}")
    if is_open:
        print(f"Warning: {OPEN_RISK}")


@app.command()
def export(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Of any node or bootstrap, running or not.")
    ] = None,
    bootstrap: Annotated[str | None, typer.Option(metavar="MADDR", help="Or fetch the model from the run.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The round with the best held-out score.")] = False,
) -> None:
    """Write the latest or best round's model as a folder for `from_pretrained`."""
    state_dir, bootstrap = typed_wins(context, state_dir=state_dir, bootstrap=bootstrap)
    if (state_dir is None) == (bootstrap is None):
        raise UserError("Give either --state-dir DIR or --bootstrap MADDR to say which run to export.")
    require_vacant(out, "Pass another --out.")
    source = StateFolder(state_dir) if state_dir else PeerAddress.parse(bootstrap or "")
    from pulse_swarm.run import weights
    from pulse_swarm.swarm.visitor import copy_weights

    events = EventLog(None)
    with cleaning_up_on_stop(), tempfile.TemporaryDirectory(prefix="pulse-") as scratch, showing(events):
        if isinstance(source, PeerAddress):
            with StateFolder.claim(Path(scratch)) as copy:
                run_interruptibly(copy_weights(source, copy, events, best=best))
            source = copy
        head = weights.export(
            source, out, lambda done, total: events.working("applying patches", done, total), best=best
        )
    print(f"Wrote round {head.round} to {out}. Its weights hash is {head.weights_hash}")
