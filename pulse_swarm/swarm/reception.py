"""Answering those who are not in the run yet."""

from collections.abc import Callable
from contextlib import suppress

from pulse_swarm.changes import Changes
from pulse_swarm.errors import RefusedError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.methods import APPLY, DESCRIBE, PRIVATE_RUN, Application, Description, Nothing, Verdict
from pulse_swarm.swarm.archive import Archive
from pulse_swarm.swarm.follower import Follower
from pulse_swarm.swarm.presence import Presence

ORDER_SECONDS = 5.0


class Reception:
    def __init__(
        self, transport: Transport, presence: Presence, follower: Follower, archive: Archive, changes: Changes
    ) -> None:
        self.decide: Callable[[Application], Verdict] | None = None
        """Set on the organiser's bootstrap. Any other member passes applications on to the bootstraps."""
        self._transport = transport
        self._presence = presence
        self._follower = follower
        self._archive = archive
        self._changes = changes

    async def serve(self) -> None:
        await self._transport.serve(DESCRIBE, self._on_describe)
        await self._transport.serve(APPLY, self._on_application)

    async def _on_describe(self, peer: str, _request: Nothing) -> Description:
        """Even the manifest is private in a private run: it has the system prompt. To ask is no offence."""
        run, orders = self._follower.chain.run, self._follower.chain.orders
        if orders.is_private and self._transport.door.objection(peer, "members"):
            raise RefusedError(PRIVATE_RUN)
        snapshots = self._presence.own.snapshots
        return Description(run=run, head=self._follower.stored.id, snapshots=snapshots, best=self._archive.best)

    async def _on_application(self, caller: str, application: Application) -> Verdict:
        orders = self._follower.chain.orders
        if application.peer in orders.banned:
            if caller == application.peer:
                self._transport.reject(caller, "an application from a peer that the organiser has banned")
            return Verdict(standing="banned")
        if orders.may_train(application.peer):
            return Verdict(standing="admitted")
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
