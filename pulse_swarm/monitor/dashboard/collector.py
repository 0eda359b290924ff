"""Builds a `SwarmView` from a live node: its chain, its peer table, a bootstrap's peer table and its event log."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import NoReturn

from cachetools import FIFOCache

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import UnavailableError
from pulse_swarm.monitor.dashboard.timeseries import Json, Timeseries
from pulse_swarm.monitor.dashboard.view import PeerView, SwarmView, without_addresses
from pulse_swarm.monitor.events import Event, EventLog, EventReader
from pulse_swarm.monitor.format import describe
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Example
from pulse_swarm.protocol.methods import PEER_LIST, Applicant, ListedPeer, PeerList, PeerListRequest
from pulse_swarm.protocol.peer_table import MAX_PEERS, silence_allowed
from pulse_swarm.schema import MAX_LABEL
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.sample_log import SampleLog
from pulse_swarm.swarm.admission import AdmissionServer
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.evaluations import ExampleStore
from pulse_swarm.swarm.membership import Membership

# A peer table takes 2 kB for each peer, so a large one is fetched less often.
MIN_PAUSE_SECONDS = 1.0
PEERS_PER_SECOND = 50
REFRESH_WAIT_SECONDS = 1.0
MAX_FEED_EVENTS = 30

_LEVELS = dict.fromkeys(("joined", "met", "left", "route", "applied", "order"), "note")
_LEVELS |= dict.fromkeys(("fork", "rejected"), "warning")


class PeerTablePoller:
    """Fetches a bootstrap's peer table on demand. A node hears only some peers' heartbeats, and a bootstrap all."""

    def __init__(self, chain: Chain, membership: Membership, transport: Transport) -> None:
        self._chain = chain
        self._membership = membership
        self._transport = transport
        self._silence = silence_allowed(chain.run.body.settings.swarm)
        self._table = PeerList(peers=())
        self._asked = self._answered = -inf
        self._is_wanted = False
        self._changes = Condition()

    @property
    def applicants(self) -> tuple[Applicant, ...]:
        return self._table.applicants if self._is_current else ()

    def peers(self) -> dict[str, PeerView]:
        run, is_current, delay = self._chain.run.id, self._is_current, now() - self._answered

        def view_of(row: ListedPeer) -> PeerView:
            if not is_current:
                return PeerView(row.status.body, online=False)
            is_online = row.seconds_ago < self._silence and not row.status.body.leaving
            return PeerView(row.status.body, is_online, row.vitals, row.seconds_ago + delay, delay)

        return {row.status.author: view_of(row) for row in self._table.peers if row.status.body.run == run}

    async def refresh(self) -> None:
        """Asks for a new table if one is due. Only the first reader after a quiet spell waits for the answer."""
        if now() - self._asked >= self._pause and self._membership.live("bootstrap"):
            self._is_wanted, before = True, self._answered
            self._changes.notify()
            if now() - self._asked >= self._pause + REFRESH_WAIT_SECONDS:
                await self._changes.until(lambda: self._answered > before, REFRESH_WAIT_SECONDS)

    async def keep_polling(self) -> NoReturn:
        while True:
            await self._changes.until(lambda: self._is_wanted)
            self._asked = now()
            # The organiser's bootstrap goes first, since it knows all applicants. The first order admits it.
            organisers = [order.body.peer for order in self._chain.orders.log[:1]]
            for bootstrap in sorted(self._membership.live("bootstrap"), key=lambda peer: peer not in organisers):
                with suppress(UnavailableError):
                    self._table = await self._transport.call(bootstrap, PEER_LIST, PeerListRequest())
                    self._answered = now()
                    break
            self._is_wanted = False
            self._changes.notify()

    @property
    def _pause(self) -> float:
        return max(MIN_PAUSE_SECONDS, len(self._table.peers) / PEERS_PER_SECOND)

    @property
    def _is_current(self) -> bool:
        return now() - self._answered < self._pause + self._silence


class EventFeed:
    """A node's latest events that anyone may see. Warnings are left out: they can name its files, or quote the data."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_FEED_EVENTS)
        self.names = FIFOCache[str, str](MAX_PEERS)
        """The names of the peers that the node has met, also before a restart."""

    def add(self, event: Event) -> None:
        if event.get("event") in _LEVELS:
            self._events.append(event)
        if event.get("event") == "met":
            self.names[event["peer_id"]] = event["name"]

    def rows(self, name_of: Callable[[str], str]) -> list[Json]:
        """Returns the events in words, the newest first."""
        return [
            {"time": event["time"], "level": level, "text": without_addresses(text)}
            for event in reversed(self._events)
            for level in ["warning" if event.get("silent") else _LEVELS[event["event"]]]
            if (text := _public_text(event, name_of))
        ]


