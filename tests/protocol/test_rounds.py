"""The round's state machine, driven by a seeded network that delays, repeats and loses messages."""

import heapq
import itertools
import random

import pytest

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Outcome, Plan, ShardSum, authors
from pulse_swarm.protocol.round_events import AllGather, Peers, Prefetch, Previewed, Publish, Reduce, Reduced, Send
from pulse_swarm.protocol.rounds import Round
from pulse_swarm.protocol.wire import sign
from support.runs import blank_attestation, blob, commit, contribution, digest, identity, manifest

GRACE, TIMEOUT, PACE, NOTICED_AFTER = 30.0, 100.0, 10.0, 3.0


def sum_of(parts):
    return blob(parts) if len(parts) > 1 else parts[0]


class Room:
    """Trainers in one round. It ends at the first commit."""

    def __init__(self, trainers, seed=0, loss=0.0, **settings):
        self.run = manifest(grace_seconds=GRACE, exchange_timeout_seconds=TIMEOUT, shards=4, **settings)
        self.chain = Chain(self.run)
        self.identities = {who.peer_id: who for who in (identity((seed, number)) for number in range(trainers))}
        self.peers = sorted(self.identities)
        self.machines = {peer: Round(who, self.run, self.chain.root, 0) for peer, who in self.identities.items()}
        self.now, self.died, self.stuck, self.reductions = 0.0, {}, set(), []
        self.prefetched, self.wanted, self.sums = [], [], set()
        self.on_send = lambda sender, message: None
        self._rng, self._loss, self._queue, self._order = random.Random(seed), loss, [], itertools.count()

    def announce(self, peers, at=PACE):
        for peer in peers:
            self._at(at, peer, contribution(self.run, self.identities[peer], self.chain.root, pace_seconds=at))

    def play(self, seconds=1000):
        for second, peer in itertools.product(range(seconds), self.peers):
            self._at(second, peer, None)
        while self._queue:
            self.now, _, peer, event = heapq.heappop(self._queue)
            if peer in self.died:
                continue
            live = frozenset(p for p in self.peers if p != peer and self.now < self.died.get(p, 1e9) + NOTICED_AFTER)
            for action in self.machines[peer].handle(event or Peers(live, live), self.now):
                if isinstance(action, Publish):
                    return self.chain.add(action.commit)
                self._perform(peer, action)
        return None

    def _perform(self, peer, action):
        soon = self.now + self._rng.uniform(0.01, 0.5)
        match action:
            case Prefetch():
                self.prefetched.append((self.now, peer, action.source))
            case Send():
                for _ in range(self._rng.choices([0, 1, 2], [self._loss, 1, self._loss])[0]):
                    self._at(self.now + self._rng.uniform(0.01, 0.5), action.peer, action.message)
                self.on_send(peer, action.message.body)
            case Reduce() if peer not in self.stuck and not self.died.keys() & dict(action.parts):
                self.reductions.append((peer, action.shard))
                self.wanted += [(peer, part) for part in action.parts]
                self._at(soon, peer, Reduced(action.plan, action.shard, sum_of([part for _, part in action.parts])))
            case AllGather() if not self.died.keys() & dict(action.sums):
                self.sums |= {total for _, total in action.sums}
                sums = tuple(total for _, total in action.sums)
                outcome = Outcome(weights_hash=digest(sums), state_hash=digest(sums), patch=blob(), changed=0)
                signed = tuple(blank_attestation(self.identities[c.author], c, sums) for c in action.contributions)
                self._at(soon, peer, Previewed(action.plan, sums, outcome, signed))

    def _at(self, time, peer, event):
        heapq.heappush(self._queue, (time, next(self._order), peer, event))


def assert_sums_are_of_exactly_its_contributions(header):
    parts = [[c.body.shards[shard] for c in header.contributions] for shard in range(4)]
    assert header.commit.body.sums == tuple(map(sum_of, parts))


def test_one_trainer_commits_alone_at_once():
    room = Room(1)
    room.announce(room.peers)
    assert room.play().contributors == tuple(room.peers)
    assert room.now < PACE + 2


def test_each_shard_is_summed_once_and_the_work_is_spread():
    room = Room(4)
    room.announce(room.peers)
    assert room.play().contributors == tuple(room.peers)
    owners, shards = zip(*room.reductions, strict=True)
    assert (sorted(owners), sorted(shards)) == (room.peers, [0, 1, 2, 3])
    assert room.now < PACE + 4


