import pytest

from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Order
from pulse_swarm.protocol.sent_log import SentLog
from pulse_swarm.protocol.validation import check_authorised
from pulse_swarm.protocol.wire import sign
from support.runs import blob, commit, contribution, digest, identity, manifest, settings_with

ALICE, BOB = identity("alice"), identity("bob")
RUN = manifest(rounds=5)


@pytest.fixture
def chain():
    return Chain(RUN)


def grow(chain, header, author, rounds, **changes):
    for _ in range(rounds):
        header = chain.add(commit(RUN, author, header, [contribution(RUN, author, header, **changes)]))
    return header


def test_more_work_wins_over_more_rounds_and_a_tie_goes_to_the_lower_id(chain):
    long, heavy, tied = (
        grow(chain, chain.root, ALICE, 3, steps=1),
        grow(chain, chain.root, BOB, 1),
        grow(chain, chain.root, ALICE, 1),
    )
    assert chain.choose([long.id, heavy.id, digest("unknown")]) == heavy
    assert chain.choose([heavy.id, tied.id]).id == chain.choose([tied.id, heavy.id]).id == min(heavy.id, tied.id)


def test_the_way_between_two_branches(chain):
    shared = grow(chain, chain.root, ALICE, 2)
    ours, theirs = grow(chain, shared, ALICE, 1), grow(chain, shared, BOB, 3)
    assert chain.fork_point(ours, theirs) == chain.fork_point(theirs, shared) == shared
    assert [header.round for header in chain.between(shared, theirs)] == [3, 4, 5]
    assert chain.leads_to(shared.id, theirs)
    assert not chain.leads_to(ours.id, theirs)
    assert not chain.leads_to(theirs.id, shared)


def test_a_refused_commit_takes_its_descendants_with_it(chain):
    sound = grow(chain, chain.root, ALICE, 1)
    wrong = grow(chain, sound, BOB, 1)
    child = grow(chain, wrong, BOB, 1)
    chain.refuse(wrong.id)
    assert chain.choose([child.id, grow(chain, child, BOB, 1).id]) == sound


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"run": digest("other")}, "another run"),
        ({"round": 2}, "does not follow"),
        ({"sums": [blob().model_copy(update={"size": 1 << 30})] * 3}, "larger than any honest"),
        ({"sums": [blob()]}, "number of shards"),
    ],
)
def test_a_commit_that_breaks_the_rules_is_refused(chain, changes, reason):
    with pytest.raises(PeerError, match=reason):
        chain.add(commit(RUN, ALICE, chain.root, **changes))


def test_a_commit_cannot_repeat_borrow_or_inflate_a_contribution(chain):
    first = grow(chain, chain.root, ALICE, 1)
    fresh = contribution(RUN, ALICE, first)
    for contributions, reason in [
        (first.contributions, "another round"),
        ([fresh, fresh], "repeated"),
        ([contribution(RUN, BOB, first)], "does not contribute"),
        ([contribution(RUN, ALICE, first, steps=RUN.body.settings.swarm.most_steps + 1)], "too many steps"),
    ]:
        with pytest.raises(PeerError, match=reason):
            chain.add(commit(RUN, ALICE, first, contributions))


def test_a_new_commit_must_be_under_the_latest_config_and_within_its_rounds(chain):
    def amendment(number, **settings):
        amended = RUN.body.model_copy(update={"settings": settings_with(RUN.body.settings, **settings)})
        return sign(
            identity("organiser"), Order(run=RUN.id, number=number, action="amend", anchor=last.id, manifest=amended)
        )

    admitted = Order(run=RUN.id, number=1, action="admit", peer=ALICE.peer_id)
    orders, last = chain.orders.merged([sign(identity("organiser"), admitted)]), grow(chain, chain.root, ALICE, 5)
    with pytest.raises(PeerError, match="last round"):
        check_authorised(RUN, orders, commit(RUN, ALICE, last))
    with pytest.raises(PeerError, match="cannot change"):
        orders.merged([amendment(2, shards=5)])

    orders = orders.merged([amendment(2, rounds=6)])
    amended = contribution(RUN, ALICE, last, config=orders.config)
    check_authorised(RUN, orders, commit(RUN, ALICE, last, [amended]))
    for config in (None, orders.config.model_copy(update={"learning_rate": 1.0})):
        with pytest.raises(PeerError, match="config that does not hold"):
            check_authorised(RUN, orders, commit(RUN, ALICE, last, [contribution(RUN, ALICE, last, config=config)]))
    with pytest.raises(PeerError, match="different configs"):
        chain.add(commit(RUN, ALICE, last, [amended, contribution(RUN, BOB, last)]))


def test_a_contribution_is_in_the_chain_or_back_in_the_error_buffer(chain):
    sent = contribution(RUN, ALICE, chain.root)
    with_it, without_it = chain.add(commit(RUN, ALICE, chain.root, [sent])), grow(chain, chain.root, BOB, 1)
    sent_log = SentLog().record(sent, local_copies=())
    assert sent_log.open_at(chain.root) == sent

    moves = []
    for head in (chain.root, with_it, without_it, grow(chain, without_it, BOB, 1), grow(chain, with_it, BOB, 2)):
        sent_log, moved = sent_log.reconcile(chain, head)
        moves.append([entry.returned for entry in moved])
    assert moves == [[], [], [True], [], [False]]


def test_a_contribution_that_came_back_and_was_sent_again_counts_once(chain):
    sent = contribution(RUN, ALICE, chain.root)
    sent_log, _ = SentLog().record(sent, ()).reconcile(chain, grow(chain, chain.root, BOB, 1))
    _, moved = sent_log.record(sent, ()).reconcile(chain, chain.add(commit(RUN, ALICE, chain.root, [sent])))
    assert moved == []
