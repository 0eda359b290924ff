"""Hearing the organiser's orders from whoever has them, carrying them out, and passing them on."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from pulse_swarm.condition import Condition
from pulse_swarm.errors import BannedError, PeerError, RefusedError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Order
from pulse_swarm.protocol.methods import MAX_ORDERS_PER_REPLY, ORDERS, OrdersPage, OrdersRequest
from pulse_swarm.protocol.orders import MAX_ORDERS
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.header_sync import fetch_history
from pulse_swarm.swarm.membership import Membership

# Peers asked at a time. Strangers have places of their own, so that they cannot keep a ban from being heard.
PLACES = 2
REST_SECONDS = 1.0


class ControlSync:
    def __init__(
        self,
        chain: Chain,
        folder: StateFolder,
        transport: Transport,
        access: RunAccessPolicy,
        membership: Membership,
        chain_sync: ChainSync,
        events: EventLog,
        changes: Condition,
    ) -> None:
        self._chain = chain
        self._folder = folder
        self._transport = transport
        self._access = access
        self._membership = membership
        self._chain_sync = chain_sync
        self._events = events
        self._changes = changes
        self._announce()

    @property
    def blocked_on(self) -> str | None:
        """What no round may go ahead without."""
        chain, final = self._chain, self._chain.final
        if self._folder.is_restored:
            return "the run's trainers, to catch up from its backup. If they are gone for good: pulse-swarm recover"
        if chain.choose([final.id]) is not final:
            return f"a rollback: round {final.round} is final, but this node has found it or an earlier one wrong"
        if chain.orders.state != "running":
            is_paused = chain.orders.state == "paused"
            return "the organiser to resume the run" if is_paused else "the organiser to name the run's last round"
        return "the commit that the organiser's last order names" if chain.lacks_anchor else None

    def is_up_to_date(self) -> bool:
        statuses = self._membership.live("trainer", "bootstrap").items()
        return all(self._access.has_heard(peer, status.orders) for peer, status in statuses)

    def unaware_of_stop(self) -> list[str]:
        """Returns the trainers that have yet to hear where the run is stopped, and may have no other way to."""
        own, trainers = self._membership.own, self._membership.live("trainer").items()
        return [
            p for p, s in trainers if self._chain.is_stopped and (s.orders, s.finality) != (own.orders, own.finality)
        ]

    async def serve(self) -> None:
        await self._transport.serve(ORDERS, self._on_request)

    async def keep_listening(self) -> None:
        access, busy = self._access, set[str]()

        async def ask(peer: str, digest: str | None) -> None:
            try:
                with suppress(UnavailableError):
                    await self._pull(peer)
                    access.exhausted[peer] = digest
            except PeerError as error:
                access.exhausted[peer] = digest
                self._transport.reject(peer, str(error))
            self._changes.notify()
            if not digest or self._chain.orders.length_of(digest) is None or self._chain.lacks_anchor:
                await asyncio.sleep(REST_SECONDS)
            busy.remove(peer)
            access.new_lead.notify()

        async with asyncio.TaskGroup() as tasks:
            while True:
                if self._chain.lacks_anchor:  # lost to damage; even a peer that has heard no order may have it
                    access.leads.update(dict.fromkeys(self._membership.live("trainer", "bootstrap")))
                for peer, digest in list(access.leads.items()):
                    if digest and access.has_heard(peer, digest):
                        del access.leads[peer]
                    elif peer not in busy and sum(access.knows(other) == access.knows(peer) for other in busy) < PLACES:
                        busy.add(peer)
                        tasks.create_task(ask(peer, access.leads.pop(peer)))
                await access.new_lead.wait()

    def take(self, orders: Sequence[Signed[Order]]) -> None:
        """Carries out orders that are stored already."""
        before, chain = self._chain.orders, self._chain
        if (after := before.merged(orders)) is not before:
            chain.obey(after)
            known = set(before.log)
            for order in (order.body for order in after.log if order not in known):
                anchor = chain[order.anchor].round if order.anchor and order.anchor in chain else None
                self._events.emit("order", number=order.number, action=order.action, peer_id=order.peer, round=anchor)
            for peer in sorted(after.banned - before.banned):
                self._membership.expel(peer)
        self._chain_sync.fall_back()
        self._announce()
        self._changes.notify()

    def _announce(self) -> None:
        """A peer that names a digest can supply the anchor, and its head is in line with the orders."""
        self._membership.announce(orders=None if self._chain.lacks_anchor else self._chain.orders.digest)

    async def _pull(self, peer: str) -> None:
        chain, heard, after = self._chain, self._chain.orders, self._chain.orders.digest
        for _ in range(MAX_ORDERS // MAX_ORDERS_PER_REPLY + 1):
            page = await self._transport.call(peer, ORDERS, OrdersRequest(after=after))
            heard = heard.merged(page.orders)
            if (after := page.more_after) is None:
                break
        if self._membership.me in heard.merged(chain.orders.log).banned:
            raise BannedError
        if heard.digest == self._membership.own.orders:
            return
        if heard.anchor:  # it vouches for all that leads to it, whoever made that
            await fetch_history(self._transport, peer, chain, heard.anchor, 1)
            await self._chain_sync.store_history(chain[heard.anchor])
        known = set(chain.orders.log)
        await asyncio.to_thread(self._folder.save_orders, *(order for order in heard.log if order not in known))
        self.take(heard.log)

    async def _on_request(self, peer: str, request: OrdersRequest) -> OrdersPage:
        """A banned peer is answered, which is how it finds out."""
        orders = self._chain.orders
        if peer not in orders.banned and (objection := self._access.objection(peer, "members")):
            raise RefusedError(objection)
        start = orders.length_of(request.after) or 0
        end = start + MAX_ORDERS_PER_REPLY
        more_after = orders.digests[end] if end < len(orders.log) else None
        return OrdersPage(orders=tuple(orders.log[start:end]), more_after=more_after)
