"""A run's state as a terminal shows it."""

from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from pulse_swarm.cli.process import printable

CHANNEL_NAMES = {"updates": "pseudo-gradients", "patches": "weight patches"}


def print_status(state: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    lines = [f"{state['name']} ({state['model']}): round {state['round']} of {state['rounds']}"]
    if state.get("state", "running") != "running":
        lines.append(f"the organiser has {state['state']} the run")
    lines.append(f"weights hash: {state['weights_hash']}")
    if state["history"]:
        lines.append(f"training reward: {state['history'][-1]['reward']:.2f}")
    if scores := state["evaluations"]:
        points = [f"{score['score']:.2f} at round {score['round']}" for score in (scores[0], *scores[1:][-1:])]
        lines.append(f"held-out score: {', '.join(points)}")
    for channel, sizes in state["bytes"].items():
        lines.append(f"{CHANNEL_NAMES[channel]}: {saving(sizes['sent'], sizes['dense'])}")
    console.print("\n".join(map(printable, lines)) + "\n", soft_wrap=True)

    table = Table("name", "role", "round", "weights", "doing", box=None, pad_edge=False)
    for peer in state["peers"]:
        weights = {True: "agree", False: "DIFFER", None: "-"}[peer["agrees"]]
        cells = peer["name"], peer["role"], "-" if peer["round"] is None else peer["round"], weights, peer["activity"]
        table.add_row(*(printable(str(cell)) for cell in cells), style=None if peer["online"] else "dim")
    console.print(table)


def saving(sent: int, dense: int) -> str:
    if not sent:
        return "none sent"
    return f"{decimal(sent)} where dense sync takes {decimal(dense)} ({dense / sent:.1f}x)"
