"""Getting into a run: learning which it is from an entry point, and waiting for the organiser's approval."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from cachetools import FIFOCache

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import BannedError, RefusedError, UnavailableError, UserError, WrongPeerError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.messages import Manifest
from pulse_swarm.protocol.methods import (
    APPLY,
    CATCHING_UP,
    DESCRIBE,
    MAX_APPLICANTS,
    PEER_LIST,
    PRIVATE_RUN,
    Applicant,
    Application,
    Description,
    ListedPeer,
    Method,
    Nothing,
    PeerList,
    PeerListRequest,
    Reply,
    Request,
    Verdict,
)
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.protocol.peer_table import LIVE_SECONDS, MAX_PEERS
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.admin import proof_of
from pulse_swarm.swarm.best_rounds import BestRounds
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.fetching import RETRY_SECONDS
from pulse_swarm.swarm.membership import Membership, Profile


class Handshake:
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
        orders, profile = OrderLog(run, self._folder.orders(run)), self._profile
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


ORDER_SECONDS = 5.0


class AdmissionServer:
    def __init__(
        self,
        folder: StateFolder,
        transport: Transport,
        membership: Membership,
        chain_sync: ChainSync,
        best: BestRounds,
        changes: Condition,
    ) -> None:
        self.decide: Callable[[Application], Verdict] | None = None
        """Set on the organiser's bootstrap. Any other member passes applications on to the bootstraps."""
        self._transport = transport
        self._membership = membership
        self._chain_sync = chain_sync
        self._folder = folder
        self._best = best
        self._changes = changes
        self._applied = FIFOCache[str, tuple[Applicant, float]](MAX_APPLICANTS)

    @property
    def applicants(self) -> tuple[Applicant, ...]:
        """They apply again and again for as long as they wait."""
        orders = self._chain_sync.chain.orders
        lately = (applicant for applicant, when in self._applied.values() if now() - when < LIVE_SECONDS)
        return tuple(each for each in lately if each.peer not in orders.admitted and each.peer not in orders.banned)

    async def serve(self) -> None:
        await self._transport.serve(DESCRIBE, self._on_describe)
        await self._transport.serve(APPLY, self._on_application)
        await self._transport.serve(PEER_LIST, self._on_census)

    async def _on_census(self, _peer: str, request: PeerListRequest) -> PeerList:
        """One of everybody is for a dashboard, which also wants vitals and applicants."""
        membership, records = self._membership, self._membership.peer_table.records
        if request.roles:
            listed = (records[peer] for peer in membership.live(*request.roles))
            return PeerList(
                peers=tuple(ListedPeer(status=seen.status, seconds_ago=now() - seen.heard) for seen in listed)
            )
        heard = [ListedPeer(status=membership.status(), seconds_ago=0, vitals=membership.meter.vitals())]
        heard += [ListedPeer(status=s.status, seconds_ago=now() - s.heard, vitals=s.vitals) for s in records.values()]
        return PeerList(peers=tuple(heard[:MAX_PEERS]), applicants=self.applicants)

    async def _on_describe(self, peer: str, _request: Nothing) -> Description:
        """Even the manifest is private in a private run: it has the system prompt. To ask is no offence."""
        run, orders = self._chain_sync.chain.run, self._chain_sync.chain.orders
        if orders.is_private and self._transport.access.objection(peer, "members"):
            raise RefusedError(PRIVATE_RUN)
        self._best.update(self._chain_sync.stored)
        return Description(
            run=run,
            head=self._chain_sync.stored.id,
            snapshots=self._membership.own.snapshots,
            best=self._best.rounds,
            finality=self._chain_sync.chain.finality,
            is_restored=self._folder.is_restored,
        )

    async def _on_application(self, caller: str, application: Application) -> Verdict:
        orders = self._chain_sync.chain.orders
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
            return self._chain_sync.chain.orders.may_train(application.peer)

        for bootstrap in list(self._membership.live("bootstrap")):
            with suppress(UnavailableError):
                verdict = await self._transport.call(bootstrap, APPLY, application)
                is_in = verdict.standing == "admitted" and await self._changes.until(is_admitted, ORDER_SECONDS)
                if is_in or verdict.standing == "wrong invite":
                    return verdict
        return Verdict(standing="waiting")
