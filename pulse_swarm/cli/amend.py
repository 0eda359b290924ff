"""`pulse-swarm amend`: have a run take its run file, data and reward code as they now are."""

import shlex
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer

from pulse_swarm.cli.admin import AdminClient, StateDir
from pulse_swarm.cli.check import describe_rates, print_report
from pulse_swarm.cli.console import showing
from pulse_swarm.cli.options import Device, RewardEnv, new_app
from pulse_swarm.cli.process import cleaning_up_on_stop, printable, start_collecting_garbage
from pulse_swarm.config.draft import Draft
from pulse_swarm.config.edits import Edits, describe
from pulse_swarm.config.learning_rate import effective_rates, rate_warning, scheduled_share
from pulse_swarm.config.run_file import RunFile
from pulse_swarm.config.settings import Settings
from pulse_swarm.envs.reward_workers.variables import check_variables
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.format import counted
from pulse_swarm.protocol.manifest import Manifest

CHECKED_PROMPTS = 8

app = new_app()


@app.command()
def amend(
    state_dir: StateDir = None,
    run: Annotated[
        Path | None, typer.Option(metavar="run.toml", help="Default: the one that the bootstrap was started with.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show and check the difference, and change nothing.")
    ] = False,
    skip_checks: Annotated[
        bool, typer.Option("--skip-checks", help="Do not load the model and run the rewards on this machine.")
    ] = False,
    device: Device = "auto",
    reward_env: RewardEnv = None,
) -> None:
    """Have the run take its run file, data and reward code as they now are. Volunteers stay."""
    check_variables(reward_env or ())
    admin = AdminClient(state_dir)
    path, present = run or admin.folder.run_file, admin.chain.orders.manifest
    if not path.is_file():
        raise UserError(f"There is no run file at {path}. Name it with --run.")
    file = RunFile.load(path).keeping_defaults_of(admin.organiser.run.body.settings)
    with showing(events := EventLog(None)):
        edits = Edits(Draft.of(file, path, events.working), present, admin.folder.blobs)
    if not dry_run:
        edits.store_files(only=present.trainer_files)  # which a backup may lack
    if not edits.changes:
        _say(f"The run already has {path}, its data and its reward code as they are.")
        return
    if fixed := [f"  {describe(change)}, since {change.why_fixed}" for change in edits.changes if change.why_fixed]:
        remedy = "Undo that, and amend again. Or export the model, and start a new run from it."
        raise UserError("\n".join(["Nothing was amended. A run cannot change:", *fixed, remedy]))

    _say(f"{path} differs from the run:", *(f"  {line}" for line in edits.lines()))
    if not skip_checks and any(change.is_file or change.affects_rewards for change in edits.changes):
        _check(edits.draft, admin, device, reward_env or ())
    elif file.grpo.learning_rate != present.settings.grpo.learning_rate:
        warning = rate_warning(file, present.parameters)
        _say(describe_rates(effective_rates(file)), *[f"Warning: {warning}"] * bool(warning))
    if dry_run:
        _say(*_consequences(edits, present, admin), "Nothing was amended, because of --dry-run.")
        return
    admin = AdminClient(state_dir)  # the run has gone on meanwhile
    edits.store_files()
    order = admin.organiser.post(admin.chain.orders, "amend", anchor=admin.head, manifest=edits.manifest)
    edits.store_files()  # in case the bootstrap pruned one before the order named it
    admin.send(order)
    anchor = admin.chain[admin.chain.orders.anchor or admin.head.id]
    admin.report(f"Amended. It holds from round {anchor.round + 1}{'' if admin.is_sent else ' at the earliest'}.")
    _say(*_consequences(edits, present, admin))


def _check(draft: Draft, admin: AdminClient, device: str, variables: Collection[str]) -> None:
    """Does what `check` does, with the run's own copy of the base model."""
    with showing(events := EventLog(None)):
        events.working("loading PyTorch")
        from pulse_swarm.cli.dry_run import try_run
        from pulse_swarm.model.devices import choose_device

        start_collecting_garbage()
        with cleaning_up_on_stop(), tempfile.TemporaryDirectory(prefix="pulse-") as name:
            (model := Path(name, "model")).mkdir()
            for file, blob in admin.organiser.run.body.model_files.items():
                (model / file).symlink_to(admin.folder.blobs.path(blob).resolve())
            report = try_run(draft, CHECKED_PROMPTS, choose_device(device), Path(name), events.working, variables)
    print_report(report)
    _say("", "Those samples are the base model's.")


def _consequences(edits: Edits, before: Manifest, admin: AdminClient) -> Iterator[str]:
    after, head = edits.manifest, admin.head
    if before.settings.grpo.lr_scheduler_type in ("linear", "cosine") and after.settings.rounds > head.round:
        old, new = (_rate_after(head.round, each.settings) for each in (before, after))
        if old != new:
            yield f"By its schedule, the next round's learning rate goes from {old:.3g} to {new:.3g}."
    if edits.changes_scores:
        yield "Held-out scores begin afresh: later ones are not compared with those so far."
        if head.round and (seen := edits.formerly_trained_on):
            yield f"Warning: the held-out set now has {counted(seen, 'former training prompt')}, which flatters scores."
    if after.code_hash not in (None, before.code_hash):
        yield (
            "Each trainer asks for consent to the new reward code. One where nobody can answer exits, "
            f"to be started again with --trust-code {after.code_hash}"
        )
    if admin.chain.orders.state != "running":
        command = shlex.join(["pulse-swarm", "resume", "--state-dir", str(admin.folder.path)])
        yield f"The run is {admin.chain.orders.state}. To go on: {command}"
    if reason := head.end_reason(after):
        yield f"The run is over at round {head.round}: {reason}."
    elif head.end_reason(before):
        yield "The run had ended, and now goes on. Nodes that have exited need to be started again."


def _rate_after(round_number: int, settings: Settings) -> float:
    return settings.grpo.learning_rate * scheduled_share(settings, round_number * settings.swarm.inner_steps + 1)


def _say(*lines: str) -> None:
    print("\n".join(map(printable, lines)), end="\n" * bool(lines), flush=True)
