"""Syncing the organiser's orders: pulling them from peers, applying them, and serving them."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from pulse_swarm.condition import Condition
from pulse_swarm.errors import BannedError, PeerError, RefusedError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Order
from pulse_swarm.protocol.methods import MAX_ORDERS_PER_REPLY, ORDERS, OrdersPage, OrdersRequest
from pulse_swarm.protocol.orders import MAX_ORDERS, OrderLog
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.retry import RETRY_SECONDS
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.header_sync import fetch_history
from pulse_swarm.swarm.membership import Membership

# Peers asked at a time. Strangers have a separate limit, so that they cannot keep a ban from arriving.
MAX_PULLS = 2


@dataclass(eq=False)
class ControlSync:
    """Keeps the node's order log up to date, and applies each new order to the chain and the peer table."""

    chain: Chain
    folder: StateFolder
    transport: Transport
    access: RunAccessPolicy
    membership: Membership
    chain_sync: ChainSync
    events: EventLog
    changes: Condition

    def __post_init__(self) -> None:
        self._announce()

    @property
    def blocked_on(self) -> str | None:
        """What the run must wait for before any round can start, or None."""
        chain, final = self.chain, self.chain.final
        if self.folder.is_restored:
            return "the run's trainers, to catch up with them. If they are gone for good: pulse-swarm recover"
        if chain.choose([final.id]) is not final:
            return f"a rollback: round {final.round} is final, but this node has found it or an earlier one wrong"
        if chain.orders.state != "running":
            is_paused = chain.orders.state == "paused"
            return "the organiser to resume the run" if is_paused else "the organiser to name the run's last round"
        return "the commit that the organiser's last order names" if chain.lacks_anchor else None

    def is_up_to_date(self) -> bool:
        statuses = self.membership.live("trainer", "bootstrap").items()
        return all(self.access.has_orders_of(peer, status.orders) for peer, status in statuses)

    def unaware_of_stop(self) -> list[str]:
        """Returns the trainers that have yet to hear where the run is stopped, and may have no other way to."""
        own, trainers = self.membership.own, self.membership.live("trainer") if self.chain.is_stopped else {}
        return [peer for peer, s in trainers.items() if (s.orders, s.finality) != (own.orders, own.finality)]

    async def serve(self) -> None:
        await self.transport.serve(ORDERS, self._on_request)

    async def keep_syncing(self) -> None:
        access, busy = self.access, set[str]()

        async def ask(peer: str, digest: str | None) -> None:
            try:
                with suppress(UnavailableError):
                    await self._pull(peer)
                    access.exhausted[peer] = digest
            except PeerError as error:
                access.exhausted[peer] = digest
                self.transport.reject(peer, str(error))
            self.changes.notify()
            if not digest or self.chain.orders.length_of(digest) is None or self.chain.lacks_anchor:
                await asyncio.sleep(RETRY_SECONDS)
            busy.remove(peer)
            access.to_ask_changed.notify()

        async with asyncio.TaskGroup() as tasks:
            while True:
                if self.chain.lacks_anchor:  # lost to damage; even a peer that has heard no order may have it
                    access.to_ask.update(dict.fromkeys(self.membership.live("trainer", "bootstrap")))
                for peer, digest in list(access.to_ask.items()):
                    if digest and access.has_orders_of(peer, digest):
                        del access.to_ask[peer]
                    elif peer not in busy and sum(access.knows(p) == access.knows(peer) for p in busy) < MAX_PULLS:
                        busy.add(peer)
                        tasks.create_task(ask(peer, access.to_ask.pop(peer)))
                await access.to_ask_changed.wait()

    def apply(self, orders: Sequence[Signed[Order]]) -> None:
        """Applies orders that are stored already."""
        before, chain = self.chain.orders, self.chain
        if (after := before.merged(orders)) is not before:
            chain.set_orders(after)
            known = set(before.log)
            for order in (order.body for order in after.log if order not in known):
                anchor = chain[order.anchor].round if order.anchor and order.anchor in chain else None
                self.events.emit("order", number=order.number, action=order.action, peer_id=order.peer, round=anchor)
            for peer in sorted(after.banned - before.banned):
                self.membership.drop_banned(peer)
        self.chain_sync.fall_back()
        self._announce()
        self.changes.notify()

    def _announce(self) -> None:
        """Announces the orders' digest, which promises that this node has the anchor and a head that obeys them."""
        self.membership.announce(orders=None if self.chain.lacks_anchor else self.chain.orders.digest)

    async def _pull(self, peer: str) -> None:
        chain = self.chain
        pulled = await fetch_orders(self.transport, peer, chain.orders)
        if self.membership.me in pulled.merged(chain.orders.log).banned:
            raise BannedError
        if pulled.digest == self.membership.own.orders:
            return
        if pulled.anchor:  # it vouches for all that leads to it, whoever made that
            await fetch_history(self.transport, peer, chain, pulled.anchor, 1)
            await self.chain_sync.store_history(chain[pulled.anchor])
        known = set(chain.orders.log)
        await asyncio.to_thread(self.folder.save_orders, *(order for order in pulled.log if order not in known))
        self.apply(pulled.log)

    async def _on_request(self, peer: str, request: OrdersRequest) -> OrdersPage:
        """Serves a page of orders. A banned peer gets it too, to learn of its ban, but without amendments."""
        orders = self.chain.orders
        if peer not in orders.banned and (reason := self.access.deny_reason(peer, "members")):
            raise RefusedError(reason)
        start = orders.length_of(request.after) or 0
        sizes = accumulate(len(order.raw) for order in orders.log[start : start + MAX_ORDERS_PER_REPLY])
        end = start + max(1, sum(size <= ORDERS.max_reply_bytes // 2 for size in sizes))
        more_after = orders.digests[end] if end < len(orders.log) else None
        page = (order for order in orders.log[start:end] if peer not in orders.banned or not order.body.manifest)
        return OrdersPage(orders=tuple(page), more_after=more_after)


async def fetch_orders(transport: Transport, peer: str, orders: OrderLog) -> OrderLog:
    """Returns the orders, with those of a peer added."""
    after = orders.digest
    for _ in range(MAX_ORDERS // MAX_ORDERS_PER_REPLY + 1):
        page = await transport.call(peer, ORDERS, OrdersRequest(after=after))
        orders = orders.merged(page.orders)
        if (after := page.more_after) is None:
            break
    return orders
