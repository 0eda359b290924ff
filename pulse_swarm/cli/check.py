"""`pulse-swarm check`: report what a run would do, before anyone is invited."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from pulse_swarm.cli.console import showing
from pulse_swarm.cli.options import Device, Json, RewardEnv, new_app
from pulse_swarm.cli.process import cleaning_up_on_stop, printable, start_collecting_garbage
from pulse_swarm.config.draft import Draft
from pulse_swarm.envs.reward_workers.variables import check_variables
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.format import counted, parameters, size
from pulse_swarm.protocol.group_records import shortened

SHOWN_CHARACTERS = 1000

_COSTS = {
    "memory_bytes": "memory on a CPU",
    "gpu_memory_bytes": "or on a GPU with BF16, at least",
    "gpu_host_memory_bytes": "and then on its host",
    "disk_bytes": "disk, at least",
    "download_bytes": "download on joining",
    "round_down_bytes": "download a round",
    "round_up_bytes": "upload a round, up to",
}

app = new_app()


@app.command()
def check(
    run_file: Annotated[Path, typer.Argument(metavar="run.toml")],
    prompts: Annotated[int, typer.Option(min=1, help="How many prompts to sample a group for.")] = 8,
    device: Device = "auto",
    reward_env: RewardEnv = None,
    as_json: Json = False,
) -> None:
    """Sample a first batch, run the reward code on it, and say whether the run can learn and what it takes."""
    check_variables(variables := reward_env or ())
    with showing(events := EventLog(None), stderr=as_json):
        draft = Draft.read(run_file, events.working)
        events.working("loading PyTorch")
        from pulse_swarm.cli.dry_run import try_run
        from pulse_swarm.model.devices import choose_device

        start_collecting_garbage()
        with cleaning_up_on_stop(), tempfile.TemporaryDirectory(prefix="pulse-") as scratch:
            report = try_run(draft, prompts, choose_device(device), Path(scratch), events.working, variables)
    print(json.dumps(report, indent=2)) if as_json else print_report(report)


def print_report(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)

    def say(*lines: str, style: str | None = None) -> None:
        console.print("\n".join(map(printable, lines)), style=style, soft_wrap=True)

    say("", f"{report['name']}: {report['model']}, {parameters(report['parameters'])}", style="bold")
    say(
        f"{counted(report['prompts'], 'row')}: {report['training']:,} to train on, {report['held_out']:,} held out",
        *report["notes"],
    )
    if report["code_files"]:
        say(f"Trainers get these files: {', '.join(report['code_files'])}")
    if report["allowed_hosts"]:
        say(f"Trainers are asked to let that code connect to: {', '.join(report['allowed_hosts'])}")
    for example in report["examples"]:
        say("", *_shown("", example["prompt"]), style="bold")
        if example["answer"] is not None:
            say(*_shown("  answer: ", example["answer"]), style="dim")
        for each in example["completions"]:
            say(*_shown(f"  reward {each['reward']:g}: ", "" if "turns" in each else each["text"]))
            for turn in each.get("turns", ()):
                say(*_shown(f"    {turn['role'][:40]}: ", turn["text"]))

    say("", f"{counted(report['samples'], 'completion')} in {counted(report['groups'], 'group')}", style="bold")
    spreads = {"reward": report["reward"]} | {f"  {name}": spread for name, spread in report["rewards"].items()}
    rows = [(name, *(f"{value:.2f}" for value in spread.values())) for name, spread in spreads.items()]
    console.print(_table(["", *report["reward"]], rows))
    say(f"groups with no signal: {report['no_signal']:.0%}")
    say(f"truncated: {report['truncated']:.0%}, with {report['completion_tokens']:.0f} tokens to a completion")
    if tools := report["tools"]:
        calls, failed = tools["tools/call_frequency"], tools["tools/failure_frequency"]
        say(f"an episode has {report['turns']:.1f} turns and {calls:.1f} tool calls, of which {failed:.0%} fail")
    say(f"the rewards took {report['reward_seconds']:.2f} s, or {report['step_reward_seconds']:.2f} s for a step")
    if report["unscored"]:
        say(f"without any reward: {report['unscored']:.0%}")

    say(
        "",
        f"learning rate: {report['learning_rate']:g}",
        describe_rates(report["effective_learning_rate"]),
    )

    say("", "What it takes, by estimate", style="bold")
    roles = report["roles"]
    console.print(
        _table(["", *roles], [(label, *(size(role[key]) for role in roles.values())) for key, label in _COSTS.items()])
    )
    for warning in report["warnings"]:
        say("", f"Warning: {warning}", style="yellow")
    if not report["warnings"]:
        say("", "The rewards differ within groups, so the run has something to learn from.", style="green")


def describe_rates(rates: dict[str, float]) -> str:
    listed = (f"{rate:.2g} with {counted(int(trainers), 'trainer')}" for trainers, rate in rates.items())
    return f"effective rate, as plain AdamW's: up to {', '.join(listed)}"


def _table(header: list[str], rows: list[tuple[str, ...]]) -> Table:
    table = Table(*header, box=None, pad_edge=False, header_style="dim")
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _shown(label: str, text: str) -> list[str]:
    """Returns a text after its label, shortened in the middle. Several lines keep their breaks, each after a bar."""
    lines = shortened(text.strip("\n").rstrip(), SHOWN_CHARACTERS).expandtabs(4).splitlines()
    if len(lines) <= 1:
        return [f"{label}{''.join(lines).strip()}".rstrip()]
    indent = " " * (len(label) - len(label.lstrip()) + 2) * bool(label)
    return [label.rstrip()] * bool(label) + [f"{indent}| {line}" for line in lines]
