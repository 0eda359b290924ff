"""Learning the commits behind the heads that peers report, and telling them this node's."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import accumulate, islice

from cachetools import FIFOCache

from pulse_swarm.condition import Condition, now
from pulse_swarm.errors import CutOffError, PeerError, RefusedError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Commit, Position
from pulse_swarm.protocol.methods import COMMITS, MAX_COMMITS_PER_REPLY, Commits, CommitsRequest
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.validation import check_backing
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.membership import Membership

# One peer is asked at a time. Another that reports the same head is asked too if that takes longer than this.
SECOND_OPINION_SECONDS = 2.0
RETRY_SECONDS = 1.0


class HeaderSync:
    def __init__(
        self, chain: Chain, transport: Transport, access: RunAccessPolicy, membership: Membership, changes: Condition
    ) -> None:
        self._access = access
        self._chain = chain
        self._transport = transport
        self._membership = membership
        self._changes = changes
        self._busy: set[str] = set()
        self._dead_ends = FIFOCache[str, tuple[str, str | None]](MAX_PEERS)  # a peer's head, and our orders at the time

    def heads(self) -> dict[str, Position]:
        """Only trainers' and bootstraps' count: they alone hold all that it takes to get there."""
        statuses = self._membership.live("trainer", "bootstrap")
        return {peer: best for peer, status in statuses.items() if (best := status.best)}

    def unknown_heads(self) -> dict[str, Position]:
        """Returns the commit to ask each peer for. Its final one comes first, as that vouches for the rounds before."""
        finals = {
            peer: final for peer in self._membership.live("trainer", "bootstrap") if (final := self._final_of(peer))
        }
        unknown = ((peer, head) for peer, head in (self.heads() | finals).items() if head.commit not in self._chain)
        return {p: head for p, head in unknown if self._dead_ends.get(p) != (head.commit, self._chain.orders.digest)}

    async def serve(self) -> None:
        await self._transport.serve(COMMITS, self._on_commits)

    async def keep_learning(self) -> None:
        asked: dict[str, float] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                asked = {head: when for head, when in asked.items() if now() - when < SECOND_OPINION_SECONDS}
                unknown = self.unknown_heads()
                for peer, head in unknown.items():
                    if peer not in self._busy and head.commit not in asked and self._can_judge(peer):
                        self._busy.add(peer)
                        asked[head.commit] = now()
                        tasks.create_task(self._learn(peer, head, self._orders_of(peer), head == self._final_of(peer)))
                await (self._changes.wait(SECOND_OPINION_SECONDS / 2) if unknown else self._changes.wait())

    def _orders_of(self, peer: str) -> str | None:
        return self._membership.peer_table.records[peer].status.body.orders

    def _final_of(self, peer: str) -> Position | None:
        """Returns a peer's final commit, if this node lacks it and no rollback has come since."""
        chain, finality = self._chain, self._membership.peer_table.records[peer].status.body.finality
        is_wanted = (
            finality and finality.body.position.commit not in chain and finality.body.epoch == chain.orders.epoch
        )
        return finality.body.position if finality and is_wanted and chain.is_newer(finality) else None

    def _can_judge(self, peer: str) -> bool:
        return self._access.has_heard(peer, self._orders_of(peer)) and not self._chain.lacks_anchor

    async def _learn(self, peer: str, head: Position, its_orders: str | None, is_final: bool) -> None:
        chain, own = self._chain, self._membership.own.best
        expected = head.round - (own.round if own else 0)
        check = None if is_final else partial(check_backing, chain.run, chain.orders)
        try:
            await fetch_history(self._transport, peer, chain, head.commit, expected, check)
        except UnavailableError:
            await asyncio.sleep(SECOND_OPINION_SECONDS + RETRY_SECONDS)
        except PeerError as error:
            self._dead_ends[peer] = head.commit, chain.orders.digest
            if its_orders == chain.orders.digest:  # or else it has yet to hear that its head is void
                self._transport.reject(peer, str(error))
        self._busy.remove(peer)
        self._changes.notify()

    async def _on_commits(self, _peer: str, request: CommitsRequest) -> Commits:
        if request.newest not in self._chain or request.newest == self._chain.root.id:
            raise RefusedError("that commit is not here")
        headers = islice(self._chain.ancestry(self._chain[request.newest]), request.count)
        commits = [commit for header in headers if (commit := header.commit)]
        fitting = sum(size <= COMMITS.max_reply_bytes // 2 for size in accumulate(len(c.raw) for c in commits))
        return Commits(commits=tuple(commits[: max(1, fitting)]))


async def fetch_history(
    transport: Transport,
    peer: str,
    chain: Chain,
    newest: str,
    expected: int,
    check: Callable[[Signed[Commit]], None] | None = None,
) -> None:
    """Adds the commits that lead to `newest` to the chain. `expected` is a guess at how many are missing."""
    missing: list[Signed[Commit]] = []
    wanted, most = newest, MAX_COMMITS_PER_REPLY
    while wanted not in chain:
        count = min(max(1, expected - len(missing), len(missing)), most)
        try:
            reply = await transport.call(peer, COMMITS, CommitsRequest(newest=wanted, count=count))
        except CutOffError:
            if not (most := most // 2):
                raise
            continue
        for commit in reply.commits:
            if wanted in chain:
                break
            if commit.id != wanted or (missing and commit.body.round != missing[-1].body.round - 1):
                raise PeerError("commits that do not form a chain")
            if commit.body.round > chain.run.body.settings.rounds:
                raise PeerError("a commit after the run's last round")
            if check:
                check(commit)
            missing.append(commit)
            wanted = commit.body.parent
    for commit in reversed(missing):
        chain.add(commit)
