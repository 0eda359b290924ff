"""Keeping the patches that lead to the round with the best held-out score."""

from contextlib import suppress
from dataclasses import dataclass
from random import Random

from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import BestRound, Snapshot
from pulse_swarm.protocol.methods import DESCRIBE, Nothing
from pulse_swarm.protocol.validation import check_snapshot
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.store.index import RECORDS, find_best, load_best, patches_to
from pulse_swarm.swarm.fetching import Fetcher
from pulse_swarm.swarm.membership import Membership


@dataclass(eq=False)
class BestRounds:
    """Tracks the best round of a node's history, and the best of its final rounds. They are usually the same."""

    chain: Chain
    folder: StateFolder
    transport: Transport
    membership: Membership
    fetcher: Fetcher
    random: Random

    def __post_init__(self) -> None:
        self._by_record = load_best(self.folder)
        self._inputs: object = None
        self._incoming: tuple[BlobRef, ...] = ()

    @property
    def rounds(self) -> tuple[BestRound, ...]:
        return tuple(self._by_record.values())

    @property
    def blobs(self) -> list[BlobRef]:
        """The blobs that garbage collection must keep."""
        return [*self._incoming, *(blob for best in self.rounds for blob in best.patches or ())]

    def update(self, head: CommitHeader) -> None:
        """Finds the best rounds again, if the history or the scores have changed."""
        chain, scores = self.chain, self.membership.scores.uncommitted()
        if self._inputs != (inputs := (head, chain.final, scores)):
            self._inputs, known = inputs, self.rounds
            for record, tip in zip(RECORDS, (head, chain.fork_point(head, chain.final)), strict=True):
                if best := find_best(self.folder, chain, tip, known, scores):
                    self._store(record, best)

    async def fetch_missing(self) -> None:
        """Asks one peer for the patches of a best round that was missed, or damaged."""
        peers = sorted(self.membership.live("trainer", "bootstrap"))
        lacking = {best.evaluation.commit for best in self.rounds if not self._holds(best)}
        if not lacking or not peers:
            return
        peer = self.random.choice(peers)
        try:
            with suppress(UnavailableError):
                for offer in (await self.transport.call(peer, DESCRIBE, Nothing())).best:
                    if offer.patches is not None and (commit := offer.evaluation.commit) in lacking:
                        await self._fetch(peer, commit, offer.patches)
        except PeerError as error:
            self.transport.reject(peer, str(error))
        finally:
            self._incoming = ()

    async def _fetch(self, peer: str, commit: str, patches: tuple[BlobRef, ...]) -> None:
        if commit not in self.chain:
            return
        self._check(self.chain[commit], patches)
        self._incoming = patches
        for blob in patches:
            await self.fetcher.file(blob, [peer])
        for record, best in list(self._by_record.items()):
            if best.evaluation.commit == commit:
                self._store(record, best.model_copy(update={"patches": patches}))

    def _check(self, header: CommitHeader, patches: tuple[BlobRef, ...]) -> None:
        """Raises unless the patches are those that the commits name, after at most one snapshot."""
        start = self.chain.ancestor_at(header, max(0, header.round - len(patches) + 1))
        snapshots = [Snapshot(commit=start.id, weights=blob) for blob in patches[:1]]
        for snapshot in snapshots:
            check_snapshot(self.chain.run.body, snapshot)
        if patches != patches_to(header, snapshots):
            raise PeerError("patches that do not lead to the best round")

    def _holds(self, best: BestRound) -> bool:
        return best.patches is not None and all(blob in self.folder.blobs for blob in best.patches)

    def _store(self, record: str, best: BestRound) -> None:
        if best != self._by_record.get(record):
            self.folder.set_record(record, best)
            self._by_record[record] = best
