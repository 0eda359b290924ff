"""Admission to a run: the joining node's handshake, and the server that every member runs to answer it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cachetools import FIFOCache

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import BannedError, RefusedError, UnavailableError, UserError, WrongPeerError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Order
from pulse_swarm.protocol.methods import (
    APPLY,
    CATCHING_UP,
    DESCRIBE,
    MAX_APPLICANTS,
    MAX_SCORES_DESCRIBED,
    NOT_ADMITTED,
    PATCHES,
    PEER_LIST,
    PRIVATE_RUN,
    READ_AS,
    Applicant,
    Application,
    Description,
    ListedPeer,
    Method,
    Nothing,
    Patches,
    PatchesRequest,
    PeerList,
    PeerListRequest,
    ReaderRequest,
    Reply,
    Request,
    Verdict,
)
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.protocol.peer_table import LIVE_SECONDS, MAX_PEERS
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.retry import retry
from pulse_swarm.schema import MAX_LABEL
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import kept_rounds, stored_patches
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.admin import proof_of
from pulse_swarm.swarm.best_rounds import BestRounds
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.membership import Membership, Profile

ORDER_SECONDS = 5.0  # for an admission's order to arrive from the bootstrap that granted it

OnRun = Callable[[Manifest, Transport], Awaitable[None]]
IsInvited = Callable[[OrderLog, str, str], bool]
"""Checks a peer's proof of the invite."""


@dataclass(eq=False)
class Handshake:
    """Learns the run from the first entry point to answer, whose id libp2p proves, and applies for admission."""

    profile: Profile
    entry_points: Sequence[str]
    transport: Transport
    folder: StateFolder
    events: EventLog
    _standing: str | None = None
    _amendments: Sequence[Signed[Order]] = ()

    async def complete(self, on_run: OnRun | None) -> Signed[Manifest]:
        """Returns the run once this node may join it. If the folder shows that already, no entry point is asked.

        `on_run` is called as soon as the run is known, which is before any wait for approval unless it is private.
        """
        run = self.folder.run() or await retry(self._fetch_run)
        if on_run:
            await on_run(OrderLog(run, self.folder.orders(run)).merged(self._amendments).manifest, self.transport)
        if self._standing != "admitted" and self._needs_approval(run):
            await retry(self._apply)
        return run

    async def repeat(self, run: Signed[Manifest]) -> None:
        """Asks once more: the entry points may have another run by now, or have lost an admission before it spread."""
        with suppress(UnavailableError):
            await (self._apply() if self._needs_approval(run) else self._fetch_run())

    async def _fetch_run(self) -> Signed[Manifest]:
        """Pins the entry points' run in the state folder, or reports the wait and raises `UnavailableError`."""
        try:
            description = await self._ask(DESCRIBE, Nothing())
            if description.is_restored:  # a newcomer would begin another history, from the backup's round
                raise UnavailableError(CATCHING_UP)
        except UnavailableError as error:
            if str(error) == PRIVATE_RUN:
                await self._apply()
            else:
                self.events.waiting(f"the bootstrap: {error}")
            raise
        self.folder.pin(description.run)
        self._amendments = [description.amendment] if description.amendment else []
        return description.run

    def _needs_approval(self, run: Signed[Manifest]) -> bool:
        """Returns whether to apply. A second bootstrap is relied on only if admitted, so one with an invite applies."""
        if not self.entry_points:
            return False
        orders, profile = OrderLog(run, self.folder.orders(run)), self.profile
        role = "trainer" if profile.role == "bootstrap" and profile.invite else profile.role
        return orders.deny_reason(profile.identity.peer_id, role) is not None

    async def _apply(self) -> None:
        """Applies for admission once. Raises `UnavailableError` unless it is granted."""
        profile, me = self.profile, self.profile.identity.peer_id
        proof = proof_of(profile.invite, me) if profile.invite else None
        try:
            verdict = await self._ask(APPLY, Application(peer=me, role=profile.role, name=profile.name, proof=proof))
        except UnavailableError as error:
            self.events.waiting(f"the bootstrap: {error}")
            raise
        if verdict.standing == "banned":
            raise BannedError
        if verdict.standing == "wrong invite" != self._standing:
            self.events.warn("the invite is mistyped, of another run, or was replaced after a ban")
        before, self._standing = self._standing, verdict.standing
        if verdict.standing != "admitted":
            if before in (None, "admitted"):
                self.events.emit("applying", peer_id=me)
            self.events.waiting(f"the organiser's approval: pulse-swarm admit {me}")
            raise RefusedError(verdict.standing)

    async def _ask(self, method: Method[Request, Reply], request: Request) -> Reply:
        calls = [asyncio.create_task(self.transport.call(entry, method, request)) for entry in self.entry_points]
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


