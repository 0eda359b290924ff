"""A run's access policy: which peers may call which methods, according to the organiser's orders."""

from collections.abc import Callable, Sequence

from cachetools import FIFOCache

from pulse_swarm.condition import Condition
from pulse_swarm.errors import PeerError, RefusedError
from pulse_swarm.net.transport import AccessPolicy
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Role, Status
from pulse_swarm.protocol.methods import Callers
from pulse_swarm.protocol.validation import check_finality, check_snapshot

MAX_PEERS_TO_ASK = 1024
MAX_READERS = 256


class RunAccessPolicy(AccessPolicy):
    """Grants access by the order log. An entry point needs no order, since the user has named it."""

    def __init__(self, chain: Chain, entry_points: Sequence[str]) -> None:
        self.to_ask = FIFOCache[str, str | None](MAX_PEERS_TO_ASK)
        """The peers that may have orders that this node lacks, and the digest that each has named."""
        self.to_ask_changed = Condition()
        self.exhausted = FIFOCache[str, str | None](MAX_PEERS_TO_ASK)
        """The digest that each peer had named when it was last asked for all of its orders."""
        self.readers = FIFOCache[str, Callable[[], bool]](MAX_READERS)
        """The commands that read the run for admitted peers, each with a check that its credentials still hold."""
        self._chain = chain
        self._entry_points = frozenset(entry_points)

    def deny_reason(self, peer: str, callers: Callers) -> str | None:
        if callers == "anyone" or (callers == "members" and peer in self.readers and self.is_insider(peer)):
            return None
        return self._deny_reason_for_role(peer, "trainer" if callers == "trainers" else "rollout")

    def is_insider(self, peer: str) -> bool:
        """Returns whether the organiser has admitted a peer, or it reads the run for such a one."""
        orders = self._chain.orders
        return peer in orders.admitted or (peer in self.readers and peer not in orders.banned and self.readers[peer]())

    def knows(self, peer: str) -> bool:
        return peer in self._chain.orders.admitted or self._is_entry_point(peer)

    def trusts(self, peer: str) -> bool:
        return self._chain.orders.may_train(peer) or self._is_entry_point(peer)

    def has_orders_of(self, peer: str, digest: str | None) -> bool:
        """Returns whether this node has all the orders that the peer has, or will give."""
        return self._chain.orders.length_of(digest) is not None or self.exhausted.get(peer) == digest

    def ask(self, peer: str, digest: str | None = None) -> None:
        self.to_ask[peer] = digest
        self.to_ask_changed.notify()

    def check_status(self, peer: str, status: Status) -> None:
        """Raises if a status is not allowed. A peer with newer orders may just have been admitted, so is not blamed."""
        if not (is_in_sync := self.has_orders_of(peer, status.orders)):
            self.ask(peer, status.orders)
        if reason := self._deny_reason_for_role(peer, status.role):
            raise PeerError(reason) if is_in_sync else RefusedError("this node is behind in orders")
        for snapshot in status.snapshots:
            check_snapshot(self._chain.run.body, snapshot)
        if status.finality:
            check_finality(self._chain.run, status.finality)

    def _is_entry_point(self, peer: str) -> bool:
        return peer in self._entry_points and peer not in self._chain.orders.banned

    def _deny_reason_for_role(self, peer: str, role: Role) -> str | None:
        return None if role != "trainer" and self._is_entry_point(peer) else self._chain.orders.deny_reason(peer, role)
