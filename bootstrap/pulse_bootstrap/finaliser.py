"""Declaring commits final, and naming the commit at which a pause or stop takes effect. See docs/protocol.md."""

from pulse_swarm.condition import now
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Position
from pulse_swarm.protocol.votes import confirmed
from pulse_swarm.swarm.admin import Organiser
from pulse_swarm.swarm.member import Member

# A trainer that neither confirms nor refuses a commit for this long is taken to hang, and has no vote.
HUNG_GRACES = 4
# A pause or stop waits this long for the trainers to agree, and then takes effect at whatever is final.
HALT_GRACES = HUNG_GRACES + 1


class Finaliser:
    """Signs a finality for the latest commit that this bootstrap holds and most of its trainers have confirmed."""

    def __init__(self, member: Member, organiser: Organiser) -> None:
        self._member = member
        self._organiser = organiser
        self._grace = member.settings.swarm.grace_seconds
        self._alone_at = now()  # when it last saw no trainer
        self._behind_since: dict[tuple[str, str], float] = {}  # by trainer and its head
        self._halt = 0, now()  # the order's number, and since when it is waited for

    def advance(self) -> None:
        """Signs whatever is due."""
        member, chain, chain_sync = self._member, self._member.chain, self._member.chain_sync
        if not member.membership.live("trainer"):
            self._alone_at = now()
        if chain.has_halted or chain.lacks_anchor or member.finality.lacks_any():
            return
        tip = chain.fork_point(chain_sync.stored, chain_sync.target())  # or trainers would be held to a losing commit
        # The first finality of a run is for the base model, or for the history that its folder came with.
        header = confirmed(chain, tip, self._votes(tip), self._absent()) if chain.finality else tip
        if header is not chain.final and not member.collector.holds(header):
            header = chain.final
        halt = chain.orders.halt if chain.orders.halt and self._is_settled(header) else 0
        if halt or header is not chain.final or not chain.finality or chain.finality.body.epoch < chain.orders.epoch:
            member.finality.adopt(self._organiser.finalise(chain.orders, header, halt))

    def _votes(self, tip: CommitHeader) -> list[Position]:
        """Returns the heads of the trainers that have reached the final round, and do not hang."""
        chain, trainers = self._member.chain, self._member.membership.live("trainer")
        heads = {peer: s.head for peer, s in trainers.items() if s.head and s.head.round >= chain.final.round}
        behind = [
            (peer, head.commit)
            for peer, head in heads.items()
            if head.round < tip.round and not chain.leads_to(trainers[peer].refused or "", tip)
        ]
        self._behind_since = {key: self._behind_since.get(key, now()) for key in behind}
        hung = {peer for (peer, _), since in self._behind_since.items() if now() - since > HUNG_GRACES * self._grace}
        return [head for peer, head in heads.items() if peer not in hung]

    def _absent(self) -> int:
        """Counts the final round's trainers that may be about to reconnect, so that the first back is no majority."""
        chain, trainers = self._member.chain, self._member.membership.live("trainer")
        if not trainers or now() - self._alone_at >= self._grace:
            return 0
        return sum(peer not in trainers and peer not in chain.orders.banned for peer in chain.final.contributors)

    def _is_settled(self, header: CommitHeader) -> bool:
        """Whether every trainer has heard the order and `header` is the last commit that any has, or time is up."""
        member, orders, trainers = self._member, self._member.chain.orders, self._member.membership.live("trainer")
        is_loading = any(
            status.head is None and status.best and status.best.round > header.round for status in trainers.values()
        )
        if self._halt[0] != orders.halt or member.chain_sync.is_behind() or is_loading:
            self._halt = orders.halt, now()
        have_heard = all(status.orders == orders.digest for status in trainers.values())
        is_last = header is member.chain_sync.target() and not member.header_sync.unknown_heads() and not self._absent()
        return not trainers or (have_heard and is_last) or now() - self._halt[1] >= HALT_GRACES * self._grace
