"""Adopting the latest finality that peers report, storing it and passing it on. See docs/protocol.md."""

from typing import NoReturn

from pulse_swarm.condition import Condition
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Finality
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.membership import Membership


class FinalityTracker:
    """Keeps the chain's final commit up to date. A finality is adopted once the commits that lead to it are stored."""

    def __init__(
        self,
        chain: Chain,
        folder: StateFolder,
        membership: Membership,
        chain_sync: ChainSync,
        events: EventLog,
        changes: Condition,
    ) -> None:
        self._chain = chain
        self._folder = folder
        self._membership = membership
        self._chain_sync = chain_sync
        self._events = events
        self._changes = changes
        self._stored = folder.finality()  # the chain lacks it if its commit or its epoch's order was damaged
        membership.update(finality=chain.finality)

    @property
    def is_organiser_online(self) -> bool:
        """Whether this node is in touch with the bootstrap that signs finalities."""
        finality = self._chain.finality
        return finality is not None and finality.body.bootstrap in self._membership.live("bootstrap")

    def is_pending(self) -> bool:
        """Whether the node's head is not final, and the organiser's bootstrap is there to make it so."""
        return self.is_organiser_online and self._chain.final is not self._chain_sync.head

    def lacks_any(self) -> bool:
        """Whether a finality is known of, which no rollback has replaced and the chain does not have yet."""
        return any(finality.body.epoch >= self._chain.orders.epoch for finality in self._newer())

    def adopt(self, finality: Signed[Finality]) -> None:
        """Takes a finality whose commits are stored already."""
        chain, body = self._chain, finality.body
        if self._stored is None or body.rank > self._stored.body.rank:
            self._folder.save_finality(finality)
            self._stored = finality
        chain.finalise(finality)
        if chain.choose([self._chain_sync.stored.id]) is not self._chain_sync.stored:
            self._chain_sync.fall_back()
        self._events.emit("final", **body.position.model_dump())
        is_urgent = body.bootstrap == self._membership.me or body.halt or self._chain_sync.finished
        (self._membership.announce if is_urgent else self._membership.update)(finality=finality)
        self._changes.notify()

    async def keep_adopting(self) -> NoReturn:
        chain = self._chain
        while True:
            if finality := max(filter(chain.can_take, self._newer()), key=lambda f: f.body.rank, default=None):
                await self._chain_sync.store_history(chain[finality.body.position.commit])
                if chain.can_take(finality):
                    self.adopt(finality)
            else:
                await self._changes.wait()

    def _newer(self) -> list[Signed[Finality]]:
        """Returns the finalities beyond the chain's that are stored here, or that trainers and bootstraps report."""
        heard = (status.finality for status in self._membership.live("trainer", "bootstrap").values())
        return [finality for finality in (self._stored, *heard) if finality and self._chain.is_newer(finality)]
