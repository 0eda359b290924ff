"""Downloading the blobs that lead from a node's head to a better commit, around those that no peer serves."""

from collections import Counter
from dataclasses import dataclass

from pulse_swarm.errors import RefusedError, UnavailableError
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import Role, Snapshot
from pulse_swarm.protocol.route import Route, plan_route
from pulse_swarm.swarm.fetching import Fetcher
from pulse_swarm.swarm.gc import GarbageCollector

TRIES_BEFORE_DETOUR = 3


@dataclass(eq=False)
class RouteFetcher:
    """Plans a route and fetches its blobs. It counts failures, so that a later plan avoids what keeps failing."""

    chain: Chain
    role: Role
    fetcher: Fetcher
    collector: GarbageCollector
    events: EventLog

    def __post_init__(self) -> None:
        self.last_failed = self.chain.root
        self._failures: Counter[str | Snapshot] = Counter()

    async def fetch(self, head: CommitHeader, target: CommitHeader) -> Route | None:
        """Returns a stored route, or None if a detour can be tried at once. Raises `UnavailableError` to wait first."""
        gaps = {piece for piece, failures in self._failures.items() if failures >= TRIES_BEFORE_DETOUR}
        snapshots, is_held = self.collector.known_snapshots(), self.fetcher.blobs.__contains__
        route = plan_route(self.chain, head, target, snapshots, role=self.role, is_held=is_held, gaps=gaps)
        if route is None:
            self._failures.clear()
            raise UnavailableError("every route has a gap")
        piece: str | Snapshot = route.snapshot or route.start.id
        try:
            if route.snapshot:
                await self.fetcher.snapshot(route.snapshot, route.start.round)
            for done, header in enumerate(route.headers):
                piece = header.id
                if len(route.headers) > 1:
                    self.events.working(f"fetching the rounds up to {target.round}", done, len(route.headers))
                if self.role != "trainer":  # a trainer computes the patch
                    await self.fetcher.patch(header, target.round - header.round)
                if self.role != "rollout":
                    await self.fetcher.sums(header)
        except UnavailableError as error:
            self.last_failed = header = self.chain[piece] if isinstance(piece, str) else route.start
            self.events.waiting(f"round {header.round} from {self.fetcher.named(self.fetcher.holders_of(header))}")
            self._failures[piece] += TRIES_BEFORE_DETOUR if isinstance(error, RefusedError) else 1
            if self._failures[piece] < TRIES_BEFORE_DETOUR:
                raise
            return None
        self._failures.clear()
        return route