def test_parts_and_sums_travel_early_and_only_to_those_who_will_want_them():
    room = Room(4)
    for place, peer in enumerate(room.peers):
        room.announce([peer], at=PACE + place)
    room.play()
    fetches = [(peer, source) for _, peer, source in room.prefetched]
    assert len(set(fetches)) == len(fetches)
    assert {(peer, source) for peer, source in fetches if source[1] not in room.sums} <= set(room.wanted)
    assert any(when < PACE + 3 for when, _, _ in room.prefetched), "before the last trainer has announced"
    assert {source[1] for _, source in fetches} >= room.sums


@pytest.mark.parametrize("seed", range(20))
def test_loss_and_repeats_delay_a_round_but_do_not_spoil_it(seed):
    room = Room(2 + seed % 4, seed, loss=0.25)
    room.announce(room.peers)
    header = room.play()
    assert header.contributors == tuple(room.peers)
    assert_sums_are_of_exactly_its_contributions(header)


def test_the_deadline_follows_the_median_trainer_not_the_slowest():
    room = Room(3)
    room.announce(room.peers[:2])
    room.announce(room.peers[2:], at=50 * PACE)
    assert room.play().contributors == tuple(room.peers[:2])
    assert 0 < room.now - (1.5 * PACE + GRACE) < 4


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("last_word", [Plan, ShardSum])
def test_a_trainer_that_dies_mid_all_reduce_is_wholly_left_out(seed, last_word):
    room = Room(4, seed)
    room.on_send = lambda sender, body: (
        room.died or not isinstance(body, last_word) or room.died.update({sender: room.now})
    )
    room.announce(room.peers)
    header = room.play()
    assert set(header.contributors) == set(room.peers) - room.died.keys() != set(room.peers)
    assert_sums_are_of_exactly_its_contributions(header)
    assert room.now < PACE + NOTICED_AFTER + 8


@pytest.mark.parametrize("victim", range(3))
def test_a_live_owner_that_never_delivers_is_left_out_after_a_timeout(victim):
    room = Room(3)
    room.stuck = {room.peers[victim]}
    room.announce(room.peers)
    assert set(room.play().contributors) == set(room.peers) - room.stuck
    assert TIMEOUT < room.now < 3 * TIMEOUT + PACE + 10


def test_the_first_round_waits_for_the_trainers_that_the_run_asks_for():
    room = Room(2, min_trainers=2)
    room.announce(room.peers[:1])
    assert room.play(seconds=300) is None
    assert room.machines[room.peers[0]].waiting_for().what == "1 more trainer to start the run"


def test_the_last_rounds_contributors_are_awaited_before_they_reach_the_head():
    run, alice, bob = manifest(), identity("alice"), identity("bob")
    chain = Chain(run)
    head = chain.add(commit(run, alice, chain.root, [contribution(run, who, chain.root) for who in (alice, bob)]))
    machine = Round(alice, run, head, 0)
    machine.handle(Peers(live=frozenset([bob.peer_id]), at_head=frozenset()), 0)
    assert machine.handle(contribution(run, alice, head), 1) == []
    assert machine.waiting_for().whom == (bob.peer_id,)


def test_rival_plans_resolve_alike_in_any_order_and_a_bad_one_is_refused():
    run, alice, bob, carol = manifest(), identity("alice"), identity("bob"), identity("carol")
    root = Chain(run).root
    members = sorted((contribution(run, who, root) for who in (alice, bob, carol)), key=lambda c: c.author)
    plan = Plan(run=run.id, parent=root.id, attempt=0, contributions=members, owners=authors(members))

    def plan_followed(plans):
        machine = Round(carol, run, root, 0)
        return [action.plan for each in plans for action in machine.handle(each, 0)][-1]

    rivals = [sign(alice, plan), sign(bob, plan)]
    assert plan_followed(rivals) == plan_followed(rivals[::-1])
    for who in (alice, bob):
        retry = sign(who, plan.model_copy(update={"attempt": 1}))
        assert plan_followed([rivals[0], retry, rivals[1]]) == retry.id
    with pytest.raises(PeerError, match="does not contribute"):
        plan_followed([sign(identity("stranger"), plan)])
