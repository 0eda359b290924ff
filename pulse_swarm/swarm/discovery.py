"""Hearing of trainers and bootstraps: from the DHT, from peers that know more of them, and from the last start.

Any one of the three is enough. Rollout nodes are listed nowhere and do the dialling, so free identities flood nothing.
"""

import asyncio
from contextlib import suppress
from random import Random

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.gossip import TRAINERS_PER_ROLLOUT
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.methods import PEER_LIST, PeerListRequest
from pulse_swarm.protocol.peer_table import LIVE_SECONDS, PeerRecord
from pulse_swarm.protocol.wire import Signable, Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.membership import Membership

LISTING_SECONDS = 20.0
MAX_REMEMBERED = 64

_LISTED: tuple[Role, ...] = ("bootstrap", "trainer")


class KnownPeers(Signable):
    """The record `peers` of a state folder: the last status that was heard of each."""

    TAG = "KnownPeers"
    statuses: tuple[Signed[Status], ...]


class Discovery:
    def __init__(
        self, membership: Membership, transport: Transport, folder: StateFolder, changes: Condition, random: Random
    ) -> None:
        self._membership = membership
        self._transport = transport
        self._folder = folder
        self._changes = changes
        self._random = random
        remembered = folder.record("peers", KnownPeers)
        for status in remembered.statuses if remembered else ():
            membership.peer_table.records[status.author] = PeerRecord(status, now() - LIVE_SECONDS)
            membership.introduce(status.author, status.body.role, status.body.addresses)
            if status.body.evaluation and status.body.role == "trainer":
                membership.scores.add(status.body.evaluation)
        self._remembered = _gist(self._acquaintances())

    async def keep_listing(self) -> None:
        own = self._membership.own
        await self._changes.until(lambda: own.role == "bootstrap" or self._membership.live(*_LISTED))
        while True:
            if own.role in _LISTED:
                await self._transport.enlist(own.run, own.role)
            for role in _LISTED:
                for peer, addresses in (await self._transport.look_up(own.run, role)).items():
                    self._membership.introduce(peer, role, addresses)
            await asyncio.sleep(LISTING_SECONDS)

    async def keep_asking(self) -> None:
        while True:
            if informed := self.better_informed():
                with suppress(UnavailableError):
                    census = await self._transport.call(
                        self._random.choice(informed), PEER_LIST, PeerListRequest(roles=_LISTED)
                    )
                    for status in (heard.status for heard in census.peers):
                        if status.body.run == self._membership.own.run:
                            self._membership.introduce(status.author, status.body.role, status.body.addresses)
            self.remember()
            await asyncio.sleep(self._membership.heartbeat_seconds)

    def better_informed(self) -> list[str]:
        """The peers that are in touch with more trainers than this node, if it wants more."""
        role, known = self._membership.own.role, len(self._membership.live("trainer"))
        if role == "rollout" and known >= TRAINERS_PER_ROLLOUT:
            return []
        known += role == "trainer"
        return [peer for peer, status in self._membership.live(*_LISTED).items() if status.trainers > known]

    def remember(self) -> None:
        statuses = self._acquaintances()
        if _gist(statuses) != self._remembered:
            self._folder.set_record("peers", KnownPeers(statuses=statuses))
            self._remembered = _gist(statuses)

    def _acquaintances(self) -> tuple[Signed[Status], ...]:
        """The live ones come first, in an order that does not change with every heartbeat."""
        peer_table = self._membership.peer_table
        listed = [(peer, seen) for peer, seen in peer_table.records.items() if seen.standing in _LISTED]
        listed.sort(key=lambda entry: (0, 0.0) if peer_table.status_of(entry[0]) else (1, -entry[1].heard))
        return tuple(seen.status for _, seen in listed[:MAX_REMEMBERED])


def _gist(statuses: tuple[Signed[Status], ...]) -> object:
    return {status.author: status.body.addresses for status in statuses}
