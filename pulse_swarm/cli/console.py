"""Events as a person reads them: a line for each that matters, above a live panel on a terminal."""

import asyncio
import os
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import FIFOCache
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column

from pulse_swarm.cli.panel import Standing
from pulse_swarm.cli.process import printable
from pulse_swarm.monitor.events import Event, EventLog
from pulse_swarm.monitor.format import activity_of, describe, invitation

# Where there is no bar to show it, an activity gets a line: again when it has got further after this long,
PLAIN_PROGRESS_SECONDS = 5.0
# and when it comes round again after this long.
PLAIN_REPEAT_SECONDS = 300.0
REMEMBERED_ACTIVITIES = 64

_STYLES = dict.fromkeys(("applying", "applied", "briefing"), "bold") | {"rejected": "red"}
_STYLES |= dict.fromkeys(("damaged", "corrupt", "unsaved", "warning", "unscored"), "yellow")


class Display:
    """One bar for each process that is watched."""

    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
        self.standing = Standing()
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
        """A process in the background would be suspended if it tried."""
        try:
            return self.console.is_terminal and os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return False

    async def ask(self, question: str) -> str:
        """The event loop keeps running meanwhile."""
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
            get_renderable=lambda: self.standing.around(self._progress),
            transient=True,
            redirect_stderr=False,
        )

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(printable(text, keep="\n"), style=style, soft_wrap=True)

    def log(self, text: str, style: str | None = None) -> None:
        self.say(f"{time.strftime('%H:%M:%S')}  {printable(text)}", style)

    def show_bar(self, who: str, text: str, done: int | None = None, total: int | None = None) -> None:
        if who not in self._bars:
            self._bars[who] = self._progress.add_task("", who=who)
        # `update` cannot take a bar back to having no total, which is what makes it pulse.
        task = self._progress.tasks[self._bars[who]]
        task.description, task.completed, task.total = printable(text), done or 0, total

    def show_activity(self, who: str, event: Event) -> None:
        if text := activity_of(event):
            self.show_bar(who, text, event.get("done"), event.get("total"))


@contextmanager
def showing(events: EventLog, *, stderr: bool = False) -> Iterator[Display]:
    """Shows a process's own events."""
    display, said = Display(stderr), FIFOCache[str, float](REMEMBERED_ACTIVITIES)

    def show(event: Event) -> None:
        display.show_activity("", event)
        display.standing.note(event)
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
