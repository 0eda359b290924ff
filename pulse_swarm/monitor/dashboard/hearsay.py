"""A node meets only some of the swarm, and learns of the rest from a bootstrap, which everybody greets."""

from contextlib import suppress
from math import inf
from typing import NoReturn

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import UnavailableError
from pulse_swarm.monitor.dashboard.scene import Seen
from pulse_swarm.protocol.methods import PEER_LIST, Applicant, ListedPeer, PeerList, PeerListRequest
from pulse_swarm.protocol.peer_table import silence_allowed
from pulse_swarm.swarm.member import Member

# A census has 2 kB for each peer. It is taken only while somebody looks, and in a large swarm less often.
MIN_PAUSE_SECONDS = 1.0
PEERS_PER_SECOND = 50
PATIENCE_SECONDS = 1.0


class Hearsay:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._silence = silence_allowed(member.settings.swarm)
        self._census = PeerList(peers=())
        self._asked = self._answered = -inf
        self._is_wanted = False
        self._changes = Condition()

    @property
    def applicants(self) -> tuple[Applicant, ...]:
        return self._census.applicants if self._is_current else ()

    def peers(self) -> dict[str, Seen]:
        run, is_current, delay = self._member.run.id, self._is_current, now() - self._answered

        def seen(heard: ListedPeer) -> Seen:
            if not is_current:
                return Seen(heard.status.body, online=False)
            is_there = heard.seconds_ago < self._silence and not heard.status.body.leaving
            return Seen(heard.status.body, is_there, heard.vitals, heard.seconds_ago + delay, delay)

        return {heard.status.author: seen(heard) for heard in self._census.peers if heard.status.body.run == run}

    async def freshen(self) -> None:
        """Only the first to look after a lull has to wait."""
        if now() - self._asked >= self._pause and self._member.membership.live("bootstrap"):
            self._is_wanted, before = True, self._answered
            self._changes.notify()
            if now() - self._asked >= self._pause + PATIENCE_SECONDS:
                await self._changes.until(lambda: self._answered > before, PATIENCE_SECONDS)

    async def keep_asking(self) -> NoReturn:
        while True:
            await self._changes.until(lambda: self._is_wanted)
            self._asked = now()
            for bootstrap in sorted(self._member.membership.live("bootstrap"), key=self._is_second):
                with suppress(UnavailableError):
                    self._census = await self._member.transport.call(bootstrap, PEER_LIST, PeerListRequest())
                    self._answered = now()
                    break
            self._is_wanted = False
            self._changes.notify()

    @property
    def _pause(self) -> float:
        return max(MIN_PAUSE_SECONDS, len(self._census.peers) / PEERS_PER_SECOND)

    @property
    def _is_current(self) -> bool:
        return now() - self._answered < self._pause + self._silence

    def _is_second(self, bootstrap: str) -> bool:
        """The organiser's admits itself before anybody else, and hears of all applicants."""
        return [order.body.peer for order in self._member.chain.orders.log[:1]] != [bootstrap]
