"""Declaring commits final, and naming the commit at which a pause or stop takes effect. See docs/protocol.md."""

from dataclasses import dataclass

from pulse_swarm.condition import now
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Position
from pulse_swarm.protocol.votes import confirmed
from pulse_swarm.swarm.admin import Organiser
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.finality import FinalityTracker
from pulse_swarm.swarm.gc import GarbageCollector
from pulse_swarm.swarm.header_sync import HeaderSync
from pulse_swarm.swarm.membership import Membership

# A trainer that neither confirms nor refuses a commit for this many grace periods is taken to hang, and has no vote.
HUNG_GRACE_PERIODS = 4
# A pause or stop waits this many grace periods for the trainers to agree, and then takes effect at whatever is final.
HALT_GRACE_PERIODS = HUNG_GRACE_PERIODS + 1


@dataclass(eq=False)
class Finaliser:
    """Signs a finality for the latest commit that this bootstrap holds and most of its trainers have confirmed."""

    organiser: Organiser
    chain: Chain
    chain_sync: ChainSync
    header_sync: HeaderSync
    membership: Membership
    finality: FinalityTracker
    collector: GarbageCollector

    def start(self) -> None:
        """Starts the timers. Call it once, before `advance`."""
        self._grace = self.chain.run.body.settings.swarm.grace_seconds
        self._alone_at = now()  # when it last saw no trainer
        self._behind_since: dict[tuple[str, str], float] = {}  # by trainer and its head
        self._halt = 0, now()  # the order's number, and since when it is waited for

    def advance(self) -> None:
        """Signs whatever is due."""
        chain, chain_sync = self.chain, self.chain_sync
        if not self.membership.live("trainer"):
            self._alone_at = now()
        if chain.has_halted or chain.lacks_anchor or self.finality.lacks_any():
            return
        tip = chain.fork_point(chain_sync.stored, chain_sync.target())  # or trainers would be held to a losing commit
        # The first finality of a run is for the base model, or for the history that its folder came with.
        header = confirmed(chain, tip, self._collect_votes(tip), self._absent()) if chain.finality else tip
        if header is not chain.final and not self.collector.holds(header):
            header = chain.final
        halt = chain.orders.halt if chain.orders.halt and self._poll_halt(header) else 0
        if halt or header is not chain.final or not chain.finality or chain.finality.body.epoch < chain.orders.epoch:
            wanted = tuple(saved.round for saved in self.collector.lacking_saved(header))
            self.finality.adopt(self.organiser.finalise(chain.orders, header, halt, wanted))

    def _collect_votes(self, tip: CommitHeader) -> list[Position]:
        """Updates how long each trainer has lagged. Returns the heads that are at least final, less the hung ones."""
        chain, trainers = self.chain, self.membership.live("trainer")
        heads = {peer: s.head for peer, s in trainers.items() if s.head and s.head.round >= chain.final.round}
        behind = [
            (peer, head.commit)
            for peer, head in heads.items()
            if head.round < tip.round and not chain.leads_to(trainers[peer].refused or "", tip)
        ]
        self._behind_since = {key: self._behind_since.get(key, now()) for key in behind}
        hung = {
            peer for (peer, _), since in self._behind_since.items() if now() - since > HUNG_GRACE_PERIODS * self._grace
        }
        return [head for peer, head in heads.items() if peer not in hung]

    def _absent(self) -> int:
        """Counts the final round's trainers that may be about to reconnect, so that the first back is no majority."""
        chain, trainers = self.chain, self.membership.live("trainer")
        if not trainers or now() - self._alone_at >= self._grace:
            return 0
        return sum(peer not in trainers and peer not in chain.orders.banned for peer in chain.final.contributors)

    def _poll_halt(self, header: CommitHeader) -> bool:
        """Runs a halt's timer. Returns whether all trainers have its order and end at `header`, or time is up."""
        orders, trainers = self.chain.orders, self.membership.live("trainer")
        is_loading = any(s.head is None and s.best and s.best.round > header.round for s in trainers.values())
        if self._halt[0] != orders.halt or self.chain_sync.is_behind() or is_loading:
            self._halt = orders.halt, now()
        have_heard = all(status.orders == orders.digest for status in trainers.values())
        is_last = header is self.chain_sync.target() and not self.header_sync.unknown_heads() and not self._absent()
        return not trainers or (have_heard and is_last) or now() - self._halt[1] >= HALT_GRACE_PERIODS * self._grace
