"""What only the organiser's bootstrap does: catch up after a start, then issue orders, admit peers and finalise."""

from dataclasses import dataclass
from typing import NoReturn

from cachetools import FIFOCache

from pulse_bootstrap.finaliser import Finaliser
from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import RefusedError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Action
from pulse_swarm.protocol.methods import CATCHING_UP, Application, Verdict
from pulse_swarm.protocol.orders import MAX_ORDERS
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.rate_limits import Rates
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.admin import Organiser
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.control import ControlSync
from pulse_swarm.swarm.finality import FinalityTracker
from pulse_swarm.swarm.header_sync import HeaderSync
from pulse_swarm.swarm.membership import Membership

# The wait for the history that peers report. A longer one would let a peer that never serves it hold up its own ban.
MAX_FETCH_GRACE_PERIODS = 4
POLL_SECONDS = 0.25
APPLICANTS_SHOWN_PER_SECOND = 1
# Whoever has the invite can use it for any number of identities, which must leave room for the ban that ends it.
MAX_ORDERS_BY_INVITE = MAX_ORDERS // 2


@dataclass(eq=False)
class RestartBarrier:
    """Waits for the trainers of the latest final round, and for their orders, finality and commits.

    After a restart they get one grace period. A folder from a backup, or whose finality is damaged, may lack anything,
    so there the grace period begins only when half of them are back.
    """

    folder: StateFolder
    chain_sync: ChainSync
    header_sync: HeaderSync
    membership: Membership
    control: ControlSync
    finality: FinalityTracker

    def __post_init__(self) -> None:
        if self.folder.has_finality() and not self.folder.finality():  # so it does not know what it has made final
            self.folder.mark_restored()
        self._since = now()
        self._caught_up_with: set[str] = set()  # in a run that is stopped, trainers leave again at once

    def advance(self) -> bool:
        """Notes which trainers are back, and returns whether the wait is over."""
        chain = self.chain_sync.chain
        latest = chain.final if chain.finality else self.chain_sync.target()
        expected = [peer for peer in latest.contributors if peer not in chain.orders.banned]
        live = self.membership.live("trainer", "bootstrap")
        if self._knows_all():
            self._caught_up_with.update(live)
        back = self._caught_up_with.union(live)
        absent = [peer for peer in expected if peer not in back]
        is_restored = self.folder.is_restored
        if is_restored and (2 * len(absent) > len(expected) or not back):
            self._since = now()
            return False
        grace_periods = (now() - self._since) / chain.run.body.settings.swarm.grace_seconds
        if grace_periods < 1 and (is_restored or absent):
            return False
        return grace_periods >= MAX_FETCH_GRACE_PERIODS or self._knows_all()

    def _knows_all(self) -> bool:
        return self.control.is_up_to_date() and not self.header_sync.unknown_heads() and not self.finality.lacks_any()


@dataclass(eq=False)
class AdminService:
    """Issues the organiser's orders and runs the finaliser. It signs nothing until the restart barrier is passed."""

    me: str
    organiser: Organiser
    barrier: RestartBarrier
    finaliser: Finaliser
    chain_sync: ChainSync
    control: ControlSync
    folder: StateFolder
    events: EventLog
    changes: Condition

    def __post_init__(self) -> None:
        self._chain = self.chain_sync.chain
        self._shown = FIFOCache[str, None](MAX_PEERS)
        self._rates = Rates()
        self._has_caught_up = False

    @property
    def invite(self) -> str | None:
        orders = self._chain.orders
        return None if orders.is_open or self.folder.is_restored else self.organiser.invite(orders)

    async def keep_running(self) -> NoReturn:
        polled = now()
        while True:
            await self.changes.wait(POLL_SECONDS)
            if now() - polled >= POLL_SECONDS or not self._has_caught_up:
                polled = now()
                self.issue_posted()
            if self._has_caught_up:
                self.finaliser.advance()

    def issue_posted(self) -> None:
        """Issues the orders in the outbox, once the bootstrap has caught up or been told to go on without."""
        folder = self.folder
        posted = sorted(folder.outbox(), key=lambda order: order.body.action != "recover")  # it frees the numbers
        if not self._has_caught_up:
            if not self.barrier.advance() and not any(order.body.action == "recover" for order in posted):
                return
            self._has_caught_up = True
            self.finaliser.start()
            folder.clear_outbox()
            self._replace_lost_rollback()
        for order in posted:
            match order.body.action:
                case "ban" | "amend" as action:
                    self._issue(action, order.body.peer, self._latest_anchor(), order.body.manifest)
                case "recover" if folder.is_restored:
                    self._issue("recover", anchor=self.chain_sync.stored.id)
                case action if action != "recover":
                    self._issue(action, order.body.peer, order.body.anchor)
            folder.clear_outbox(order)
        if folder.is_restored:
            folder.mark_caught_up()
            self.events.emit("caught_up", round=self.chain_sync.target().round, orders=len(self._chain.orders.log))
            self.changes.notify()
        if not self._chain.orders.may_train(self.me):
            self._issue("admit", self.me)

    def _replace_lost_rollback(self) -> None:
        """Rolls back again if damage has destroyed the final commit's epoch's order, or nothing could become final."""
        final = finality.body if (finality := self.folder.finality()) else None
        if final and final.epoch > self._chain.orders.epoch and final.position.commit in self._chain:
            self.events.warn(f"a rollback was lost to damage, and is given again: to round {final.position.round}")
            self._issue("rollback", anchor=final.position.commit)

    def _latest_anchor(self) -> str:
        """Stores and returns the commit that a ban or amendment leaves standing: the best that extends the head."""
        chain, chain_sync = self._chain, self.chain_sync
        held = chain.choose([chain_sync.stored.id, chain.final.id, chain.orders.anchor or chain.root.id])
        target = chain_sync.target()
        anchor = target if chain.leads_to(held.id, target) else held
        self.folder.save_commits(*filter(None, (header.commit for header in chain.between(held, anchor))))
        return anchor.id

    def decide(self, application: Application) -> Verdict:
        """Admits an applicant that has the invite, and shows any other to the organiser."""
        self.issue_posted()
        if not self._has_caught_up:
            raise RefusedError(CATCHING_UP)
        orders, peer = self._chain.orders, application.peer
        is_invited = application.proof is not None and self.organiser.is_invited(orders, peer, application.proof)
        if is_invited and peer not in orders.banned and len(orders.log) < MAX_ORDERS_BY_INVITE:
            self._issue("admit", peer)
            return Verdict(standing="admitted")
        if peer not in self._shown and self._rates.try_acquire(None, APPLICANTS_SHOWN_PER_SECOND, now()):
            self._shown[peer] = None
            name, role, folder = application.name, application.role, str(self.folder.path)
            self.events.emit("applied", peer_id=peer, name=name, role=role, state_dir=folder)
        return Verdict(standing="wrong invite" if application.proof and not is_invited else "waiting")

    def _issue(
        self, action: Action, peer: str | None = None, anchor: str | None = None, manifest: Manifest | None = None
    ) -> None:
        self.control.apply([self.organiser.issue(self._chain.orders, action, peer, anchor, manifest)])
