"""A process's standing at a glance, kept up to date from its events."""

from collections import Counter

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from pulse_swarm.cli.process import printable
from pulse_swarm.monitor.events import Event
from pulse_swarm.monitor.format import counted, size, work_counted

_ROLES = {"trainer": "trainer", "rollout": "rollout node", "bootstrap": "bootstrap"}


class Standing:
    """Another thread draws it, so each row is replaced whole."""

    def __init__(self) -> None:
        self._title = ""
        self._rounds = 0
        self._rows = dict.fromkeys(("round", "held out", "peers", "this node", "counted", "received", "dashboard"), "")
        self._peers: dict[str, str] = {}
        self._work = Counter[str]()
        self._first_score: Event | None = None

    def note(self, event: Event) -> None:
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
                    rows["received"] = (
                        f"{size(received)}, where dense sync takes {size(sum(event['dense_bytes'].values()))}"
                    )
            case {"event": "eval", "round": number, "score": score}:
                first = self._first_score = self._first_score or event
                rows["held out"] = f"{score:.2f} at round {number}"
                rows["held out"] += f", from {first['score']:.2f} at round {first['round']}" * (first is not event)
            case {"event": "met" | "left" as change, "peer_id": peer, "role": role}:
                self._peers.update({peer: role}) if change == "met" else self._peers.pop(peer, None)
                roles = Counter(self._peers.values())
                rows["peers"] = (
                    ", ".join(counted(roles[role], _ROLES[role]) for role in _ROLES if roles[role]) or "none"
                )
            case {"event": "step", "reward": reward, "seconds": seconds}:
                work["steps"] += 1
                rows["this node"] = (
                    f"{counted(work['steps'], 'step')}; the last had reward {reward:.2f} and took {seconds:.1f} s"
                )
            case {"event": "sampled", "samples": samples, "tokens": tokens}:
                work.update(samples=samples, tokens=tokens)
                rows["this node"] = (
                    f"{counted(work['samples'], 'sample')} delivered, {counted(work['tokens'], 'token')}"
                )

    def around(self, activity: RenderableType) -> RenderableType:
        if not self._title:
            return activity
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="dim", no_wrap=True)
        grid.add_column()
        for name, text in list(self._rows.items()):
            if text:
                grid.add_row(name, Text(text))
        return Panel(Group(grid, activity), title=Text(printable(self._title), "bold"), title_align="left")
