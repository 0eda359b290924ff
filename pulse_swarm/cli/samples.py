"""`pulse-swarm samples`: recent training groups, with their rewards."""

import json
from math import isfinite
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from pulse_swarm.cli.credentials import credentials_for, read_source
from pulse_swarm.cli.options import Json, ReaderInvite, new_app
from pulse_swarm.cli.process import printable, run_interruptibly
from pulse_swarm.errors import UserError
from pulse_swarm.monitor.format import counted
from pulse_swarm.protocol.group_records import MAX_GROUPS_READ, GroupFilter, GroupRecord
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.sample_log import read_groups

app = new_app()


@app.command()
def samples(
    context: typer.Context,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Of a bootstrap, or a trainer. Default: ./bootstrap.")
    ] = None,
    bootstrap: Annotated[
        str | None, typer.Option(metavar="MADDR", help="Or ask the run, as the admitted node in --state-dir.")
    ] = None,
    invite: ReaderInvite = None,
    round_number: Annotated[int | None, typer.Option("--round", min=1, max=2**32, metavar="N")] = None,
    min_reward: Annotated[float | None, typer.Option(help="Only groups with a reward of at least this.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Only groups with a reward of at most this.")] = None,
    last: Annotated[int, typer.Option(min=1, max=MAX_GROUPS_READ, help="How many groups to show.")] = 3,
    as_json: Json = False,
) -> None:
    """Show the latest groups that were trained on: prompt, answer, completions and rewards."""
    if not all(isfinite(limit or 0) for limit in (min_reward, max_reward)):
        raise UserError("--min-reward and --max-reward must be finite numbers.")
    wanted, why_none = GroupFilter(round=round_number, min_reward=min_reward, max_reward=max_reward, last=last), ""
    state_dir, address = read_source(context, state_dir, bootstrap)
    if address:
        from pulse_swarm.swarm.client import fetch_groups

        groups = run_interruptibly(fetch_groups(address, credentials_for(address, state_dir, invite), wanted))
    else:
        stored = list(read_groups(StateFolder(state_dir or Path("bootstrap")).samples_file))
        groups, rounds = wanted.pick(reversed(stored)), [group.round for group in stored]
        why_none = " They come as trainers take steps. A rollout node gets none."
        if rounds:
            why_none = f" There are {counted(len(rounds), 'group')}, of rounds {min(rounds)} to {max(rounds)}."
    if as_json:
        print(json.dumps([group.model_dump() for group in reversed(groups)], indent=2))
    elif not groups:
        print(f"No such training group is kept.{why_none}")
    else:
        console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        for group in reversed(groups):
            console.print(_describe(group))


def _describe(group: GroupRecord) -> Text:
    """Lays a group out, the best completion first. A bar begins each line of outside text, so it can fake no other."""
    text = Text()

    def add(heading: str, body: str | None = None, style: str = "") -> None:
        text.append(f"{printable(heading)}\n", style)
        for line in (body or "(nothing)").split("\n") if body is not None else ():
            text.append("    | ", "dim").append(printable(line, keep="\t") + "\n")

    add(f"Round {group.round}: sampled by {group.sampler_name}, trained on by {group.trainer_name}", style="bold")
    add("  prompt", group.prompt, "dim")
    if group.answer is not None:
        add("  answer", group.answer, "dim")
    for each in sorted(group.completions, key=lambda each: (each.reward is None, -(each.reward or 0))):
        parts = (f"{name} {_number(reward)}" for name, reward in zip(group.functions, each.rewards, strict=False))
        details = ", ".join([*parts, counted(each.tokens, "token")])
        style = "green" if (each.reward or 0) > 0 else ""
        add(f"  reward {_number(each.reward)} ({details})", None if each.turns else each.text, style)
        for turn in each.turns:
            add(f"    {turn.role}", turn.text, "dim")
    if group.size > len(group.completions):
        add(f"  and {group.size - len(group.completions):,} more")
    return text


def _number(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.3g}"
