"""Events as a person reads them: a line for each that matters, under a live bar on a terminal."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn
from rich.table import Column

from pulse_swarm.cli.process import printable
from pulse_swarm.events import Event, EventLog

# Where there is no bar to show it, an activity that has gone on for this long gets a line.
PLAIN_ACTIVITY_SECONDS = 5.0

OPEN_RISK = (
    "the run is open. Anyone who has its address can read its data, spoil its model or stall it, "
    "and come back under a new identity after a ban."
)

_ORDERS = {
    "admit": "admitted {peer_id}",
    "ban": "banned {peer_id}",
    "pause": "paused the run",
    "resume": "resumed the run",
    "stop": "stopped the run",
    "rollback": "rolled the run back",
}
_STYLES = {"applying": "bold", "applied": "bold", "rejected": "red", "damaged": "yellow", "warning": "yellow"}


class Display:
    """One bar for each process that is watched."""

    def __init__(self, stderr: bool = False) -> None:
        self.console = Console(stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.fields[who]}", style="bold", markup=False),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis")),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=False,
            disable=not self.console.is_terminal,
        )
        self._bars: dict[str, TaskID] = {}

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(printable(text, keep="\n"), style=style)

    def log(self, text: str, style: str | None = None) -> None:
        self.say(f"{time.strftime('%H:%M:%S')}  {printable(text)}", style)

    def show_bar(self, who: str, text: str, done: int | None = None, total: int | None = None) -> None:
        if who not in self._bars:
            self._bars[who] = self.progress.add_task("", who=who)
        # `update` cannot take a bar back to having no total, which is what makes it pulse.
        task = self.progress.tasks[self._bars[who]]
        task.description, task.completed, task.total = printable(text), done or 0, total

    def show_activity(self, who: str, event: Event) -> None:
        if text := activity_of(event):
            self.show_bar(who, text, event.get("done"), event.get("total"))


@contextmanager
def showing(events: EventLog) -> Iterator[None]:
    """Shows a process's own events."""
    display = Display()
    last_line = 0.0

    def show(event: Event) -> None:
        nonlocal last_line
        display.show_activity("", event)
        if event["event"] == "inviting":
            display.say(_invitation(event))
        elif line := describe(event):
            display.log(line, _STYLES.get(event["event"]))
        elif (activity := activity_of(event)) and not display.console.is_terminal:
            if event.get("done") and event["time"] - last_line < PLAIN_ACTIVITY_SECONDS:
                return
            display.log(f"{activity} ({event['done'] / event['total']:.0%})" if event.get("done") else activity)
        last_line = event["time"]

    events.subscribe(show)
    with display.progress:
        yield


def activity_of(event: Event) -> str | None:
    if event["event"] == "waiting":
        return f"waiting for {event['reason']}"
    return str(event["task"]) if event["event"] == "working" else None


def describe(event: Event) -> str | None:
    match event:
        case {"event": "listening", "peer_id": peer}:
            return f"online as {peer}"
        case {"event": "joined", "name": name, "model": model, "rounds": rounds}:
            return f"run {name!r}: {model}, {rounds} rounds"
        case {"event": "dashboard", "url": url}:
            return f"dashboard: {url}"
        case {"event": "left", "name": name, "role": role, "silent": True}:
            return f"{name} ({role}) no longer answers"
        case {"event": "route", "peer_id": peer, "relayed": relayed}:
            return f"{peer} is reached {'through a relay' if relayed else 'directly now'}"
        case {"event": "warning", "text": text}:
            return f"warning: {text}"
        case {"event": "damaged", "file": file}:
            return f"warning: {file} in the state folder was damaged, and is being replaced"
        case {"event": "met" | "left" as change, "name": name, "role": role}:
            return f"{name} ({role}) {'is here' if change == 'met' else 'has left'}"
        case {"event": "step", "round": number, "step": step, "reward": reward, "seconds": seconds}:
            return f"round {number}, step {step}: reward {reward:.2f} in {seconds:.1f} s"
        case {"event": "synced" | "mirrored", "round": number, "weights_hash": digest, "contributors": contributors}:
            source = counted(len(contributors), "trainer") if contributors else "the base model"
            received = decimal(sum(event["received_bytes"].values()))
            return f"round {number}: weights {digest[:12]} from {source}; {received} of updates received so far"
        case {"event": "eval", "round": number, "score": score, "prompts": prompts}:
            return f"round {number}: held-out score {score:.2f} on {counted(prompts, 'prompt')}"
        case {"event": "fork", "round": number, "lost_rounds": lost}:
            return f"going back to round {number}: leaving {counted(lost, 'round')} behind"
        case {"event": "rejected", "peer_id": peer, "reason": reason}:
            return f"refused from {peer}: {reason}"
        case {"event": "applying", "peer_id": peer}:
            return f"this node starts once the organiser approves. Pass this line on to them: pulse-swarm admit {peer}"
        case {"event": "applied", "peer_id": peer, "name": name, "role": role}:
            command = shlex.join(["pulse-swarm", "admit", peer, "--state-dir", event["state_dir"]])
            return f"{name!r} asks to join as a {role}. To approve: {command}"
        case {"event": "order", "action": action}:
            return f"the organiser has {_ORDERS[action].format_map(event)}"
        case {"event": "saved", "round": number}:
            return f"state saved at round {number}"
        case {"event": "finished", "round": number, "weights_hash": digest}:
            return f"the run is over: round {number} has weights {digest}"
    return None


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _invitation(event: Event) -> str:
    access, invite = event["access"], f" --invite {event['invite']}" if event.get("invite") else ""
    flags = {"trainer": invite, "rollout": invite * (access == "private")}
    lines = [f"  pulse-node --role {role} --bootstrap {event['address']}{more}" for role, more in flags.items()]
    if event["local"]:
        lines.append(
            "Warning: that address is private to this machine. For others, add --listen /ip4/0.0.0.0/tcp/31337."
        )
    elif not event["public"]:
        lines.append(
            "Warning: that address is private, so only your own network can reach it. For the internet, have the port "
            "forwarded to this machine, and add --announce /ip4/PUBLIC_IP/tcp/PORT."
        )
    if access == "open":
        lines.append(f"Warning: {OPEN_RISK}")
    else:
        who = "a node" if access == "private" else "a trainer"
        lines.append(f"Without the invite, {who} waits for the organiser's approval. Give it only to people you trust.")
    return "\n".join(["", "To join:", *lines, ""])
