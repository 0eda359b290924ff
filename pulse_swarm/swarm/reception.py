"""Answering those who are not in the run yet, and those who ask who is."""

from collections.abc import Callable
from contextlib import suppress

from pulse_swarm.changes import Changes, now
from pulse_swarm.errors import RefusedError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.methods import (
    APPLY,
    CATCHING_UP,
    CENSUS,
    DESCRIBE,
    MAX_APPLICANTS,
    PRIVATE_RUN,
    Applicant,
    Application,
    Census,
    CensusRequest,
    Description,
    Heard,
    Nothing,
    Verdict,
)
from pulse_swarm.protocol.roster import LIVE_SECONDS, MAX_PEERS
from pulse_swarm.recent import Recent
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.best import BestRounds
from pulse_swarm.swarm.follower import Follower
from pulse_swarm.swarm.presence import Presence

ORDER_SECONDS = 5.0


class Reception:
    def __init__(
        self,
        folder: StateFolder,
        transport: Transport,
        presence: Presence,
        follower: Follower,
        best: BestRounds,
        changes: Changes,
    ) -> None:
        self.decide: Callable[[Application], Verdict] | None = None
        """Set on the organiser's bootstrap. Any other member passes applications on to the bootstraps."""
        self._transport = transport
        self._presence = presence
        self._follower = follower
        self._folder = folder
        self._best = best
        self._changes = changes
        self._applied = Recent[str, tuple[Applicant, float]](MAX_APPLICANTS)

    @property
    def applicants(self) -> tuple[Applicant, ...]:
        """They apply again and again for as long as they wait."""
        orders = self._follower.chain.orders
        lately = (applicant for applicant, when in self._applied.values() if now() - when < LIVE_SECONDS)
        return tuple(each for each in lately if each.peer not in orders.admitted and each.peer not in orders.banned)

    async def serve(self) -> None:
        await self._transport.serve(DESCRIBE, self._on_describe)
        await self._transport.serve(APPLY, self._on_application)
        await self._transport.serve(CENSUS, self._on_census)

    async def _on_census(self, _peer: str, request: CensusRequest) -> Census:
        """One of everybody is for a dashboard, which also wants vitals and applicants."""
        presence, sightings = self._presence, self._presence.roster.sightings
        if request.roles:
            listed = (sightings[peer] for peer in presence.live(*request.roles))
            return Census(peers=tuple(Heard(status=seen.status, seconds_ago=now() - seen.heard) for seen in listed))
        heard = [Heard(status=presence.status(), seconds_ago=0, vitals=presence.pulse.vitals())]
        heard += [Heard(status=s.status, seconds_ago=now() - s.heard, vitals=s.vitals) for s in sightings.values()]
        return Census(peers=tuple(heard[:MAX_PEERS]), applicants=self.applicants)

    async def _on_describe(self, peer: str, _request: Nothing) -> Description:
        """Even the manifest is private in a private run: it has the system prompt. To ask is no offence."""
        run, orders = self._follower.chain.run, self._follower.chain.orders
        if orders.is_private and self._transport.door.objection(peer, "members"):
            raise RefusedError(PRIVATE_RUN)
        self._best.update(self._follower.stored)
        return Description(
            run=run,
            head=self._follower.stored.id,
            snapshots=self._presence.own.snapshots,
            best=self._best.rounds,
            finality=self._follower.chain.finality,
            is_restored=self._folder.is_restored,
        )

    async def _on_application(self, caller: str, application: Application) -> Verdict:
        orders = self._follower.chain.orders
        if self._folder.is_restored:  # whatever it knows of this peer may be out of date
            raise RefusedError(CATCHING_UP)
        if application.peer in orders.banned:
            if caller == application.peer:
                self._transport.reject(caller, "an application from a peer that the organiser has banned")
            return Verdict(standing="banned")
        if orders.may_train(application.peer):
            return Verdict(standing="admitted")
        applicant = Applicant(peer=application.peer, role=application.role, name=application.name)
        self._applied[application.peer] = applicant, now()
        if self.decide:
            return self.decide(application)
        return await self._pass_on(application) if caller == application.peer else Verdict(standing="waiting")

    async def _pass_on(self, application: Application) -> Verdict:
        """An admission counts only once the order has got here."""

        def is_admitted() -> bool:
            return self._follower.chain.orders.may_train(application.peer)

        for bootstrap in list(self._presence.live("bootstrap")):
            with suppress(UnavailableError):
                verdict = await self._transport.call(bootstrap, APPLY, application)
                is_in = verdict.standing == "admitted" and await self._changes.until(is_admitted, ORDER_SECONDS)
                if is_in or verdict.standing == "wrong invite":
                    return verdict
        return Verdict(standing="waiting")
