"""Gathering the scene from a live member."""

from dataclasses import replace

from pulse_swarm.condition import now
from pulse_swarm.monitor.dashboard.chronicle import Chronicle
from pulse_swarm.monitor.dashboard.hearsay import Hearsay
from pulse_swarm.monitor.dashboard.news import News
from pulse_swarm.monitor.dashboard.scene import Scene, Seen
from pulse_swarm.monitor.events import Event, EventReader
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.protocol.messages import Example
from pulse_swarm.swarm.member import Member


class Collector:
    def __init__(self, member: Member, entry_point: PeerAddress | None) -> None:
        self._member = member
        self._entry_point = str(entry_point) if entry_point else None
        self._chronicle = Chronicle(member.chain)
        self._hearsay = Hearsay(member)
        self._news = News()
        self._moved = now()
        for event in EventReader(member.folder.events_file).new_events():
            self._news.note(event)
        member.events.subscribe(self._note)
        member.spawn(self._hearsay.keep_asking())

    async def look(self) -> Scene:
        member, chain_sync = self._member, self._member.chain_sync
        if not member.admission.decide:  # the organiser's bootstrap knows it all first hand
            await self._hearsay.freshen()
        peers = self._peers()
        chain_sync.credits.follow(self.chronicle(peers).head)
        applicants = {each.peer: each for each in (*self._hearsay.applicants, *member.admission.applicants)}
        scene = Scene(
            self._chronicle,
            chain_sync.credits,
            member.membership.me,
            peers,
            applicants=[applicants[peer] for peer in sorted(applicants)],
            ending=chain_sync.ending,
            head_seconds=now() - self._moved,
            old_names=self._news.names,
            rejected=member.events.rejections,
            refusals=member.events.refusals,
            entry_point=self._entry_point,
            examples=self._examples(),
            is_restored=member.folder.is_restored,
        )
        return replace(scene, news=self._news.items(scene.name_of))

    def chronicle(self, peers: dict[str, Seen] | None = None) -> Chronicle:
        """After a restart the history is on disk long before the model has been brought there."""
        chain_sync, statuses = self._member.chain_sync, (seen.status for seen in (peers or self._peers()).values())
        head = chain_sync.stored if chain_sync.stored.round > chain_sync.head.round + 1 else chain_sync.head
        scores = [status.evaluation for status in statuses if status.role == "trainer" and status.evaluation]
        self._chronicle.follow(head, [*self._member.membership.scores.uncommitted(), *scores])
        return self._chronicle

    def _examples(self) -> tuple[Example, ...] | None:
        member, scores = self._member, self._chronicle.scores
        if not member.admission.decide and not member.chain.orders.may_train(member.membership.me):
            return None
        if not scores:
            return ()
        latest = scores[max(scores)]
        return heard.examples if (heard := member.examples.at(latest.commit)) else latest.examples

    def _peers(self) -> dict[str, Seen]:
        membership, peers = self._member.membership, self._hearsay.peers()
        for peer, sighting in membership.peer_table.records.items():
            age = now() - sighting.heard
            met = Seen(sighting.status.body, membership.peer_table.status_of(peer) is not None, sighting.vitals, age)
            told = peers.get(peer, met)
            status = max(met.status, told.status, key=lambda status: status.serial)
            is_online = (met.online or told.online) and not status.leaving
            age = age if told.age_seconds is None else min(age, told.age_seconds)
            delay = 0.0 if met.online else told.delay_seconds
            peers[peer] = Seen(status, is_online, met.vitals or told.vitals, age, delay)
        for peer in self._member.chain.orders.banned & peers.keys():
            peers[peer] = replace(peers[peer], online=False)
        return peers | {membership.me: Seen(membership.status().body, True, membership.meter.vitals(), 0.0)}

    def _note(self, event: Event) -> None:
        self._news.note(event)
        is_first_trainer = event.get("role") == "trainer" and len(self._member.membership.live("trainer")) == 1
        is_fresh_start = event.get("action") in ("resume", "rollback") or (event["event"] == "met" and is_first_trainer)
        if event["event"] in ("synced", "mirrored") or is_fresh_start:
            self._moved = now()
