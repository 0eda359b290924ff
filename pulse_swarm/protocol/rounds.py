"""One round as one trainer sees it: a state machine that takes events and the time, and returns actions.

    announce -> plan -> sum the shards -> preview the outer step -> commit

Messages may be lost, repeated or reordered: a trainer repeats what it has to say until the round is over. It is over
when the trainer adopts any commit, and the trainer then drops this machine and opens the next.
"""

from dataclasses import dataclass
from statistics import median_low
from typing import cast

from blake3 import blake3

from pulse_swarm.protocol.chain import Link
from pulse_swarm.protocol.checks import check_round_message
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.messages import (
    MAX_CONTRIBUTORS,
    BlobRef,
    Commit,
    Contribution,
    Manifest,
    Outcome,
    Plan,
    RoundMessage,
    ShardSum,
    authors,
    total_steps,
)
from pulse_swarm.protocol.round_io import Action, Event, Peers, Preview, Previewed, Publish, Reduce, Reduced, Send
from pulse_swarm.protocol.wire import Signed, sign

DEADLINE_PACES = 1.5
RESEND_SECONDS = 5.0


@dataclass(frozen=True)
class Wait:
    what: str
    whom: tuple[str, ...] = ()


class Round:
    def __init__(self, identity: Identity, run: Signed[Manifest], parent: Link, now: float) -> None:
        self.parent = parent
        self._identity = identity
        self._me = identity.peer_id
        self._run = run
        self._rules = run.body.settings.swarm
        self._opened = now
        self._peers = Peers(frozenset(), frozenset())
        self._announced: dict[str, Signed[Contribution]] = {}
        self._plan: Signed[Plan] | None = None
        self._since: float | None = None  # when the round became ready for a plan, or the plan was adopted
        self._sums: dict[tuple[str, int], Signed[ShardSum]] = {}  # by (owner, shard); may arrive before their plan
        self._previewing = False
        self._sent: dict[tuple[str, str], float] = {}  # (peer, message id) -> when

    def handle(self, event: Event, now: float) -> list[Action]:
        """Raises `PeerError`, and changes nothing, if the event is a message that breaks the rules."""
        actions = self._absorb(event, now)
        if (plan := self._propose(now)) is not None:
            actions += self._adopt(plan, now)
        return [*actions, *self._preview(), *self._sends(now)]

    @property
    def deadline(self) -> float | None:
        """When the round closes without those still training. There is none while nobody is kept waiting.

        It rests on how fast trainers work, never on how long rounds took: that would ratchet up.
        """
        if not self._announced:
            return None
        latest = {c.author: c for c in self.parent.contributions} | self._announced
        pace = median_low(contribution.body.pace_seconds for contribution in latest.values())
        return self._opened + DEADLINE_PACES * pace + self._rules.grace_seconds

    def waiting_for(self) -> Wait:
        if self._plan is None:
            if missing := self._quorum_shortfall():
                return Wait(f"{missing} more trainer{'s' * (missing > 1)} to start the run")
            if awaited := self._awaited():
                return Wait("contributions", awaited)
            return Wait("the plan", tuple(self._candidates()[:1]))
        if owners := self._owners_awaited():
            return Wait("summed shards", owners)
        return Wait("the commit", (self._plan.author,))

    def _absorb(self, event: Event, now: float) -> list[Action]:
        match event:
            case Peers():
                self._peers = event
            case Reduced() if self._plan and event.plan == self._plan.id:
                body = ShardSum(
                    run=self._run.id, parent=self.parent.id, plan=event.plan, shard=event.shard, blob=event.blob
                )
                self._sums[self._me, event.shard] = sign(self._identity, body)
            case Previewed() if self._plan and event.plan == self._plan.id and self._plan.author == self._me:
                return [Publish(self._commit(self._plan.body, event.sums, event.outcome))]
            case Signed() if event.body.parent == self.parent.id:
                check_round_message(self._run, event)
                return self._hear(event, now)
        return []

    def _hear(self, message: RoundMessage, now: float) -> list[Action]:
        match message.body:
            case Contribution():
                self._announced[message.author] = cast(Signed[Contribution], message)
            case ShardSum(shard=shard):
                self._sums[message.author, shard] = cast(Signed[ShardSum], message)
            case Plan():
                plan = cast(Signed[Plan], message)
                if self._plan is None or self._precedence(plan) < self._precedence(self._plan):
                    return self._adopt(plan, now)
        return []

    def _propose(self, now: float) -> Signed[Plan] | None:
        """The first candidate plans at once, and each later one after one more timeout without progress."""
        if self._me not in self._announced:
            return None
        candidates = self._candidates()
        turn = candidates.index(self._me)
        if self._plan is None:
            if self._quorum_shortfall() or (self._awaited() and now < cast(float, self.deadline)):
                self._since = None
                return None
            self._since = now if self._since is None else self._since
            return self._new_plan(candidates, 0) if now >= self._since + turn * self._rules.grace_seconds else None

        attempt = self._plan.body.attempt + 1
        if turn == 0 and not all(map(self._is_live, authors(self._plan.body.contributions))):
            return self._new_plan(candidates, attempt)
        stalling = set(self._owners_awaited() or [self._plan.author]) - {self._me}
        # A trainer that waits only for itself goes last, and alone: its retries would restart everybody's timeout.
        turn = turn if stalling else len(candidates)
        if now >= cast(float, self._since) + (turn + 1) * self._rules.exchange_timeout_seconds:
            return self._new_plan([peer for peer in candidates if peer not in stalling] if stalling else [], attempt)
        return None

    def _new_plan(self, ranked: list[str], attempt: int) -> Signed[Plan]:
        members = [self._me, *(peer for peer in ranked if peer != self._me)][:MAX_CONTRIBUTORS]
        body = Plan(
            run=self._run.id,
            parent=self.parent.id,
            attempt=attempt,
            contributions=tuple(self._announced[peer] for peer in sorted(members)),
            owners=tuple(members[shard % len(members)] for shard in range(self._rules.shards)),
        )
        return sign(self._identity, body)

    def _adopt(self, plan: Signed[Plan], now: float) -> list[Action]:
        self._plan, self._since, self._previewing = plan, now, False
        return [
            Reduce(plan.id, shard, tuple((c.author, c.body.shards[shard]) for c in plan.body.contributions))
            for shard, owner in enumerate(plan.body.owners)
            if owner == self._me
        ]

    def _preview(self) -> list[Action]:
        if self._plan is None or self._previewing or self._owners_awaited():
            return []
        self._previewing = True
        plan = self._plan.body
        sums = tuple((owner, self._sums[owner, shard].body.blob) for shard, owner in enumerate(plan.owners))
        return [Preview(self._plan.id, sums, total_steps(plan.contributions))]

    def _commit(self, plan: Plan, sums: tuple[BlobRef, ...], outcome: Outcome) -> Signed[Commit]:
        body = Commit(
            run=self._run.id,
            parent=self.parent.id,
            epoch=self.parent.epoch,
            round=self.parent.round + 1,
            contributions=plan.contributions,
            sums=sums,
            outcome=outcome,
        )
        return sign(self._identity, body)

    def _sends(self, now: float) -> list[Action]:
        messages: list[RoundMessage] = [self._announced[self._me]] if self._me in self._announced else []
        if self._plan:
            messages += [self._plan] if self._plan.author == self._me else []
            messages += [s for s in self._sums.values() if s.author == self._me and s.body.plan == self._plan.id]
        due = [
            Send(peer, message)
            for peer in sorted(self._peers.at_head)
            for message in messages
            if (peer, message.id) not in self._sent or now >= self._sent[peer, message.id] + RESEND_SECONDS
        ]
        self._sent |= {(send.peer, send.message.id): now for send in due}
        return [*due]

    def _rank(self, peer: str) -> bytes:
        return blake3(f"{self._run.id}:{self.parent.epoch}:{self.parent.round + 1}:{peer}".encode()).digest()

    def _precedence(self, plan: Signed[Plan]) -> tuple[int, bytes]:
        """Lower is better: the later attempt, then the better-ranked proposer."""
        return -plan.body.attempt, self._rank(plan.author)

    def _is_live(self, peer: str) -> bool:
        return peer == self._me or peer in self._peers.live

    def _candidates(self) -> list[str]:
        """Those who may propose, best first. Having announced, they are not busy with an inner step."""
        return sorted(filter(self._is_live, self._announced), key=self._rank)

    def _awaited(self) -> tuple[str, ...]:
        """The last round's contributors count although they may still be applying its commit."""
        expected = self._peers.at_head | (self._peers.live & set(self.parent.contributors))
        return tuple(sorted(expected - self._announced.keys()))

    def _quorum_shortfall(self) -> int:
        return max(0, self._rules.min_trainers - len(self._candidates())) if self.parent.round == 0 else 0

    def _owners_awaited(self) -> tuple[str, ...]:
        assert self._plan is not None
        done = {key for key, total in self._sums.items() if total.body.plan == self._plan.id}
        return tuple(
            sorted({owner for shard, owner in enumerate(self._plan.body.owners) if (owner, shard) not in done})
        )
