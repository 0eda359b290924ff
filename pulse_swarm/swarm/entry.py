"""Getting into a run: learning which it is from an entry point, and waiting for the organiser's approval."""

import asyncio
from collections.abc import Callable, Sequence

from pulse_swarm.errors import BannedError, UnavailableError, UserError, WrongPeerError
from pulse_swarm.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.methods import (
    APPLY,
    CATCHING_UP,
    DESCRIBE,
    PRIVATE_RUN,
    Application,
    Method,
    Nothing,
    Reply,
    Request,
)
from pulse_swarm.protocol.orders import Orders
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.fetching import RETRY_SECONDS
from pulse_swarm.swarm.organiser import proof_of
from pulse_swarm.swarm.presence import Profile


class Entry:
    """libp2p proves that an entry point owns the id in its address, so the first to answer is believed."""

    def __init__(
        self, profile: Profile, entry_points: Sequence[str], transport: Transport, folder: StateFolder, events: EventLog
    ) -> None:
        self._profile = profile
        self._me = profile.identity.peer_id
        self._entry_points = entry_points
        self._transport = transport
        self._folder = folder
        self._events = events
        self._standing: str | None = None

    async def gain(self, on_run: Callable[[Manifest], None]) -> Signed[Manifest]:
        """It needs no entry point if the folder knows the run, and that this node is welcome.

        `on_run` is called as soon as the run is known, which is before any wait for approval unless it is private.
        """
        while not (run := self._folder.run()):
            await self._knock()
            if not self._folder.run():
                await asyncio.sleep(RETRY_SECONDS)
        on_run(run.body)
        while self._standing != "admitted" and self._needs_approval(run):
            await self._apply()
            if self._standing != "admitted":
                await asyncio.sleep(RETRY_SECONDS)
        return run

    async def _knock(self) -> None:
        """Pins the entry points' run, or says what the node waits for."""
        try:
            description = await self._ask(DESCRIBE, Nothing())
            if description.is_restored:  # a newcomer would begin another history, from the backup's round
                raise UnavailableError(CATCHING_UP)
            self._folder.pin(description.run)
        except UnavailableError as error:
            if str(error) == PRIVATE_RUN:
                await self._apply()
            else:
                self._events.waiting(f"the bootstrap: {error}")

    async def knock_again(self, run: Signed[Manifest]) -> None:
        """The entry points may have another run by now, or have lost an admission that had not spread yet."""
        await (self._apply() if self._needs_approval(run) else self._knock())

    def _needs_approval(self, run: Signed[Manifest]) -> bool:
        """A second bootstrap can do without, but is relied on only with it. So one with an invite uses it."""
        if not self._entry_points:
            return False
        orders, profile = Orders(run, self._folder.orders(run)), self._profile
        role = "trainer" if profile.role == "bootstrap" and profile.invite else profile.role
        return orders.objection_to(self._me, role) is not None

    async def _apply(self) -> None:
        profile, me = self._profile, self._me
        proof = proof_of(profile.invite, me) if profile.invite else None
        try:
            verdict = await self._ask(APPLY, Application(peer=me, role=profile.role, name=profile.name, proof=proof))
        except UnavailableError as error:
            self._events.waiting(f"the bootstrap: {error}")
            return
        if verdict.standing == "banned":
            raise BannedError
        if verdict.standing == "wrong invite" != self._standing:
            self._events.warn("the invite is mistyped, of another run, or was replaced after a ban")
        if verdict.standing != "admitted":
            if self._standing in (None, "admitted"):
                self._events.emit("applying", peer_id=me)
            self._events.waiting(f"the organiser's approval: pulse-swarm admit {me}")
        self._standing = verdict.standing

    async def _ask(self, method: Method[Request, Reply], request: Request) -> Reply:
        calls = [asyncio.create_task(self._transport.call(entry, method, request)) for entry in self._entry_points]
        problems: list[UnavailableError] = []
        try:
            for call in asyncio.as_completed(calls):
                try:
                    return await call
                except UnavailableError as error:
                    if str(error) == PRIVATE_RUN:  # which the others would only repeat
                        raise
                    problems.append(error)
        finally:
            for task in calls:
                task.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        if problems and all(isinstance(problem, WrongPeerError) for problem in problems):
            raise UserError(
                f"{problems[0]}. Copy the address that pulse-bootstrap prints now: a new state folder has a new id."
            )
        raise UnavailableError("; ".join(sorted(map(str, problems))))
