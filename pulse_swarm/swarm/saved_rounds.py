"""The rounds that `save_every` keeps for good. Bootstraps hold them, and trainers only until the organiser's does."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import MAX_WANTED_ROUNDS, Role, Snapshot
from pulse_swarm.store.blobs import Blobs
from pulse_swarm.store.index import blobs_to


@dataclass(eq=False)
class SavedRounds:
    """Finds the blobs that lead to each saved round: an earlier snapshot, and the rounds since."""

    chain: Chain
    blobs: Blobs
    role: Role

    def __post_init__(self) -> None:
        self._whole: dict[str, tuple[str, tuple[BlobRef, ...]]] = {}  # by commit: the route's start, and its blobs

    def to_keep(self, head: CommitHeader, snapshots: Sequence[Snapshot]) -> list[tuple[BlobRef, ...]]:
        """Returns what is stored of the route to each saved round that this node is to hold, the latest first."""
        chain = self.chain
        if self.role == "rollout":
            return []
        wanted = chain.finality.body.wanted_rounds if chain.finality else ()
        saved = [
            header
            for header in self._saved_up_to(head)
            if self.role == "bootstrap" or header.round > chain.final.round or header.round in wanted
        ]
        self._whole = {header.id: self._whole[header.id] for header in saved if header.id in self._whole}
        starts = {snapshot.commit for snapshot in snapshots}
        return [self._stored_route(header, snapshots, starts) for header in saved]

    def lacking(self, head: CommitHeader, snapshots: Sequence[Snapshot]) -> list[CommitHeader]:
        """Returns the latest saved rounds that this node could not bring a trainer to."""
        starts = {snapshot.commit for snapshot in snapshots}

        def is_lacking(header: CommitHeader) -> bool:
            self._stored_route(header, snapshots, starts)
            return header.id not in self._whole

        return list(islice(filter(is_lacking, self._saved_up_to(head)), MAX_WANTED_ROUNDS))

    def _saved_up_to(self, head: CommitHeader) -> list[CommitHeader]:
        usual = self.chain.run.body.settings.save_interval
        return [
            header
            for header in self.chain.ancestry(head)
            if (every := header.config.save_every if header.config else usual)
            and header.round % every == 0
            and header.round > 0
        ]

    def _stored_route(
        self, header: CommitHeader, snapshots: Sequence[Snapshot], starts: set[str]
    ) -> tuple[BlobRef, ...]:
        """Remembers a route that is whole, since its commits would have to be read from disk again."""
        start = next(each.id for each in self.chain.ancestry(header) if each.id in starts or not each.parent)
        known_start, route = self._whole.pop(header.id, (None, ()))
        if known_start != start:
            blobs = blobs_to(header, snapshots, "bootstrap")
            route = tuple(takewhile(self.blobs.__contains__, blobs))
            if not all(blob in self.blobs for blob in blobs_to(header, snapshots, "bootstrap")):
                return route
        self._whole[header.id] = start, route
        return route
