"""Shows events in a terminal: a line for each that matters, above a live status panel."""

import asyncio
import os
import sys
import termios
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import FIFOCache
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

from pulse_swarm.cli.process import printable
from pulse_swarm.monitor.events import Event, EventLog
from pulse_swarm.monitor.format import activity_of, counted, describe, invitation, size, work_counted

# Without a terminal an activity gets a line, and another after this long: if it has advanced, and if it only recurs.
PLAIN_PROGRESS_SECONDS, PLAIN_REPEAT_SECONDS = 5.0, 300.0
REMEMBERED_ACTIVITIES = 64

_STYLES = dict.fromkeys(("applying", "applied", "briefing"), "bold") | {"rejected": "red"}
_STYLES |= dict.fromkeys(("damaged", "corrupt", "unsaved", "warning", "unscored"), "yellow")
_ROLES = {"trainer": "trainer", "rollout": "rollout node", "bootstrap": "bootstrap"}


class StatusPanel:
    """A process's round, score, peers and work, from its events. Another thread draws it, so rows change whole."""

    def __init__(self) -> None:
        self._title = ""
        self._rounds = 0
        self._rows = dict.fromkeys(("round", "held out", "peers", "this node", "counted", "received", "dashboard"), "")
        self._peers: dict[str, str] = {}
        self._work = Counter[str]()
        self._first_score: Event | None = None

    def update(self, event: Event) -> None:
        rows, work = self._rows, self._work
        match event:
            case {"event": "joined", "name": name, "model": model, "rounds": rounds}:
                self._title, self._rounds = f"{name}: {model}", rounds
            case {"event": "dashboard", "url": url}:
                rows["dashboard"] = url
            case {"event": "synced" | "mirrored", "round": number, "weights_hash": digest}:
                rows["round"] = f"{number} of {self._rounds}, weights {digest[:12]}"
                rows["counted"] = printable(work_counted(event["work"])) if any(event["work"].values()) else ""
                if received := sum(event["received_bytes"].values()):
                    dense = sum(event["dense_bytes"].values())
                    rows["received"] = f"{size(received)}, where dense sync takes {size(dense)}"
            case {"event": "eval", "round": number, "score": score}:
                first = self._first_score = self._first_score or event
                rows["held out"] = f"{score:.2f} at round {number}"
                rows["held out"] += f", from {first['score']:.2f} at round {first['round']}" * (first is not event)
            case {"event": "met" | "left" as change, "peer_id": peer, "role": role}:
                self._peers.update({peer: role}) if change == "met" else self._peers.pop(peer, None)
                roles = Counter(self._peers.values())
                counts = [counted(roles[role], noun) for role, noun in _ROLES.items() if roles[role]]
                rows["peers"] = ", ".join(counts) or "none"
            case {"event": "step", "reward": reward, "seconds": seconds}:
                work["steps"] += 1
                last = f"the last had reward {reward:.2f} and took {seconds:.1f} s"
                rows["this node"] = f"{counted(work['steps'], 'step')}; {last}"
            case {"event": "sampled", "samples": samples, "tokens": tokens}:
                work.update(samples=samples, tokens=tokens)
                delivered = counted(work["samples"], "sample")
                rows["this node"] = f"{delivered} delivered, {counted(work['tokens'], 'token')}"

    def render(self, activity: RenderableType) -> RenderableType:
        if not self._title:
            return activity
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column()
        for name, text in list(self._rows.items()):
            if text:
                grid.add_row(name, Text(text))
        return Panel(Group(grid, activity), title=Text(printable(self._title), "bold"), title_align="left")


class Display:
    """A terminal's log lines, its status panel, and a progress bar for each process that is watched."""

    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
        self.panel = StatusPanel()
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.fields[who]}", style="bold", markup=False),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis")),
            console=self.console,
        )
        self._live = self._new_live()
        self._bars: dict[str, TaskID] = {}

    @contextmanager
    def live(self) -> Iterator[None]:
        if self.console.is_terminal:
            self._live.start()
        try:
            yield
        finally:
            self._live.stop()

    @property
    def can_ask(self) -> bool:
        """Whether the user can be asked a question. A process in the background would be suspended if it tried."""
        try:
            return self.console.is_terminal and os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return False

    async def ask(self, question: str) -> str:
        """Prints a question and returns the line typed in answer, without blocking the event loop."""
        loop, typed = asyncio.get_running_loop(), asyncio.Event()
        self._live.stop()
        termios.tcflush(0, termios.TCIFLUSH)  # what was typed before the question is no answer to it
        self.console.print(printable(question, keep="\n"), end="", soft_wrap=True)
        loop.add_reader(0, typed.set)
        try:
            await typed.wait()
        finally:
            loop.remove_reader(0)
        answer = sys.stdin.readline()
        self._live = self._new_live()  # the old one would draw over the question
        self._live.start()
        return answer

    def _new_live(self) -> Live:
        return Live(
            console=self.console,
            get_renderable=lambda: self.panel.render(self._progress),
            transient=True,
            redirect_stderr=False,
        )

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(printable(text, keep="\n"), style=style, soft_wrap=True)

    def log(self, text: str, style: str | None = None) -> None:
        self.say(f"{time.strftime('%H:%M:%S')}  {printable(text)}", style)

    def show_activity(self, who: str, event: Event) -> None:
        """Updates the progress bar of the process `who`, if the event says what it is doing."""
        if not (text := activity_of(event)):
            return
        if who not in self._bars:
            self._bars[who] = self._progress.add_task("", who=who)
        # `update` cannot take a bar back to having no total, which is what makes it pulse.
        task = self._progress.tasks[self._bars[who]]
        task.description, task.completed, task.total = printable(text), event.get("done") or 0, event.get("total")


@contextmanager
def showing(events: EventLog, *, stderr: bool = False) -> Iterator[Display]:
    """Shows a process's own events while the block runs."""
    display, said = Display(stderr), FIFOCache[str, float](REMEMBERED_ACTIVITIES)

    def show(event: Event) -> None:
        display.show_activity("", event)
        display.panel.update(event)
        if event["event"] == "inviting":
            display.say(invitation(event))
        elif line := describe(event):
            display.log(line, _STYLES.get(event["event"]))
        elif (activity := activity_of(event)) and not display.console.is_terminal:
            pause = PLAIN_PROGRESS_SECONDS if event.get("done") else PLAIN_REPEAT_SECONDS
            if event["time"] - said.get(activity, 0) >= pause:
                said[activity] = event["time"]
                display.log(f"{activity} ({event['done'] / event['total']:.0%})" if event.get("done") else activity)

    events.subscribe(show)
    with display.live():
        yield display
