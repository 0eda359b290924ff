"""The organiser's orders that a node has, and the state that follows from them. See docs/protocol.md."""

from collections.abc import Iterable
from typing import Literal

from blake3 import blake3

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.amendments import changes_between
from pulse_swarm.protocol.manifest import ConfigRef, Manifest
from pulse_swarm.protocol.messages import Order, Role
from pulse_swarm.protocol.wire import Signed

MAX_ORDERS = 16384

State = Literal["running", "paused", "stopped"]
_STATES: dict[str, State] = {"resume": "running", "pause": "paused", "stop": "stopped"}


class OrderLog:
    """A set of orders, applied by ascending number. It only grows, so an order that is replayed changes nothing."""

    def __init__(self, run: Signed[Manifest], orders: Iterable[Signed[Order]] = ()) -> None:
        self._run = run
        self.is_open = run.body.settings.open
        self.is_private = run.body.settings.private
        # The organiser's command and its bootstrap may give out one number twice. Then a ban is applied last.
        self.log = sorted(set(orders), key=lambda order: (order.body.number, order.body.action == "ban", order.id))
        self.admitted: set[str] = set()
        self.banned: set[str] = set()
        self.bans_of_admitted = 0
        """How often an admitted peer has been banned. Each time, the invite changes."""
        self.recovery = 0
        """The number of the latest `recover`. The invite changes with it too."""
        self.state: State = "running"
        self.halt = 0
        """The number of the pause or stop that is in force, if one is."""
        self.epoch = 0
        """The number of the latest rollback."""
        self.anchor: str | None = None
        """The commit named by the latest ban, rollback or amendment. It and all that leads to it stay valid."""
        self.config: ConfigRef | None = None
        """The config that new rounds are made under: the latest amendment's."""
        self.manifests: dict[ConfigRef | None, Manifest] = {None: run.body}
        self.digest: str | None = None
        """The digest of the whole log, or None if it is empty."""
        self.digests: list[str | None] = [None]
        """The digest of each prefix of the log, by its length."""
        for order in self.log:
            self._apply(order.body)
            if order.body.manifest:
                self._amend(order.id, order.body.manifest)
            self.digest = blake3(f"{self.digest or run.id}:{order.id}".encode()).hexdigest()
            self.digests.append(self.digest)
        self._lengths = {digest: length for length, digest in enumerate(self.digests)}

    @property
    def manifest(self) -> Manifest:
        return self.manifests[self.config]

    @property
    def latest_amendment(self) -> Signed[Order] | None:
        return next((order for order in reversed(self.log) if order.body.manifest), None)

    @property
    def access(self) -> Literal["open", "private", "approval"]:
        return "open" if self.is_open else "private" if self.is_private else "approval"

    @property
    def round_conditions(self) -> object:
        """The state that a round under way depends on."""
        return self.state, self.epoch, self.banned, self.config

    def merged(self, more: Iterable[Signed[Order]]) -> "OrderLog":
        new = set(more).difference(self.log)
        for order in new:
            if order.author != self._run.author:
                raise PeerError("an order that the organiser did not sign")
            if order.body.run != self._run.id:
                raise PeerError("an order of another run")
            if (later := order.body.manifest) and any(
                each.why_fixed for each in changes_between(self._run.body, later)
            ):
                raise PeerError("an amendment of what cannot change")
        return OrderLog(self._run, [*self.log, *new]) if new else self

    def length_of(self, digest: str | None) -> int | None:
        """Returns the length of the prefix of this log that has a digest, or None."""
        return self._lengths.get(digest)

    def may_train(self, peer: str) -> bool:
        return peer in self.admitted or (self.is_open and peer not in self.banned)

    def deny_reason(self, peer: str, role: Role) -> str | None:
        if peer in self.banned:
            return "a peer that the organiser has banned"
        if self.is_private and peer not in self.admitted:
            return "an outsider in a private run"
        return None if role != "trainer" or self.may_train(peer) else "a trainer that the organiser has not admitted"

    def voids(self, epoch: int, contributors: Iterable[str], config: ConfigRef | None) -> bool:
        """Returns whether the orders rule out such a commit, unless it leads to the anchor."""
        is_superseded = config != self.config and config in self.manifests
        return epoch < self.epoch or is_superseded or not self.banned.isdisjoint(contributors)

    def _amend(self, order_id: str, manifest: Manifest) -> None:
        rate, every = manifest.settings.grpo.learning_rate, manifest.settings.save_interval
        self.config = ConfigRef(order=order_id, learning_rate=rate, scoring=manifest.scoring, save_every=every)
        self.manifests[self.config] = manifest

    def _apply(self, order: Order) -> None:
        self.anchor = order.anchor or self.anchor
        if order.action in _STATES:
            self.state = _STATES[order.action]
            self.halt = 0 if self.state == "running" else order.number
        elif order.action in ("rollback", "recover"):
            self.epoch = order.number
            self.recovery = order.number if order.action == "recover" else self.recovery
        elif order.peer and order.action == "admit":
            self.admitted.add(order.peer)
            self.banned.discard(order.peer)
        elif order.peer:
            self.bans_of_admitted += order.peer in self.admitted
            self.admitted.discard(order.peer)
            self.banned.add(order.peer)
