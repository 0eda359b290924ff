"""Hearing of trainers and bootstraps: from the DHT, from peers that know more of them, and from the last start.

Any one of the three is enough. Rollout nodes are listed nowhere and do the dialling, so free identities flood nothing.
"""

import asyncio
from contextlib import suppress
from random import Random

from pulse_swarm.changes import Changes, now
from pulse_swarm.errors import UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.contacts import TRAINERS_PER_ROLLOUT
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.methods import CENSUS, CensusRequest
from pulse_swarm.protocol.roster import LIVE_SECONDS, Sighting
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.schema import Frozen
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.presence import Presence

LISTING_SECONDS = 20.0
MAX_REMEMBERED = 64

_LISTED: tuple[Role, ...] = ("bootstrap", "trainer")


class Acquaintances(Frozen):
    """The record `peers` of a state folder: the last status that was heard of each."""

    statuses: tuple[Signed[Status], ...]


class Discovery:
    def __init__(
        self, presence: Presence, transport: Transport, folder: StateFolder, changes: Changes, random: Random
    ) -> None:
        self._presence = presence
        self._transport = transport
        self._folder = folder
        self._changes = changes
        self._random = random
        remembered = folder.record("peers", Acquaintances)
        for status in remembered.statuses if remembered else ():
            presence.roster.sightings[status.author] = Sighting(status, now() - LIVE_SECONDS)
            presence.introduce(status.author, status.body.role, status.body.addresses)
            if status.body.evaluation and status.body.role == "trainer":
                presence.scores.add(status.body.evaluation)
        self._remembered = _gist(self._acquaintances())

    async def keep_listing(self) -> None:
        own = self._presence.own
        await self._changes.until(lambda: own.role == "bootstrap" or self._presence.live(*_LISTED))
        while True:
            if own.role in _LISTED:
                await self._transport.enlist(own.run, own.role)
            for role in _LISTED:
                for peer, addresses in (await self._transport.look_up(own.run, role)).items():
                    self._presence.introduce(peer, role, addresses)
            await asyncio.sleep(LISTING_SECONDS)

    async def keep_asking(self) -> None:
        while True:
            if informed := self.better_informed():
                with suppress(UnavailableError):
                    census = await self._transport.call(
                        self._random.choice(informed), CENSUS, CensusRequest(roles=_LISTED)
                    )
                    for status in (heard.status for heard in census.peers):
                        if status.body.run == self._presence.own.run:
                            self._presence.introduce(status.author, status.body.role, status.body.addresses)
            self.remember()
            await asyncio.sleep(self._presence.heartbeat_seconds)

    def better_informed(self) -> list[str]:
        """The peers that are in touch with more trainers than this node, if it wants more."""
        role, known = self._presence.own.role, len(self._presence.live("trainer"))
        if role == "rollout" and known >= TRAINERS_PER_ROLLOUT:
            return []
        known += role == "trainer"
        return [peer for peer, status in self._presence.live(*_LISTED).items() if status.trainers > known]

    def remember(self) -> None:
        statuses = self._acquaintances()
        if _gist(statuses) != self._remembered:
            self._folder.set_record("peers", Acquaintances(statuses=statuses))
            self._remembered = _gist(statuses)

    def _acquaintances(self) -> tuple[Signed[Status], ...]:
        """The live ones come first, in an order that does not change with every heartbeat."""
        roster = self._presence.roster
        listed = [(peer, seen) for peer, seen in roster.sightings.items() if seen.standing in _LISTED]
        listed.sort(key=lambda entry: (0, 0.0) if roster.status_of(entry[0]) else (1, -entry[1].heard))
        return tuple(seen.status for _, seen in listed[:MAX_REMEMBERED])


def _gist(statuses: tuple[Signed[Status], ...]) -> object:
    return {status.author: status.body.addresses for status in statuses}
