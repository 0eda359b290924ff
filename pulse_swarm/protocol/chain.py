"""The tree of commits that a node knows, and the rule that picks one history from it."""

from collections.abc import Collection, Iterable, Iterator

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.checks import check_commit
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import Commit, Contribution, Finality, Manifest
from pulse_swarm.protocol.orders import Orders
from pulse_swarm.protocol.wire import Signed


def preferred(links: Iterable[Link]) -> Link:
    """Fork choice: the later epoch, then more work, then the lower id."""
    return min(links, key=lambda link: (-link.epoch, -link.work, link.id))


class Chain:
    """The commits, the orders and the finality that a node knows."""

    def __init__(self, run: Signed[Manifest]) -> None:
        self.run = run
        self.orders = Orders(run)
        self.root = Link(run.id, run.body.weights_hash)
        self.finality: Signed[Finality] | None = None
        self.final = self.root
        """The latest final commit, less what a rollback has undone since. Every history that counts includes it."""
        self._links = {run.id: self.root}  # parents come before their children
        self._refused: set[str] = set()
        self._void: set[str] = set()  # what is refused or against orders, and everything built on it

    def __contains__(self, commit_id: str) -> bool:
        return commit_id in self._links

    def __getitem__(self, commit_id: str) -> Link:
        return self._links[commit_id]

    def commits(self) -> list[Signed[Commit]]:
        """Every known commit, on any branch."""
        return [commit for link in self._links.values() if (commit := link.commit)]

    def add(self, commit: Signed[Commit]) -> Link:
        body = commit.body
        parent = self._links.get(body.parent)
        if parent is None:
            raise PeerError("a commit whose parent is unknown")
        check_commit(self.run, commit, parent.epoch, parent.round)
        if commit.id not in self._links:
            link = self._links[commit.id] = Link(commit.id, body.outcome.weights_hash, parent, commit)
            self._review() if link.id == self.orders.anchor else self._judge(link)
        return self._links[commit.id]

    def obey(self, orders: Orders) -> None:
        self.orders = orders
        self._review()

    def is_newer(self, finality: Signed[Finality]) -> bool:
        return self.finality is None or finality.body.rank > self.finality.body.rank

    def can_take(self, finality: Signed[Finality]) -> bool:
        """Whether a finality is newer than the chain's, and its commit and the order that began its epoch are here."""
        body = finality.body
        return self.is_newer(finality) and body.epoch <= self.orders.epoch and body.position.commit in self._links

    def finalise(self, finality: Signed[Finality]) -> None:
        """Takes a finality that `can_take` accepts."""
        self.finality = finality
        self._find_final()
        if self.final.id in self._void:
            self._review()

    @property
    def has_halted(self) -> bool:
        """Whether a pause or stop has taken effect, at the final commit."""
        body, orders = self.finality.body if self.finality else None, self.orders
        return body is not None and orders.halt > 0 and (body.epoch, body.halt) == (orders.epoch, orders.halt)

    @property
    def is_stopped(self) -> bool:
        """Whether the final commit is the run's last, on the organiser's order."""
        return self.orders.state == "stopped" and self.has_halted

    def is_after_final(self, link: Link) -> bool:
        """Whether `link` is the final commit, or is built on it."""
        return self.ancestor_at(link, self.final.round) is self.final

    @property
    def lacks_anchor(self) -> bool:
        """Then there is no telling which commits the orders have ruled out."""
        return self.orders.anchor is not None and self.orders.anchor not in self._links

    def refuse(self, commit_id: str) -> None:
        """Rules out a commit that proved wrong, and everything built on it."""
        self._refused.add(commit_id)
        self._review()

    def choose(self, heads: Iterable[str], avoiding: Collection[str] = ()) -> Link:
        """Returns the best history among those that end in `heads`.

        Each is cut short where it leaves the final commit's, before any void commit, and before any avoided one that
        is not final.
        """
        candidates = [self.root]
        for head in {head for head in heads if head in self._links}:
            link = self._links[head]
            if self.is_stopped or not self.is_after_final(link):
                link = self.fork_point(link, self.final)
            link = next(link for link in self.ancestry(link) if link.id not in self._void)
            for avoided in avoiding:
                if self.leads_to(avoided, link) and self._links[avoided].round > self.final.round:
                    link = self.ancestor_at(link, self._links[avoided].round - 1)
            candidates.append(link)
        return preferred(candidates)

    def ancestry(self, link: Link) -> Iterator[Link]:
        """From `link` itself back to the root."""
        yield link
        while link.parent:
            link = link.parent
            yield link

    def ancestor_at(self, link: Link, round_number: int) -> Link:
        """`link` itself, if it is not past that round."""
        return next(ancestor for ancestor in self.ancestry(link) if ancestor.round <= round_number)

    def leads_to(self, earlier: str, later: Link) -> bool:
        return earlier in self._links and self.ancestor_at(later, self._links[earlier].round).id == earlier

    def fork_point(self, one: Link, other: Link) -> Link:
        """The latest link that both histories have."""
        level = min(one.round, other.round)
        pairs = zip(
            self.ancestry(self.ancestor_at(one, level)), self.ancestry(self.ancestor_at(other, level)), strict=True
        )
        return next(left for left, right in pairs if left.id == right.id)

    def between(self, ancestor: Link, link: Link) -> list[Link]:
        """The links after `ancestor`, up to and including `link`, oldest first."""
        ancestry = self.ancestry(link)
        return [next(ancestry) for _ in range(link.round - ancestor.round)][::-1]

    def includes(self, head: Link, contribution: Signed[Contribution]) -> bool:
        parent = self._links.get(contribution.body.parent)
        return parent is not None and contribution in self.ancestor_at(head, parent.round + 1).contributions

    @property
    def _anchor(self) -> Link:
        return self._links.get(self.orders.anchor or "", self.root)

    def _find_final(self) -> None:
        if self.finality:
            link = self._links[self.finality.body.position.commit]
            is_rolled_back = self.finality.body.epoch < self.orders.epoch
            self.final = self.fork_point(link, self._anchor) if is_rolled_back else link

    def _review(self) -> None:
        self._find_final()
        vouched = {link.id for tip in (self._anchor, self.final) for link in self.ancestry(tip)}
        self._void = set()
        for link in self._links.values():
            self._judge(link, is_vouched=link.id in vouched)

    def _judge(self, link: Link, *, is_vouched: bool = False) -> None:
        is_against_orders = (
            not is_vouched and not self.lacks_anchor and self.orders.voids(link.epoch, link.contributors)
        )
        if is_against_orders or link.id in self._refused or (link.parent and link.parent.id in self._void):
            self._void.add(link.id)
