"""The organiser's bootstrap: it issues orders, admits those with the invite, and finalises commits."""

from typing import NoReturn

from cachetools import FIFOCache

from pulse_bootstrap.finaliser import Finaliser
from pulse_swarm.condition import now
from pulse_swarm.errors import RefusedError
from pulse_swarm.protocol.messages import Action
from pulse_swarm.protocol.methods import CATCHING_UP, Application, Verdict
from pulse_swarm.protocol.orders import MAX_ORDERS
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.rate_limits import Rates
from pulse_swarm.swarm.admin import Organiser
from pulse_swarm.swarm.member import Member

# For the history that peers report to arrive. Longer would let one that never serves it hold up its own ban.
MAX_FETCH_GRACES = 4


class RestartBarrier:
    """Waits for the trainers of the latest final round, and for what they know.

    After a restart it gives them one grace. A folder from a backup may lack anything, so there the grace begins only
    when half of them are back.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._since = now()
        self._caught_up_with: set[str] = set()  # in a run that is stopped, trainers leave again at once

    def advance(self) -> bool:
        """Looks at who is there now, and returns whether the wait is over."""
        member, chain = self._member, self._member.chain
        latest = chain.final if chain.finality else member.chain_sync.target()
        expected = [peer for peer in latest.contributors if peer not in chain.orders.banned]
        live = member.membership.live("trainer", "bootstrap")
        if self._knows_all():
            self._caught_up_with.update(live)
        back = self._caught_up_with.union(live)
        absent = [peer for peer in expected if peer not in back]
        is_restored = member.folder.is_restored
        if is_restored and (2 * len(absent) > len(expected) or not back):
            self._since = now()
            return False
        graces = (now() - self._since) / member.settings.swarm.grace_seconds
        if graces < 1 and (is_restored or absent):
            return False
        return graces >= MAX_FETCH_GRACES or self._knows_all()

    def _knows_all(self) -> bool:
        member = self._member
        return (
            member.control.is_up_to_date()
            and not member.header_sync.unknown_heads()
            and not member.finality.lacks_any()
        )


LOOK_SECONDS = 0.25
APPLICANTS_SHOWN_PER_SECOND = 1
# Whoever has the invite can use it for any number of identities, which must leave room for the ban that ends it.
MAX_ORDERS_BY_INVITE = MAX_ORDERS // 2


class AdminService:
    """Signs nothing after a start until it has caught up with what the run's peers know."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._organiser = Organiser(member.folder)
        self._shown = FIFOCache[str, None](MAX_PEERS)
        self._rates = Rates()
        self._catching_up = RestartBarrier(member)
        self._finaliser: Finaliser | None = None  # until it has caught up
        member.admission.decide = self._decide
        self._look()

    @property
    def invite(self) -> str | None:
        orders = self._member.chain.orders
        return None if orders.is_open or self._member.folder.is_restored else self._organiser.invite(orders)

    async def keep_looking(self) -> NoReturn:
        looked = now()
        while True:
            await self._member.changes.wait(LOOK_SECONDS)
            if now() - looked >= LOOK_SECONDS or not self._finaliser:
                looked = now()
                self._look()
            if self._finaliser:
                self._finaliser.advance()

    def _look(self) -> None:
        """Issues the orders in the outbox, once the bootstrap has caught up or been told to go on without."""
        member, folder = self._member, self._member.folder
        posted = sorted(folder.outbox(), key=lambda order: order.body.action != "recover")  # it frees the numbers
        if not self._finaliser:
            if not self._catching_up.advance() and not any(order.body.action == "recover" for order in posted):
                return
            self._finaliser = Finaliser(member, self._organiser)
            folder.clear_outbox()
        for order in posted:
            match order.body.action:
                case "ban":
                    self._issue("ban", order.body.peer, self._ban_anchor())
                case "recover" if folder.is_restored:
                    self._issue("recover", anchor=member.chain_sync.stored.id)
                case action if action != "recover":
                    self._issue(action, order.body.peer, order.body.anchor)
            folder.clear_outbox(order)
        if folder.is_restored:
            folder.mark_caught_up()
            member.events.emit("caught_up", round=member.chain_sync.target().round, orders=len(member.chain.orders.log))
            member.changes.notify()
        if not member.chain.orders.may_train(member.membership.me):
            self._issue("admit", member.membership.me)

    def _ban_anchor(self) -> str:
        """Stores and returns the latest commit that a ban leaves standing: the best one known that extends the head."""
        chain, chain_sync = self._member.chain, self._member.chain_sync
        held = chain.choose([chain_sync.stored.id, chain.final.id, chain.orders.anchor or chain.root.id])
        target = chain_sync.target()
        anchor = target if chain.leads_to(held.id, target) else held
        self._member.folder.save_commits(*filter(None, (header.commit for header in chain.between(held, anchor))))
        return anchor.id

    def _decide(self, application: Application) -> Verdict:
        self._look()
        if not self._finaliser:
            raise RefusedError(CATCHING_UP)
        orders, peer = self._member.chain.orders, application.peer
        is_invited = application.proof is not None and self._organiser.is_invited(orders, peer, application.proof)
        if is_invited and peer not in orders.banned and len(orders.log) < MAX_ORDERS_BY_INVITE:
            self._issue("admit", peer)
            return Verdict(standing="admitted")
        if peer not in self._shown and self._rates.allows(None, APPLICANTS_SHOWN_PER_SECOND, now()):
            self._shown[peer] = None
            name, role, folder = application.name, application.role, str(self._member.folder.path)
            self._member.events.emit("applied", peer_id=peer, name=name, role=role, state_dir=folder)
        return Verdict(standing="wrong invite" if application.proof and not is_invited else "waiting")

    def _issue(self, action: Action, peer: str | None = None, anchor: str | None = None) -> None:
        self._member.control.take([self._organiser.issue(self._member.chain.orders, action, peer, anchor)])
