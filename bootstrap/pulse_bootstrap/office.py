"""The organiser's bootstrap: it sends out the orders that appear in its folder, and admits those with the invite."""

import asyncio
from typing import NoReturn

from pulse_swarm.changes import now
from pulse_swarm.protocol.limits import Rates
from pulse_swarm.protocol.methods import Application, Verdict
from pulse_swarm.protocol.orders import MAX_ORDERS
from pulse_swarm.protocol.roster import MAX_PEERS
from pulse_swarm.recent import Recent
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.organiser import Organiser

LOOK_SECONDS = 0.25
APPLICANTS_SHOWN_PER_SECOND = 1
# Whoever has the invite can use it for any number of identities, which must leave room for the ban that ends it.
MAX_ORDERS_BY_INVITE = MAX_ORDERS // 2


class Office:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._organiser = Organiser(member.folder)
        self._shown = Recent[str, None](MAX_PEERS)
        self._rates = Rates()
        member.reception.decide = self._decide
        if not member.chain.orders.may_train(me := member.profile.identity.peer_id):
            self._admit(me)

    @property
    def invite(self) -> str | None:
        orders = self._member.chain.orders
        return None if orders.is_open else self._organiser.invite(orders)

    async def keep_looking(self) -> NoReturn:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            self._look()

    def _look(self) -> None:
        member = self._member
        if new := member.folder.orders(member.run, besides=member.chain.orders.log):
            member.obedience.take(new)

    def _decide(self, application: Application) -> Verdict:
        self._look()
        orders, peer = self._member.chain.orders, application.peer
        is_invited = application.proof is not None and self._organiser.is_invited(orders, peer, application.proof)
        if is_invited and peer not in orders.banned and len(orders.log) < MAX_ORDERS_BY_INVITE:
            self._admit(peer)
            return Verdict(standing="admitted")
        if peer not in self._shown and self._rates.allows(None, APPLICANTS_SHOWN_PER_SECOND, now()):
            self._shown[peer] = None
            name, role, folder = application.name, application.role, str(self._member.folder.path)
            self._member.events.emit("applied", peer_id=peer, name=name, role=role, state_dir=folder)
        return Verdict(standing="wrong invite" if application.proof and not is_invited else "waiting")

    def _admit(self, peer: str) -> None:
        self._member.obedience.take([self._organiser.give(self._member.chain.orders, "admit", peer)])
