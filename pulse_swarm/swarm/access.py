"""Who may ask a member for what, by the orders that it has heard."""

from collections.abc import Sequence

from cachetools import FIFOCache

from pulse_swarm.condition import Condition
from pulse_swarm.errors import PeerError, RefusedError
from pulse_swarm.net.transport import AccessPolicy
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.methods import Callers
from pulse_swarm.protocol.validation import check_finality, check_snapshot

MAX_LEADS = 1024


class RunAccessPolicy(AccessPolicy):
    """An entry point is believed without an order, as the user has named it."""

    def __init__(self, chain: Chain, entry_points: Sequence[str]) -> None:
        self.leads = FIFOCache[str, str | None](MAX_LEADS)
        """The peers that may have orders that this node lacks, and the digest that each has named."""
        self.new_lead = Condition()
        self.exhausted = FIFOCache[str, str | None](MAX_LEADS)
        """The same, for those that have since given all that they would."""
        self._chain = chain
        self._entry_points = frozenset(entry_points)

    def objection(self, peer: str, callers: Callers) -> str | None:
        return None if callers == "anyone" else self._objection(peer, "trainer" if callers == "trainers" else "rollout")

    def knows(self, peer: str) -> bool:
        return peer in self._chain.orders.admitted or self._is_entry_point(peer)

    def trusts(self, peer: str) -> bool:
        return self._chain.orders.may_train(peer) or self._is_entry_point(peer)

    def has_heard(self, peer: str, digest: str | None) -> bool:
        """Whether this node has all the orders that the peer has."""
        return self._chain.orders.length_of(digest) is not None or self.exhausted.get(peer) == digest

    def ask(self, peer: str, digest: str | None = None) -> None:
        self.leads[peer] = digest
        self.new_lead.notify()

    def vet(self, peer: str, status: Status) -> None:
        """A peer that is ahead in orders may have been admitted just now, so it is only put off."""
        if not (has_heard := self.has_heard(peer, status.orders)):
            self.ask(peer, status.orders)
        if objection := self._objection(peer, status.role):
            raise PeerError(objection) if has_heard else RefusedError("this node is behind in orders")
        for snapshot in status.snapshots:
            check_snapshot(self._chain.run.body, snapshot)
        if status.finality:
            check_finality(self._chain.run, status.finality)

    def _is_entry_point(self, peer: str) -> bool:
        return peer in self._entry_points and peer not in self._chain.orders.banned

    def _objection(self, peer: str, role: Role) -> str | None:
        return None if role != "trainer" and self._is_entry_point(peer) else self._chain.orders.objection_to(peer, role)
