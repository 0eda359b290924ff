"""`pulse-swarm status`: a run's state as a terminal shows it."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from pulse_swarm.cli.credentials import credentials_for
from pulse_swarm.cli.options import ReaderInvite, new_app
from pulse_swarm.cli.process import printable, run_interruptibly, run_until_stopped
from pulse_swarm.monitor.format import CHANNEL_NAMES, saving
from pulse_swarm.net.address import PeerAddress

Json = dict[str, Any]

TREND_ROUNDS = 40

_BARS = "▁▂▃▄▅▆▇█"
_COLOURS = {"good": "green", "warning": "yellow", "bad": "red"}
_SYNC_WORDS = {"in_sync": "agree", "loading": "loading", "behind": "behind", "ahead": "ahead", "differs": "DIFFER"}
_ONLY_WHILE_LIVE = ("health", "seconds_left", "sync")

app = new_app()


@app.command()
def status(
    bootstrap: Annotated[str, typer.Option(metavar="MADDR", help="The address that pulse-bootstrap prints.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print what /api/v1/state serves.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C or the run's end.")] = False,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Of an admitted node, for a private run. Default: your own.")
    ] = None,
    invite: ReaderInvite = None,
) -> None:
    """Show a run's health, round, score and peers."""
    address, console = PeerAddress.parse(bootstrap), Console(highlight=False, markup=False, emoji=False)
    credentials = credentials_for(address, state_dir, invite)
    from pulse_swarm.swarm.client import read_state, watch_state

    if watch:
        with Live(console=console, auto_refresh=False) as live:
            run_until_stopped(watch_state(address, credentials, TREND_ROUNDS, _StatusPrinter(live, as_json).show))
    else:
        state = json.loads(run_interruptibly(read_state(address, credentials)))
        print(json.dumps(state, indent=2)) if as_json else console.print(_report(state))


class _StatusPrinter:
    """Shows `status --watch`. It redraws a terminal, and prints to a pipe when the round, health or peers change."""

    def __init__(self, live: Live, as_json: bool) -> None:
        self._live = live
        self._as_json = as_json
        self._state: Json | None = None
        self._heard = 0.0
        self._last_key: object = None

    def show(self, reply: bytes | None) -> bool:
        """Shows a reply, or that none came. Returns whether to go on watching."""
        if reply:
            self._state, self._heard = json.loads(reply), time.monotonic()
        if (state := self._state) is None:
            return True
        silence = f"The bootstrap has not answered for {time.monotonic() - self._heard:.0f} s. Trying again."
        online = [peer["online"] for peer in state["peers"]]
        key = reply and (state["commit"], state["health"], state["sync"], online)
        if self._live.console.is_terminal and not self._as_json:
            shown = state if reply else state | dict.fromkeys(_ONLY_WHILE_LIVE)
            report = _report(shown | {"peers": state["peers"][: self._live.console.height]})
            self._live.update(report if reply else Group(Text(silence, "bold red"), report), refresh=True)
        elif key != self._last_key and not reply:
            Console(stderr=True).print(silence)
        elif key != self._last_key:
            self._live.console.out(json.dumps(state)) if self._as_json else self._live.console.print(_report(state), "")
        self._last_key = key
        return not state["ending"] or any(peer["online"] and peer["role"] == "trainer" for peer in state["peers"])


def _report(state: Json) -> RenderableType:
    left = f", {_duration(seconds)} to go" if (seconds := state["seconds_left"]) else ""
    lines = [(f"{state['name']} ({state['model']}): round {state['round']} of {state['rounds']}{left}", "bold")]
    if health := state["health"]:
        lines += [(each["text"], _COLOURS.get(each["level"], "")) for each in (health, *health["also"])]
    lines += [(line, "") for line in _facts(state)]
    return Group(*(Text(printable(line), style) for line, style in lines), "", _peers(state["peers"]))


def _facts(state: Json) -> list[str]:
    lines = [f"weights hash: {state['weights_hash']}"]
    if state["final_round"] is not None:
        lines.append(f"final up to round {state['final_round']}")
    if (nodes := state["sync"]) and any(nodes.values()):
        lines.append(f"same weights: {_same_weights(nodes)}")
    if rewards := [entry["reward"] for entry in state["history"][-TREND_ROUNDS:]]:
        lines.append(f"training reward: {rewards[-1]:.2f} {_trend(rewards)}")
    if scores := state["evaluations"]:
        scores = [score for score in scores if score["scoring"] == scores[-1]["scoring"]]
        points = [f"{score['score']:.2f} at round {score['round']}" for score in (scores[0], *scores[1:][-1:])]
        lines.append(f"held-out score: {', '.join(points)} ({scores[-1]['prompts']} prompts)")
    lines += [f"amended from round {each['round']}: {', '.join(each['changes'])}" for each in state["amendments"][-1:]]
    lines += [f"{CHANNEL_NAMES[name]}: {saving(size['sent'], size['dense'])}" for name, size in state["bytes"].items()]
    return lines + [f"awaits admission: {each['name']}, {each['peer_id']}" for each in state["applicants"]]


def _same_weights(nodes: dict[str, int]) -> str:
    others = {
        "with another hash": nodes["differs"],
        "catching up": nodes["loading"] + nodes["behind"],
        "ahead of the bootstrap": nodes["ahead"],
    }
    return f"{nodes['in_sync']} of {sum(nodes.values())}" + "".join(f", {n} {what}" for what, n in others.items() if n)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def _trend(values: Sequence[float]) -> str:
    low, high = min(0.0, *values), max(values)
    return "".join(_BARS[round((len(_BARS) - 1) * (value - low) / (high - low or 1))] for value in values)


def _peers(peers: Sequence[Json]) -> Table:
    fates = "accepted", "stale", "rejected"
    fixed = (Column(name, no_wrap=True) for name in ("role", "round", "weights"))
    counts = (Column(name, justify="right", no_wrap=True) for name in fates)
    table = Table(Column("name", overflow="fold"), *fixed, *counts, "doing", box=None, pad_edge=False)
    for peer in peers:
        sync = peer["sync"]
        work = (f"{peer['work'][fate]:,}" if peer["role"] != "bootstrap" else "-" for fate in fates)
        cells = (
            peer["role"],
            "-" if peer["round"] is None else peer["round"],
            _SYNC_WORDS.get(sync or "", "-"),
            *work,
            "banned" if peer["banned"] else peer["activity"],
        )
        table.add_row(
            Text(printable(peer["name"])),
            *(Text(printable(str(cell)), no_wrap=True, overflow="ellipsis") for cell in cells),
            style=None if peer["online"] else "dim",
        )
    return table
