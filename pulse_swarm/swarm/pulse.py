"""Taking a node's own vitals."""

from collections import deque
from collections.abc import Sequence

from pulse_swarm.changes import now
from pulse_swarm.events import Event, EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.vitals import MAX_PEERS_NAMED, Vitals

TIMED_BATCHES = 32


class Pulse:
    def __init__(self, transport: Transport, events: EventLog) -> None:
        self._transport = transport
        self._samples = 0
        self._counts: deque[tuple[float, int]] = deque(maxlen=TIMED_BATCHES)  # when, and the samples by then
        self._announced: str | None = None
        self._awaiting: tuple[str, ...] = ()
        events.subscribe(self._note)

    def await_round(self, parent: str, peers: Sequence[str]) -> None:
        self._announced, self._awaiting = parent, tuple(peers[:MAX_PEERS_NAMED])

    def vitals(self) -> Vitals:
        """The pace is over the latest batches and the time since, so it falls when the work stops."""
        since, before = self._counts[0] if self._counts else (now(), 0)
        return Vitals(
            samples=self._samples,
            samples_per_second=(self._samples - before) / (now() - since) if now() > since else 0.0,
            traffic=self._transport.traffic(),
            announced=self._announced,
            awaiting=self._awaiting,
        )

    def _note(self, event: Event) -> None:
        if event["event"] in ("step", "sampled") or (event["event"] == "synced" and not self._counts):
            self._samples += event.get("samples", 0)
            self._counts.append((now(), self._samples))
