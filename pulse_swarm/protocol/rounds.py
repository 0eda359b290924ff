"""One round as one trainer sees it: a state machine that takes events and the time, and returns actions.

    announce -> plan -> reduce-scatter -> all-gather -> preview the outer step -> commit

Messages may be lost, repeated or reordered: a trainer repeats what it has to say until the round is over. It is over
when the trainer adopts any commit, and the trainer then drops this machine and opens the next.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_low
from typing import cast

from blake3 import blake3

from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.manifest import ConfigRef, Manifest
from pulse_swarm.protocol.messages import (
    MAX_ATTEMPT,
    MAX_CONTRIBUTORS,
    Commit,
    Contribution,
    Plan,
    RoundMessage,
    ShardSum,
    Timing,
    authors,
    config_of,
    steps_in,
)
from pulse_swarm.protocol.round_events import (
    Action,
    AllGather,
    Event,
    Peers,
    Prefetch,
    Previewed,
    Publish,
    Reduce,
    Reduced,
    Send,
)
from pulse_swarm.protocol.validation import check_round_message
from pulse_swarm.protocol.wire import Signed, sign

DEADLINE_PACES = 1.5
# A trainer that takes this many times the median, and this much more, is slow: no round waits for it, and it sums no
# shard. It aims to be done in a share of the median, or else sends its work as the next round opens.
SLOW_PACES, SLOW_MARGIN_SECONDS, SLOW_AIM = 2.5, 1.0, 0.75
# Every so many rounds do wait for a trainer that has long been in none, so that even one that never keeps up counts.
PATIENT_ROUNDS = 4
RESEND_SECONDS = 5.0


@dataclass(frozen=True)
class Wait:
    """What a round waits for, and from which peers."""

    what: str
    whom: tuple[str, ...] = ()


class Round:
    """The state machine of one round's all-reduce and commit, for one trainer."""

    def __init__(
        self,
        identity: Identity,
        run: Signed[Manifest],
        parent: CommitHeader,
        now: float,
        epoch: int = 0,
        began: float | None = None,
        config: ConfigRef | None = None,
    ) -> None:
        """Opens the round `now`. It `began` when its parent commit arrived, which only its timing goes by."""
        self.parent, self.config = parent, config
        self._epoch = max(epoch, parent.epoch)
        self._identity = identity
        self._me = identity.peer_id
        self._run = run
        self._rules = run.body.settings.swarm
        self._opened, self._began = now, now if began is None else began
        self.peers = Peers(frozenset(), frozenset())
        self._announced: dict[str, Signed[Contribution]] = {}
        self._plan: Signed[Plan] | None = None
        self._since: float | None = None  # when the round became ready for a plan, or the plan was adopted
        self._first_planned = now
        self._missing_since: float | None = None  # since when a member of the plan has not been at the head
        self._pace = _median_pace(parent.contributions)
        self._sums: dict[tuple[str, int], Signed[ShardSum]] = {}  # by (owner, shard); may arrive before their plan
        self._previewing = False
        self._ranks: dict[str, bytes] = {}
        self._sent: dict[tuple[str, str], float] = {}  # (peer, message id) -> when

    def handle(self, event: Event, now: float) -> list[Action]:
        """Returns the actions after an event. An invalid message raises `PeerError`, and changes nothing."""
        actions = self._on_event(event, now)
        if (plan := self._propose(now)) is not None:
            actions += self._adopt(plan, now)
        return [*actions, *self._start_preview(), *self._send_due(now)]

    @property
    def deadline(self) -> float | None:
        """When the round closes without those still training. There is none while nobody is kept waiting.

        It rests on how fast trainers work, never on how long rounds took: that would ratchet up.
        """
        return self._opened + DEADLINE_PACES * self._pace + self._rules.grace_seconds if self._announced else None

    @property
    def has_quorum(self) -> bool:
        return not self._quorum_shortfall()

    def last_step_by(self, own_pace: float) -> float | None:
        """Returns when a trainer of this pace should have taken its last step, to leave time to announce."""
        if self._is_slow(own_pace) and self.peers.live:
            return self._opened + SLOW_AIM * self._pace
        return self.deadline and self.deadline - self._rules.grace_seconds / 2

    def waiting_for(self) -> Wait:
        if self._plan is None:
            if missing := self._quorum_shortfall():
                return Wait(f"{missing} more trainer{'s' * (missing > 1)} to start the run")
            if awaited := self.awaited():
                return Wait("contributions", awaited)
            return Wait("the plan", tuple(self._candidates()[:1]))
        if owners := self._owners_awaited():
            return Wait("summed shards", owners)
        return Wait("the commit", (self._plan.author,))

    def samples_of(self, peer: str) -> int:
        return self._announced[peer].body.samples if peer in self._announced else 0

    def _on_event(self, event: Event, now: float) -> list[Action]:
        match event:
            case Peers():
                self.peers = event
            case Reduced() if self._plan and event.plan == self._plan.id:
                body = ShardSum(
                    run=self._run.id, parent=self.parent.id, plan=event.plan, shard=event.shard, blob=event.blob
                )
                self._sums[self._me, event.shard] = sign(self._identity, body)
            case Previewed() if self._plan and event.plan == self._plan.id and self._plan.author == self._me:
                return [Publish(self._commit(self._plan.body, event, now))]
            case Signed() if event.body.parent == self.parent.id:
                check_round_message(self._run, event)
                return self._on_message(event, now)
        return []

    def _on_message(self, message: RoundMessage, now: float) -> list[Action]:
        match message.body:
            case Contribution(config=config) if config != self.config:  # one of the two has yet to hear of an amendment
                pass
            case Plan(contributions=parts) if config_of(parts) != self.config:
                pass
            case Contribution(shards=shards):
                is_new = message.author not in self._announced
                self._announced[message.author] = cast(Signed[Contribution], message)
                self._pace = _median_pace([*self.parent.contributions, *self._announced.values()])
                if is_new and self._plan is None and message.author != self._me:
                    return [Prefetch(shard, (message.author, shards[shard])) for shard in self._likely_shards()]
            case ShardSum(shard=shard, blob=blob) as total:
                known = self._sums.get((message.author, shard))
                self._sums[message.author, shard] = cast(Signed[ShardSum], message)
                owner = self._plan.body.owners[shard] if self._plan and self._plan.id == total.plan else None
                if message.author == owner and not (known and known.body.plan == total.plan):
                    return [Prefetch(shard, (message.author, blob))]
            case Plan():
                plan = cast(Signed[Plan], message)
                if self._plan is None or self._precedence(plan) < self._precedence(self._plan):
                    return self._adopt(plan, now)
        return []

    def _propose(self, now: float) -> Signed[Plan] | None:
        """Returns a new plan if it is this trainer's turn. Each candidate waits one timeout more than the last."""
        if self._me not in self._announced:
            return None
        candidates = self._candidates()
        turn = candidates.index(self._me)
        if self._plan is None:
            if self._quorum_shortfall() or (now < cast(float, self.deadline) and self.awaited()):
                self._since = None
                return None
            self._since = now if self._since is None else self._since
            return self._new_plan(candidates, 0) if now >= self._since + turn * self._rules.grace_seconds else None

        attempt = min(self._plan.body.attempt + 1, MAX_ATTEMPT)
        if not self.peers.barred.isdisjoint(authors(self._plan.body.contributions)):  # perhaps nobody else knows
            return self._new_plan(list(filter(self._is_at_head, candidates)), attempt)
        missing = [peer for peer in authors(self._plan.body.contributions) if not self._is_at_head(peer)]
        self._missing_since = (now if self._missing_since is None else self._missing_since) if missing else None
        if self._missing_since is not None:
            # One that is live but has moved on most likely has a commit, which is on its way here.
            turns = turn + all(map(self._is_live, missing))
            if now >= self._missing_since + turns * self._rules.grace_seconds:
                return self._new_plan(list(filter(self._is_at_head, candidates)), attempt)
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
            owners=self._owners_among(members),
        )
        return sign(self._identity, body)

    def _owners_among(self, members: list[str]) -> tuple[str, ...]:
        owners = [peer for peer in members if not self._is_slow(self._pace_of(peer))] or members
        return tuple(owners[shard % len(owners)] for shard in range(self._rules.shards))

    def _likely_shards(self) -> list[int]:
        """Returns the shards that this trainer will own if all awaited ones announce in time, and it keeps its pace."""
        own = [c for c in (*self.parent.contributions, *self._announced.values()) if c.author == self._me]
        if not own or self._is_slow(own[-1].body.pace_seconds):
            return []
        members = sorted({self._me, *self._candidates(), *self.awaited()}, key=self._rank)
        return [shard for shard, owner in enumerate(self._owners_among(members)) if owner == self._me]

    def _adopt(self, plan: Signed[Plan], now: float) -> list[Action]:
        self._first_planned = self._first_planned if self._plan else now
        self._plan, self._since, self._missing_since, self._previewing = plan, now, None, False
        parts = plan.body.contributions
        return [
            Reduce(plan.id, shard, tuple((c.author, c.body.shards[shard]) for c in parts), steps_in(parts))
            for shard, owner in enumerate(plan.body.owners)
            if owner == self._me
        ]

    def _start_preview(self) -> list[Action]:
        if self._plan is None or self._previewing or self._owners_awaited():
            return []
        self._previewing = True
        plan = self._plan.body
        sums = tuple((owner, self._sums[owner, shard].body.blob) for shard, owner in enumerate(plan.owners))
        return [AllGather(self._plan.id, sums, plan.contributions, is_proposer=self._plan.author == self._me)]

    def _commit(self, plan: Plan, previewed: Previewed, now: float) -> Signed[Commit]:
        body = Commit(
            run=self._run.id,
            parent=self.parent.id,
            epoch=self._epoch,
            round=self.parent.round + 1,
            contributions=plan.contributions,
            sums=previewed.sums,
            outcome=previewed.outcome,
            attestations=previewed.attestations,
            timing=Timing(seconds=now - self._began, exchange_seconds=now - self._first_planned),
        )
        return sign(self._identity, body)

    def _send_due(self, now: float) -> list[Action]:
        messages: list[RoundMessage] = [self._announced[self._me]] if self._me in self._announced else []
        if self._plan:
            messages += [self._plan] if self._plan.author == self._me else []
            messages += [s for s in self._sums.values() if s.author == self._me and s.body.plan == self._plan.id]
        due = [
            Send(peer, message)
            for peer in sorted(self.peers.at_head)
            for message in messages
            if (peer, message.id) not in self._sent or now >= self._sent[peer, message.id] + RESEND_SECONDS
        ]
        self._sent |= {(send.peer, send.message.id): now for send in due}
        return [*due]

    def _rank(self, peer: str) -> bytes:
        if peer not in self._ranks:
            drawn = f"{self._run.id}:{self._epoch}:{self.parent.round + 1}:{peer}"
            self._ranks[peer] = blake3(drawn.encode()).digest()
        return self._ranks[peer]

    def _precedence(self, plan: Signed[Plan]) -> tuple[int, bytes]:
        """Returns a plan's sort key. Lower is better: the later attempt, then the better-ranked proposer."""
        return -plan.body.attempt, self._rank(plan.author)

    def _is_live(self, peer: str) -> bool:
        return peer == self._me or peer in self.peers.live

    def _is_at_head(self, peer: str) -> bool:
        return peer == self._me or peer in self.peers.at_head

    def _pace_of(self, peer: str) -> float:
        return self._announced[peer].body.pace_seconds if peer in self._announced else self.peers.paces.get(peer, 0.0)

    def _is_slow(self, pace: float) -> bool:
        """Returns whether a pace is slow. None is in the first round, whose times are mostly warm-up."""
        return self.parent.round > 0 and pace > SLOW_PACES * self._pace + SLOW_MARGIN_SECONDS

    def _candidates(self) -> list[str]:
        """Returns the trainers that may propose, best first. They have announced, so no inner step keeps them busy."""
        live = filter(self._is_live, self._announced)
        return sorted(live, key=lambda peer: (self._is_slow(self._pace_of(peer)), self._rank(peer)))

    def awaited(self) -> tuple[str, ...]:
        """Returns the trainers still to announce. The last round's count even while they apply its commit."""
        expected = self.peers.at_head | (self.peers.live & set(self.parent.contributors))
        expected -= {peer for peer in expected if self._is_slow(self._pace_of(peer))}
        if (self.parent.round + 1) % PATIENT_ROUNDS == 0:
            expected |= self.peers.starved
        return tuple(sorted(expected - self._announced.keys()))

    def _quorum_shortfall(self) -> int:
        return max(0, self._rules.min_trainers - len(self._candidates())) if self.parent.round == 0 else 0

    def _owners_awaited(self) -> tuple[str, ...]:
        assert self._plan is not None
        done = {key for key, total in self._sums.items() if total.body.plan == self._plan.id}
        owners = self._plan.body.owners
        return tuple(sorted({owner for shard, owner in enumerate(owners) if (owner, shard) not in done}))


def _median_pace(contributions: Iterable[Signed[Contribution]]) -> float:
    """Returns the lower median over each trainer's last contribution among these."""
    return median_low({c.author: c.body.pace_seconds for c in contributions}.values() or [0.0])