@dataclass(eq=False)
class AdmissionServer:
    """Answers handshakes, and questions about the run and its peers. It forwards applications, or has a handler."""

    folder: StateFolder
    transport: Transport
    access: RunAccessPolicy
    membership: Membership
    chain_sync: ChainSync
    best: BestRounds
    changes: Condition

    def __post_init__(self) -> None:
        self.decide: Callable[[Application], Verdict] | None = None
        self._is_invited: IsInvited = lambda *_: False
        self._applied = FIFOCache[str, tuple[Applicant, float]](MAX_APPLICANTS)

    @property
    def applicants(self) -> tuple[Applicant, ...]:
        """The peers that wait for admission, and so keep applying."""
        orders = self.chain_sync.chain.orders
        recent = (applicant for applicant, when in self._applied.values() if now() - when < LIVE_SECONDS)
        return tuple(each for each in recent if each.peer not in orders.admitted and each.peer not in orders.banned)

    def decide_with(self, handler: Callable[[Application], Verdict], is_invited: IsInvited) -> None:
        """Answers applications with `handler` from now on. Only the organiser's bootstrap has one."""
        self.decide, self._is_invited = handler, is_invited

    async def serve(self) -> None:
        await self.transport.serve(DESCRIBE, self._on_describe)
        await self.transport.serve(PATCHES, self._on_patches)
        await self.transport.serve(READ_AS, self._on_reader)
        await self.transport.serve(APPLY, self._on_application)
        await self.transport.serve(PEER_LIST, self._on_peer_list)

    async def _on_peer_list(self, _peer: str, request: PeerListRequest) -> PeerList:
        """Lists the live peers of some roles or else, for a dashboard, all peers with vitals and applicants."""
        membership, records = self.membership, self.membership.peer_table.records
        if request.roles:
            live = (records[peer] for peer in membership.live(*request.roles))
            return PeerList(peers=tuple(ListedPeer(status=r.status, seconds_ago=now() - r.heard) for r in live))
        peers = [ListedPeer(status=membership.refresh_status(), seconds_ago=0, vitals=membership.meter.vitals())]
        peers += [ListedPeer(status=r.status, seconds_ago=now() - r.heard, vitals=r.vitals) for r in records.values()]
        return PeerList(peers=tuple(peers[:MAX_PEERS]), applicants=self.applicants)

    async def _on_describe(self, peer: str, _request: Nothing) -> Description:
        """Describes the run. A private run's manifest has the system prompt, so outsiders are refused without blame."""
        run, orders = self.chain_sync.chain.run, self.chain_sync.chain.orders
        if orders.is_private and self.access.deny_reason(peer, "members"):
            raise RefusedError(PRIVATE_RUN)
        self.best.update(self.chain_sync.stored)
        return Description(
            run=run,
            head=self.chain_sync.stored.id,
            snapshots=self.membership.own.snapshots,
            best=self.best.rounds,
            finality=self.chain_sync.chain.finality,
            is_restored=self.folder.is_restored,
            amendment=orders.latest_amendment,
            scores=tuple(self.membership.scores.uncommitted()[-MAX_SCORES_DESCRIBED:]),
        )

    async def _on_patches(self, _peer: str, request: PatchesRequest) -> Patches:
        chain = self.chain_sync.chain
        if request.commit not in chain:
            raise RefusedError("that commit is not here")
        if (patches := stored_patches(self.folder, chain[request.commit], self.best.rounds)) is not None:
            return Patches(patches=patches)
        return Patches(
            patches=None, kept=kept_rounds(self.folder, chain, self.chain_sync.stored, "rollout")[:MAX_LABEL]
        )

    async def _on_reader(self, peer: str, request: ReaderRequest) -> Nothing:
        sponsors = {voucher.author for voucher in request.vouchers if voucher.body.reader == peer}

        def holds() -> bool:
            orders, proof = self.chain_sync.chain.orders, request.proof
            return not sponsors.isdisjoint(orders.admitted) or bool(proof and self._is_invited(orders, peer, proof))

        if self.folder.is_restored or not holds():  # a backup may lack a ban
            raise RefusedError(NOT_ADMITTED)
        self.access.readers[peer] = holds
        return Nothing()

    async def _on_application(self, caller: str, application: Application) -> Verdict:
        orders = self.chain_sync.chain.orders
        if self.folder.is_restored:  # whatever it knows of this peer may be out of date
            raise RefusedError(CATCHING_UP)
        if application.peer in orders.banned:
            if caller == application.peer:
                self.transport.reject(caller, "an application from a peer that the organiser has banned")
            return Verdict(standing="banned")
        if orders.may_train(application.peer):
            return Verdict(standing="admitted")
        applicant = Applicant(peer=application.peer, role=application.role, name=application.name)
        self._applied[application.peer] = applicant, now()
        if self.decide:
            return self.decide(application)
        return await self._forward(application) if caller == application.peer else Verdict(standing="waiting")

    async def _forward(self, application: Application) -> Verdict:
        """Asks the bootstraps in turn. An admission counts only once its order has arrived here."""

        def is_admitted() -> bool:
            return self.chain_sync.chain.orders.may_train(application.peer)

        for bootstrap in list(self.membership.live("bootstrap")):
            with suppress(UnavailableError):
                verdict = await self.transport.call(bootstrap, APPLY, application)
                has_order = verdict.standing == "admitted" and await self.changes.until(is_admitted, ORDER_SECONDS)
                if has_order or verdict.standing == "wrong invite":
                    return verdict
        return Verdict(standing="waiting")
