"""Adopting the latest finality that peers report, storing it and passing it on. See docs/protocol.md."""

from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import NoReturn

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import DamageError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Finality
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.chain_sync import STUCK_GRACE_PERIODS, ChainSync
from pulse_swarm.swarm.membership import Membership


@dataclass(eq=False)
class FinalityTracker:
    """Keeps the chain's final commit up to date. A finality is adopted once the commits that lead to it are stored."""

    chain: Chain
    folder: StateFolder
    membership: Membership
    chain_sync: ChainSync
    events: EventLog
    changes: Condition

    def __post_init__(self) -> None:
        self._stored = self.folder.finality()  # the chain lacks it if its commit or its epoch's order was damaged
        self._reloaded_at: CommitHeader | None = None
        self._warn_at = now() + STUCK_GRACE_PERIODS * self.chain.run.body.settings.swarm.grace_seconds
        self.membership.update(finality=self.chain.finality)

    @property
    def is_organiser_online(self) -> bool:
        """Whether this node is in touch with the bootstrap that signs finalities."""
        finality = self.chain.finality
        return finality is not None and finality.body.bootstrap in self.membership.live("bootstrap")

    def is_pending(self) -> bool:
        """Returns whether the node's head is not final, and the organiser's bootstrap is there to make it so."""
        return self.is_organiser_online and self.chain.final is not self.chain_sync.head

    def lacks_any(self) -> bool:
        """Returns whether there is a known finality that the chain lacks, and that no rollback has replaced."""
        return any(finality.body.epoch >= self.chain.orders.epoch for finality in self._newer())

    def adopt(self, finality: Signed[Finality]) -> None:
        """Applies and announces a finality whose commits are stored already."""
        chain, body = self.chain, finality.body
        if self._stored is None or body.rank > self._stored.body.rank:
            self.folder.save_finality(finality)
            self._stored = finality
        chain.finalise(finality)
        if chain.choose([self.chain_sync.stored.id]) is not self.chain_sync.stored:
            self.chain_sync.fall_back()
        self.events.emit("final", **body.position.model_dump())
        is_urgent = body.bootstrap == self.membership.me or body.halt or self.chain_sync.finished
        (self.membership.announce if is_urgent else self.membership.update)(finality=finality)
        self.changes.notify()

    async def keep_adopting(self) -> NoReturn:
        chain = self.chain
        while True:
            self._recover_stored()
            if finality := max(filter(chain.can_finalise, self._newer()), key=lambda f: f.body.rank, default=None):
                await self.chain_sync.store_history(chain[finality.body.position.commit])
                if chain.can_finalise(finality):
                    self.adopt(finality)
            else:
                await self.changes.wait()

    def _recover_stored(self) -> None:
        """Reads the stored finality's commits again as peers fill a gap below them. Perhaps no peer has them all."""
        chain, stored = self.chain, self._stored
        if not stored or not chain.is_newer(stored) or stored.body.epoch < chain.orders.epoch:
            return
        position = stored.body.position
        if self._reloaded_at is not self.chain_sync.stored:
            self._reloaded_at = self.chain_sync.stored
            with suppress(DamageError):
                self.folder.load_history(chain, position.commit)
        if position.commit not in chain and stored.body.bootstrap == self.membership.me and now() >= self._warn_at:
            self._warn_at = inf
            self.events.warn(
                f"the history up to round {position.round}, which is final, is damaged here, and no trainer has "
                "supplied it. No later round becomes final until one does, or you roll back to an earlier round"
            )

    def _newer(self) -> list[Signed[Finality]]:
        """Returns the finalities beyond the chain's that are stored here, or that trainers and bootstraps report."""
        reported = (status.finality for status in self.membership.live("trainer", "bootstrap").values())
        return [finality for finality in (self._stored, *reported) if finality and self.chain.is_newer(finality)]
