"""A node's latest events that anyone may see. Warnings are left out: they can name its files, or quote the data."""

from collections import deque
from collections.abc import Callable

from cachetools import FIFOCache

from pulse_swarm.monitor.dashboard.scene import Json, without_addresses
from pulse_swarm.monitor.events import Event
from pulse_swarm.monitor.format import describe
from pulse_swarm.protocol.peer_table import MAX_PEERS

MAX_ITEMS = 30

_LEVELS = dict.fromkeys(("joined", "met", "left", "route", "applied", "order"), "note")
_LEVELS |= dict.fromkeys(("fork", "rejected"), "warning")


class News:
    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_ITEMS)
        self.names = FIFOCache[str, str](MAX_PEERS)
        """Of all the peers that it has met, before a restart too."""

    def note(self, event: Event) -> None:
        if event.get("event") in _LEVELS:
            self._events.append(event)
        if event.get("event") == "met":
            self.names[event["peer_id"]] = event["name"]

    def items(self, name_of: Callable[[str], str]) -> list[Json]:
        """The newest first."""
        return [
            {"time": event["time"], "level": level, "text": without_addresses(text)}
            for event in reversed(self._events)
            for level in ["warning" if event.get("silent") else _LEVELS[event["event"]]]
            if (text := _wording(event, name_of))
        ]


def _wording(event: Event, name_of: Callable[[str], str]) -> str | None:
    match event:
        case {"event": "joined"}:
            return "this node has started"
        case {"event": "applied", "name": name, "role": role}:
            return f"{name} asks to join as a {role}"
        case {"peer_id": str(peer)}:
            return describe(event | {"peer_id": name_of(peer)})
    return describe(event)
