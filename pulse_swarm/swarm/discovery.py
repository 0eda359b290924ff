"""Discovery of trainers and bootstraps: from the DHT, from other peers' peer lists, and from the last start.

Any one of the three is enough. Rollout nodes are listed nowhere and do the dialling, so free identities flood nothing.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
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

ADVERTISE_SECONDS = 20.0
MAX_REMEMBERED = 64

_LISTED: tuple[Role, ...] = ("bootstrap", "trainer")


class KnownPeers(Signable):
    """The record `peers` of a state folder: the last status of each known peer."""

    TAG = "Acquaintances"
    statuses: tuple[Signed[Status], ...]


@dataclass(eq=False)
class Discovery:
    """Finds peers for `Membership` to contact, and saves them for the next start."""

    membership: Membership
    transport: Transport
    folder: StateFolder
    changes: Condition
    random: Random

    def __post_init__(self) -> None:
        remembered = self.folder.record("peers", KnownPeers)
        for status in remembered.statuses if remembered else ():
            self.membership.peer_table.records[status.author] = PeerRecord(status, now() - LIVE_SECONDS)
            self.membership.add_contact(status.author, status.body.role, status.body.addresses)
            if status.body.evaluation and status.body.role == "trainer":
                self.membership.scores.add(status.body.evaluation)
        self._remembered = _addresses(self._known_peers())

    async def keep_advertising(self) -> None:
        own = self.membership.own
        await self.changes.until(lambda: own.role == "bootstrap" or self.membership.live(*_LISTED))
        while True:
            if own.role in _LISTED:
                await self.transport.advertise(own.run, own.role)
            for role in _LISTED:
                for peer, addresses in (await self.transport.look_up(own.run, role)).items():
                    self.membership.add_contact(peer, role, addresses)
            await asyncio.sleep(ADVERTISE_SECONDS)

    async def keep_asking(self) -> None:
        while True:
            if informed := self._better_informed():
                with suppress(UnavailableError):
                    peer = self.random.choice(informed)
                    reply = await self.transport.call(peer, PEER_LIST, PeerListRequest(roles=_LISTED))
                    for status in (listed.status for listed in reply.peers):
                        if status.body.run == self.membership.own.run:
                            self.membership.add_contact(status.author, status.body.role, status.body.addresses)
            self.save()
            await asyncio.sleep(self.membership.heartbeat_seconds)

    def _better_informed(self) -> list[str]:
        """Returns the peers that know more live trainers than this node, if it wants more."""
        role, known = self.membership.own.role, len(self.membership.live("trainer"))
        if role == "rollout" and known >= TRAINERS_PER_ROLLOUT:
            return []
        known += role == "trainer"
        return [peer for peer, status in self.membership.live(*_LISTED).items() if status.trainers > known]

    def save(self) -> None:
        statuses = self._known_peers()
        if _addresses(statuses) != self._remembered:
            self.folder.set_record("peers", KnownPeers(statuses=statuses))
            self._remembered = _addresses(statuses)

    def _known_peers(self) -> tuple[Signed[Status], ...]:
        """Returns the statuses to save, the live ones first, sorted so that a heartbeat does not reorder them."""
        peer_table = self.membership.peer_table
        listed = [(peer, record) for peer, record in peer_table.records.items() if record.standing in _LISTED]
        listed.sort(key=lambda entry: (0, 0.0) if peer_table.status_of(entry[0]) else (1, -entry[1].heard))
        return tuple(record.status for _, record in listed[:MAX_REMEMBERED])


def _addresses(statuses: tuple[Signed[Status], ...]) -> object:
    return {status.author: status.body.addresses for status in statuses}
