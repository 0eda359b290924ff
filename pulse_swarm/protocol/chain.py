"""The tree of commits that a node knows, and the fork choice that picks one history from it."""

from collections.abc import Collection, Iterable, Iterator

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import Manifest
from pulse_swarm.protocol.messages import Commit, Contribution, Finality
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.protocol.validation import check_commit
from pulse_swarm.protocol.wire import Signed


def preferred(headers: Iterable[CommitHeader]) -> CommitHeader:
    """Returns the winner of fork choice: the later epoch, then more work, then the lower id."""
    return min(headers, key=lambda header: (-header.epoch, -header.work, header.id))


class Chain:
    """The commits, the orders and the finality that a node knows."""

    def __init__(self, run: Signed[Manifest]) -> None:
        self.run = run
        self.orders = OrderLog(run)
        self.root = CommitHeader(run.id, run.body.weights_hash)
        self.finality: Signed[Finality] | None = None
        self.final = self.root
        """The latest final commit, less what a rollback has undone since. Every history that counts includes it."""
        self._headers = {run.id: self.root}  # parents come before their children
        self._refused: set[str] = set()
        self._void: set[str] = set()  # what is refused or against orders, and everything built on it

    def __contains__(self, commit_id: str) -> bool:
        return commit_id in self._headers

    def __getitem__(self, commit_id: str) -> CommitHeader:
        return self._headers[commit_id]

    def commits(self) -> list[Signed[Commit]]:
        """Returns every known commit, on any branch."""
        return [commit for header in self._headers.values() if (commit := header.commit)]

    def add(self, commit: Signed[Commit]) -> CommitHeader:
        body = commit.body
        parent = self._headers.get(body.parent)
        if parent is None:
            raise PeerError("a commit whose parent is unknown")
        check_commit(self.run, commit, parent.epoch, parent.round)
        if commit.id not in self._headers:
            header = self._headers[commit.id] = CommitHeader(commit.id, body.outcome.weights_hash, parent, commit)
            self._revalidate() if header.id == self.orders.anchor else self._validate(header)
        return self._headers[commit.id]

    def set_orders(self, orders: OrderLog) -> None:
        self.orders = orders
        self._revalidate()

    def is_newer(self, finality: Signed[Finality]) -> bool:
        return self.finality is None or finality.body.rank > self.finality.body.rank

    def can_finalise(self, finality: Signed[Finality]) -> bool:
        """Returns whether a finality is newer than the chain's, and its commit and its epoch's order are here."""
        body = finality.body
        return self.is_newer(finality) and body.epoch <= self.orders.epoch and body.position.commit in self._headers

    def finalise(self, finality: Signed[Finality]) -> None:
        """Applies a finality that `can_finalise` accepts."""
        self.finality = finality
        self._find_final()
        if self.final.id in self._void:
            self._revalidate()

    @property
    def has_halted(self) -> bool:
        """Whether a pause or stop has taken effect, at the final commit."""
        body, orders = self.finality.body if self.finality else None, self.orders
        return body is not None and orders.halt > 0 and (body.epoch, body.halt) == (orders.epoch, orders.halt)

    @property
    def is_stopped(self) -> bool:
        """Whether the final commit is the run's last, on the organiser's order."""
        return self.orders.state == "stopped" and self.has_halted

    def is_after_final(self, header: CommitHeader) -> bool:
        """Returns whether `header` is the final commit, or is built on it."""
        return self.ancestor_at(header, self.final.round) is self.final

    @property
    def lacks_anchor(self) -> bool:
        """Whether the orders' anchor is missing. Without it, nobody can tell which commits they rule out."""
        return self.orders.anchor is not None and self.orders.anchor not in self._headers

    def refuse(self, commit_id: str) -> None:
        """Rules out a commit that proved wrong, and everything built on it."""
        self._refused.add(commit_id)
        self._revalidate()

    def choose(self, heads: Iterable[str], avoiding: Collection[str] = ()) -> CommitHeader:
        """Returns the best history among those that end in `heads`.

        Each is cut short where it leaves the final commit's, before any void commit, and before any avoided one that
        is not final.
        """
        candidates = [self.root]
        for head in {head for head in heads if head in self._headers}:
            header = self._headers[head]
            if self.is_stopped or not self.is_after_final(header):
                header = self.fork_point(header, self.final)
            header = next(header for header in self.ancestry(header) if header.id not in self._void)
            for avoided in avoiding:
                if self.leads_to(avoided, header) and self._headers[avoided].round > self.final.round:
                    header = self.ancestor_at(header, self._headers[avoided].round - 1)
            candidates.append(header)
        return preferred(candidates)

    def ancestry(self, header: CommitHeader) -> Iterator[CommitHeader]:
        """Yields the headers from `header` itself back to the root."""
        yield header
        while header.parent:
            header = header.parent
            yield header

    def ancestor_at(self, header: CommitHeader, round_number: int) -> CommitHeader:
        """Returns the ancestor in a round, or `header` itself if it is not past that round."""
        return next(ancestor for ancestor in self.ancestry(header) if ancestor.round <= round_number)

    def leads_to(self, earlier: str, later: CommitHeader) -> bool:
        return earlier in self._headers and self.ancestor_at(later, self._headers[earlier].round).id == earlier

    def fork_point(self, one: CommitHeader, other: CommitHeader) -> CommitHeader:
        """Returns the latest header that both histories have."""
        level = min(one.round, other.round)
        left, right = (self.ancestry(self.ancestor_at(header, level)) for header in (one, other))
        return next(a for a, b in zip(left, right, strict=True) if a.id == b.id)

    def between(self, ancestor: CommitHeader, header: CommitHeader) -> list[CommitHeader]:
        """Returns the headers after `ancestor`, up to and including `header`, oldest first."""
        ancestry = self.ancestry(header)
        return [next(ancestry) for _ in range(header.round - ancestor.round)][::-1]

    def includes(self, head: CommitHeader, contribution: Signed[Contribution]) -> bool:
        parent = self._headers.get(contribution.body.parent)
        return parent is not None and contribution in self.ancestor_at(head, parent.round + 1).contributions

    @property
    def _anchor(self) -> CommitHeader:
        return self._headers.get(self.orders.anchor or "", self.root)

    def _find_final(self) -> None:
        if self.finality:
            header = self._headers[self.finality.body.position.commit]
            is_rolled_back = self.finality.body.epoch < self.orders.epoch
            self.final = self.fork_point(header, self._anchor) if is_rolled_back else header

    def _revalidate(self) -> None:
        self._find_final()
        vouched = {header.id for tip in (self._anchor, self.final) for header in self.ancestry(tip)}
        self._void = set()
        for header in self._headers.values():
            self._validate(header, is_vouched=header.id in vouched)

    def _validate(self, header: CommitHeader, *, is_vouched: bool = False) -> None:
        is_exempt = is_vouched or self.lacks_anchor
        is_against_orders = (
            header.parent and not is_exempt and self.orders.voids(header.epoch, header.contributors, header.config)
        )
        if is_against_orders or header.id in self._refused or (header.parent and header.parent.id in self._void):
            self._void.add(header.id)
