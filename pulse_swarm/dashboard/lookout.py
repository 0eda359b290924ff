"""Gathering the scene from a live member."""

from dataclasses import replace

from pulse_swarm.changes import now
from pulse_swarm.dashboard.chronicle import Chronicle
from pulse_swarm.dashboard.hearsay import Hearsay
from pulse_swarm.dashboard.news import News
from pulse_swarm.dashboard.scene import Scene, Seen
from pulse_swarm.events import Event, EventReader
from pulse_swarm.net.address import PeerAddress
from pulse_swarm.protocol.messages import Example
from pulse_swarm.swarm.member import Member


class Lookout:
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
        member, follower = self._member, self._member.follower
        if not member.reception.decide:  # the organiser's bootstrap knows it all first hand
            await self._hearsay.freshen()
        peers = self._peers()
        follower.accounts.follow(self.chronicle(peers).head)
        applicants = {each.peer: each for each in (*self._hearsay.applicants, *member.reception.applicants)}
        scene = Scene(
            self._chronicle,
            follower.accounts,
            member.presence.me,
            peers,
            applicants=[applicants[peer] for peer in sorted(applicants)],
            ending=follower.ending,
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
        follower, statuses = self._member.follower, (seen.status for seen in (peers or self._peers()).values())
        head = follower.stored if follower.stored.round > follower.head.round + 1 else follower.head
        scores = [status.evaluation for status in statuses if status.role == "trainer" and status.evaluation]
        self._chronicle.follow(head, [*self._member.presence.scores.uncommitted(), *scores])
        return self._chronicle

    def _examples(self) -> tuple[Example, ...] | None:
        member, scores = self._member, self._chronicle.scores
        if not member.reception.decide and not member.chain.orders.may_train(member.presence.me):
            return None
        if not scores:
            return ()
        latest = scores[max(scores)]
        return heard.examples if (heard := member.examples.at(latest.commit)) else latest.examples

    def _peers(self) -> dict[str, Seen]:
        presence, peers = self._member.presence, self._hearsay.peers()
        for peer, sighting in presence.roster.sightings.items():
            age = now() - sighting.heard
            met = Seen(sighting.status.body, presence.roster.status_of(peer) is not None, sighting.vitals, age)
            told = peers.get(peer, met)
            status = max(met.status, told.status, key=lambda status: status.serial)
            is_online = (met.online or told.online) and not status.leaving
            age = age if told.age_seconds is None else min(age, told.age_seconds)
            delay = 0.0 if met.online else told.delay_seconds
            peers[peer] = Seen(status, is_online, met.vitals or told.vitals, age, delay)
        for peer in self._member.chain.orders.banned & peers.keys():
            peers[peer] = replace(peers[peer], online=False)
        return peers | {presence.me: Seen(presence.status().body, True, presence.pulse.vitals(), 0.0)}

    def _note(self, event: Event) -> None:
        self._news.note(event)
        is_first_trainer = event.get("role") == "trainer" and len(self._member.presence.live("trainer")) == 1
        is_fresh_start = event.get("action") in ("resume", "rollback") or (event["event"] == "met" and is_first_trainer)
        if event["event"] in ("synced", "mirrored") or is_fresh_start:
            self._moved = now()