def _public_text(event: Event, name_of: Callable[[str], str]) -> str | None:
    match event:
        case {"event": "joined"}:
            return "this node has started"
        case {"event": "applied", "name": name, "role": role}:
            return f"{name} asks to join as a {role}"
        case {"peer_id": str(peer)}:
            return describe(event | {"peer_id": name_of(peer)})
    return describe(event)


@dataclass(eq=False)
class Collector:
    """Reads the parts of a live node, without changing them, into a `Timeseries` and a `SwarmView`."""

    chain_sync: ChainSync
    membership: Membership
    poller: PeerTablePoller
    admission: AdmissionServer
    examples: ExampleStore
    samples: SampleLog
    folder: StateFolder
    events: EventLog
    entry_point: str | None

    def __post_init__(self) -> None:
        self.series = Timeseries(self.chain_sync.chain)
        self._feed = EventFeed()
        self._round_began = now()
        for event in EventReader(self.folder.events_file).new_events():
            self._feed.add(event)
        self.events.subscribe(self._on_event)

    async def collect(self) -> SwarmView:
        """Brings the peer table and the timeseries up to date, and returns a view of them."""
        if not self.admission.decide:  # the organiser's bootstrap has the whole table itself
            await self.poller.refresh()
        self.update_series()
        applicants = {each.peer: each for each in (*self.poller.applicants, *self.admission.applicants)}
        view = SwarmView(
            self.series,
            self.membership.me,
            self._peers(),
            applicants=[applicants[peer] for peer in sorted(applicants)],
            end_reason=self.chain_sync.end_reason,
            head_seconds=now() - self._round_began,
            past_names=self._feed.names,
            rejected=self.events.rejections,
            refusals=self.events.refusals,
            entry_point=self.entry_point,
            examples=self._examples(),
            groups=None if self.membership.own.role == "rollout" else tuple(self.samples.latest),
            is_restored=self.folder.is_restored,
        )
        return replace(view, events=self._feed.rows(view.name_of))

    def update_series(self) -> None:
        """Moves the timeseries to the node's head, with the scores that trainers have reported since."""
        statuses = (seen.status for seen in self._peers().values())
        scores = [status.evaluation for status in statuses if status.role == "trainer" and status.evaluation]
        self.series.follow(self._head, [*self.membership.scores.uncommitted(), *scores])

    @property
    def _head(self) -> CommitHeader:
        """The commit to show. After a restart, the history is on disk long before the model has caught up with it."""
        head, stored = self.chain_sync.head, self.chain_sync.stored
        return stored if stored.round > head.round + 1 else head

    def _examples(self) -> tuple[Example, ...] | None:
        if not self.admission.decide and not self.series.chain.orders.may_train(self.membership.me):
            return None
        if not (scores := self.series.scores):
            return ()
        latest = scores[max(scores)]
        return (self.examples.at(latest.commit) or latest).examples

    def _peers(self) -> dict[str, PeerView]:
        """Merges this node's peer table into the bootstrap's, and adds the node itself."""
        membership, table, peers = self.membership, self.membership.peer_table, self.poller.peers()
        for peer, record in table.records.items():
            age = now() - record.heard
            direct = PeerView(record.status.body, table.status_of(peer) is not None, record.vitals, age)
            listed = peers.get(peer, direct)
            status = max(direct.status, listed.status, key=lambda status: status.serial)
            is_online = (direct.online or listed.online) and not status.leaving
            age = age if listed.age_seconds is None else min(age, listed.age_seconds)
            delay = 0.0 if direct.online else listed.delay_seconds
            peers[peer] = PeerView(status, is_online, direct.vitals or listed.vitals, age, delay)
        for peer in self.series.chain.orders.banned & peers.keys():
            peers[peer] = replace(peers[peer], online=False)
        own = membership.own.model_copy(update={"activity": self.events.activity[:MAX_LABEL]})
        return peers | {membership.me: PeerView(own, True, membership.meter.vitals(), 0.0)}

    def _on_event(self, event: Event) -> None:
        self._feed.add(event)
        if is_new_round := event["event"] in ("synced", "mirrored"):
            self.series.follow(self._head)  # now, since counting credit later would read each commit from disk
        is_first_trainer = event.get("role") == "trainer" and len(self.membership.live("trainer")) == 1
        is_fresh_start = event.get("action") in ("resume", "rollback", "amend") or (
            event["event"] == "met" and is_first_trainer
        )
        if is_new_round or is_fresh_start:
            self._round_began = now()
