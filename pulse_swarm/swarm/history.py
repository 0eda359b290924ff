"""Learning the commits behind the heads that peers report, and telling them this node's."""

import asyncio
from itertools import islice

from pulse_swarm.changes import Changes, now
from pulse_swarm.errors import CutOffError, PeerError, RefusedError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Commit, Position
from pulse_swarm.protocol.methods import COMMITS, MAX_COMMITS_PER_REPLY, Commits, CommitsRequest
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.presence import Presence

# One peer is asked at a time. Another that reports the same head is asked too if that takes longer than this.
SECOND_OPINION_SECONDS = 2.0
RETRY_SECONDS = 1.0


class History:
    def __init__(self, chain: Chain, transport: Transport, presence: Presence, changes: Changes) -> None:
        self._chain = chain
        self._transport = transport
        self._presence = presence
        self._changes = changes
        self._busy: set[str] = set()
        self._lied_about: dict[str, str] = {}

    def heads(self) -> dict[str, Position]:
        """Only trainers' and bootstraps' count: they alone hold all that it takes to get there."""
        statuses = self._presence.live("trainer", "bootstrap")
        return {peer: best for peer, status in statuses.items() if (best := status.best)}

    def unknown_heads(self) -> dict[str, Position]:
        heads = self.heads().items()
        return {
            p: head for p, head in heads if head.commit not in self._chain and self._lied_about.get(p) != head.commit
        }

    async def serve(self) -> None:
        await self._transport.serve(COMMITS, self._on_commits)

    async def keep_learning(self) -> None:
        asked: dict[str, float] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                asked = {head: when for head, when in asked.items() if now() - when < SECOND_OPINION_SECONDS}
                unknown = self.unknown_heads()
                for peer, head in unknown.items():
                    if peer not in self._busy and head.commit not in asked:
                        self._busy.add(peer)
                        asked[head.commit] = now()
                        tasks.create_task(self._learn(peer, head))
                await (self._changes.wait(SECOND_OPINION_SECONDS / 2) if unknown else self._changes.wait())

    async def _learn(self, peer: str, head: Position) -> None:
        own = self._presence.own.best
        try:
            await fetch_history(self._transport, peer, self._chain, head.commit, head.round - (own.round if own else 0))
        except UnavailableError:
            await asyncio.sleep(SECOND_OPINION_SECONDS + RETRY_SECONDS)
        except PeerError as error:
            self._lied_about[peer] = head.commit
            self._transport.reject(peer, str(error))
        self._busy.remove(peer)
        self._changes.notify()

    async def _on_commits(self, _peer: str, request: CommitsRequest) -> Commits:
        if request.newest not in self._chain or request.newest == self._chain.root.id:
            raise RefusedError("that commit is not here")
        links = islice(self._chain.ancestry(self._chain[request.newest]), request.count)
        return Commits(commits=tuple(link.commit for link in links if link.commit))


async def fetch_history(transport: Transport, peer: str, chain: Chain, newest: str, expected: int) -> None:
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
            missing.append(commit)
            wanted = commit.body.parent
    for commit in reversed(missing):
        chain.add(commit)
