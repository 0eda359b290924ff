"""Header sync: fetching the commits behind the heads that peers report, without their blobs, and serving them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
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
from pulse_swarm.protocol.validation import check_authorised
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.retry import RETRY_SECONDS
from pulse_swarm.swarm.access import RunAccessPolicy
from pulse_swarm.swarm.membership import Membership

# One peer is asked at a time. Another that reports the same head is asked too if that takes longer than this.
HEDGE_SECONDS = 2.0


@dataclass(eq=False)
class HeaderSync:
    """Adds the histories that peers report to the chain, so that `ChainSync` can choose among them."""

    chain: Chain
    transport: Transport
    access: RunAccessPolicy
    membership: Membership
    changes: Condition

    def __post_init__(self) -> None:
        self._busy: set[str] = set()
        self._invalid_heads = FIFOCache[str, tuple[str, str | None]](MAX_PEERS)  # with our orders' digest at the time

    def heads(self) -> dict[str, Position]:
        """Returns the best commits of the live trainers and bootstraps, which alone hold all of a history's blobs."""
        statuses = self.membership.live("trainer", "bootstrap")
        return {peer: best for peer, status in statuses.items() if (best := status.best)}

    def unknown_heads(self) -> dict[str, Position]:
        """Returns the commit to ask each peer for. Its final one comes first, as that vouches for the rounds before."""
        peers = self.membership.live("trainer", "bootstrap")
        finals = {peer: final for peer in peers if (final := self._final_of(peer))}
        unknown = ((peer, head) for peer, head in (self.heads() | finals).items() if head.commit not in self.chain)
        return {p: head for p, head in unknown if self._invalid_heads.get(p) != (head.commit, self.chain.orders.digest)}

    async def serve(self) -> None:
        await self.transport.serve(COMMITS, self._on_commits)

    async def keep_syncing(self) -> None:
        asked: dict[str, float] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                asked = {head: when for head, when in asked.items() if now() - when < HEDGE_SECONDS}
                unknown = self.unknown_heads()
                for peer, head in unknown.items():
                    if peer not in self._busy and head.commit not in asked and self._can_validate(peer):
                        self._busy.add(peer)
                        asked[head.commit] = now()
                        tasks.create_task(
                            self._sync_with(peer, head, self._orders_of(peer), head == self._final_of(peer))
                        )
                await (self.changes.wait(HEDGE_SECONDS / 2) if unknown else self.changes.wait())

    def _orders_of(self, peer: str) -> str | None:
        return self.membership.peer_table.records[peer].status.body.orders

    def _final_of(self, peer: str) -> Position | None:
        """Returns a peer's final commit, if this node lacks it and no rollback has come since."""
        chain, finality = self.chain, self.membership.peer_table.records[peer].status.body.finality
        if finality is None or finality.body.position.commit in chain or finality.body.epoch != chain.orders.epoch:
            return None
        return finality.body.position if chain.is_newer(finality) else None

    def _can_validate(self, peer: str) -> bool:
        return self.access.has_orders_of(peer, self._orders_of(peer)) and not self.chain.lacks_anchor

    async def _sync_with(self, peer: str, head: Position, its_orders: str | None, is_final: bool) -> None:
        chain, own = self.chain, self.membership.own.best
        expected = head.round - (own.round if own else 0)
        check = None if is_final else partial(check_authorised, chain.run, chain.orders)
        try:
            await fetch_history(self.transport, peer, chain, head.commit, expected, check)
        except UnavailableError:
            await asyncio.sleep(HEDGE_SECONDS + RETRY_SECONDS)
        except PeerError as error:
            self._invalid_heads[peer] = head.commit, chain.orders.digest
            if its_orders == chain.orders.digest:  # or else it has yet to hear that its head is void
                self.transport.reject(peer, str(error))
        self._busy.remove(peer)
        self.changes.notify()

    async def _on_commits(self, _peer: str, request: CommitsRequest) -> Commits:
        if request.newest not in self.chain or request.newest == self.chain.root.id:
            raise RefusedError("that commit is not here")
        headers = islice(self.chain.ancestry(self.chain[request.newest]), request.count)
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
            if check:
                check(commit)
            missing.append(commit)
            wanted = commit.body.parent
    for commit in reversed(missing):
        chain.add(commit)
