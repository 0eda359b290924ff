"""Moving a node along the best history. Joining late, restarting, a fork and an ordinary round are all this."""

import asyncio
from itertools import islice
from typing import Protocol

from pulse_swarm.errors import PatchError, PeerError, UnavailableError
from pulse_swarm.events import EventLog
from pulse_swarm.net.rpc import Rpc
from pulse_swarm.protocol.chain import Chain, Link, preferred
from pulse_swarm.protocol.messages import Commit, Manifest, Position
from pulse_swarm.protocol.methods import COMMITS, DESCRIBE, Commits, CommitsRequest, Description, Nothing
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.swarm.changes import Changes
from pulse_swarm.swarm.fetching import RETRY_SECONDS, Fetcher, fetch_history
from pulse_swarm.swarm.presence import Presence


class Holder(Protocol):
    """Whatever a role keeps in step with the chain."""

    hashes_weights: bool

    async def advance(self, commit: Signed[Commit]) -> None:
        """Moves on by one commit, or raises and stays where it is."""

    async def rewind(self, to: Link) -> Link:
        """Goes back to `to` or to any of its ancestors, and says which."""


class Follower:
    def __init__(
        self,
        run: Signed[Manifest],
        folder: StateFolder,
        rpc: Rpc,
        presence: Presence,
        fetcher: Fetcher,
        events: EventLog,
        changes: Changes,
    ) -> None:
        self.chain = Chain(run)
        self.head = self.chain.root
        self.stored = folder.load_head(self.chain)
        """The best commit on disk. After a restart `head` has to be brought there first."""
        self._run = run
        self._folder = folder
        self._rpc = rpc
        self._presence = presence
        self._fetcher = fetcher
        self._events = events
        self._changes = changes
        self._asked: dict[str, str] = {}  # peer -> the head whose history it was last asked for

    @property
    def finished(self) -> bool:
        return self.head.round >= self._run.body.settings.rounds

    def target(self) -> Link:
        return self.chain.choose([self.head.id, self.stored.id, *(head.commit for head in self._heads().values())])

    def knows_every_head(self) -> bool:
        return all(head.commit in self.chain for head in self._heads().values())

    def is_behind(self) -> bool:
        return self.target() != self.head

    def publish(self, commit: Signed[Commit]) -> None:
        """Takes in this node's own commit, whose blobs are stored already."""
        self._store(self.chain.add(commit))
        self._changes.notify()

    def arrive(self, holder: Holder, link: Link) -> None:
        """Records, and tells the swarm, that `holder` is at `link`."""
        self.head = link
        self._presence.head = link.position
        self._events.emit(
            "synced" if holder.hashes_weights else "mirrored",
            round=link.round,
            commit=link.id,
            weights_hash=link.weights_hash,
            contributors=link.contributors,
            received_bytes=dict(self._fetcher.received),
            dense_bytes=dict(self._fetcher.dense),
        )
        self._changes.notify()

    async def catch_up(self, holder: Holder) -> None:
        while (target := self.target()) != self.head:
            try:
                await self._walk(holder, target)
            except UnavailableError:
                self._events.waiting(f"a peer that holds round {self.head.round + 1}")
                await asyncio.sleep(RETRY_SECONDS)

    async def serve(self) -> None:
        await self._rpc.serve(DESCRIBE, self._on_describe)
        await self._rpc.serve(COMMITS, self._on_commits)

    async def keep_learning(self) -> None:
        """Fetches the commits behind every head that a trainer or entry point reports."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                heads = self._heads()
                self._asked = {peer: head for peer, head in self._asked.items() if peer in heads}
                for peer, head in heads.items():
                    if head.commit not in self.chain and self._asked.get(peer) != head.commit:
                        self._asked[peer] = head.commit
                        tasks.create_task(self._learn(peer, head.commit, head.round - self.stored.round))
                await self._changes.wait()

    def _heads(self) -> dict[str, Position]:
        """Only trainers' and entry points' count: they alone hold all that it takes to get there."""
        return {
            peer: status.head for peer, status in self._presence.live("trainer", "bootstrap").items() if status.head
        }

    async def _learn(self, peer: str, head: str, expected: int) -> None:
        try:
            await fetch_history(self._rpc, peer, self.chain, head, expected)
            self._changes.notify()
        except UnavailableError:
            self._asked.pop(peer, None)
        except PeerError as error:
            self._rpc.reject(peer, str(error))

    async def _walk(self, holder: Holder, target: Link) -> None:
        fork = self.chain.fork_point(self.head, target)
        if fork != self.head:
            self._events.emit("fork", round=fork.round, lost_rounds=self.head.round - fork.round)
            self.head = await holder.rewind(fork)
        route = self.chain.between(self.head, target)
        for done, link in enumerate(route):
            assert link.commit is not None
            if len(route) > 1:
                self._events.working(f"catching up to round {target.round}", done, len(route))
            else:
                self._events.working(f"applying round {link.round}")
            try:
                await holder.advance(link.commit)
            except (PeerError, PatchError) as error:
                self.chain.refuse(link.id)
                self.stored = self.chain.choose([self.stored.id])
                self._rpc.reject(link.commit.author, f"the commit of round {link.round}: {error}")
                return
            self.head = link
            if link.round > fork.round:  # the rounds before it were reported the first time through
                self._store(link)
                self.arrive(holder, link)

    def _store(self, link: Link) -> None:
        assert link.commit is not None
        self._folder.save_commit(link.commit)
        if link != self.stored and preferred([link, self.stored]) == link:
            self._folder.set_note("head", link.id)
            self.stored = link

    async def _on_describe(self, _peer: str, _request: Nothing) -> Description:
        return Description(run=self._run, head=self.stored.id)

    async def _on_commits(self, _peer: str, request: CommitsRequest) -> Commits:
        if request.newest not in self.chain or request.newest == self.chain.root.id:
            raise UnavailableError("that commit is not here")
        links = islice(self.chain.ancestry(self.chain[request.newest]), request.count)
        return Commits(commits=tuple(link.commit for link in links if link.commit))
