"""Admission and the organiser's orders, in the simulator. Its invariants are checked throughout."""

import pytest

from pulse_swarm.errors import PeerError, UserError
from pulse_swarm.protocol.messages import Order
from pulse_swarm.protocol.orders import OrderLog
from pulse_swarm.protocol.wire import sign
from pulse_swarm.store.blobs import reference_to
from simulator.world import RUN_FILES, World
from support.runs import digest, identity, manifest

DATA = f"blobs/{reference_to(RUN_FILES['data']).hash}"


@pytest.fixture
def world(request):
    with World(**{"open": False, **getattr(request, "param", {})}) as world:
        world.start(world.bootstrap)
        yield world


def friends(world, role, count=1, **traits):
    return world.add(role, count, invite=world.invite, **traits)


def contributors(host):
    return set(host.synced[-1][1]["contributors"]) if host.synced else set()


def test_anyone_samples_but_a_trainer_waits_for_approval_and_then_starts_by_itself(world):
    (stranger,), (rollout,), (friend,) = world.add("trainer"), world.add("rollout"), friends(world, "trainer")
    world.reach(3, [friend, rollout])
    assert stranger.process.events.activity.endswith(f"pulse-swarm admit {stranger.peer_id}")
    assert [event["peer_id"] for event in world.story_of(world.bootstrap, "applied")] == [stranger.peer_id]
    assert world.story_of(rollout, "sampled")
    assert DATA not in stranger.files | rollout.files

    world.order("admit", stranger)
    assert world.run_until(lambda: contributors(rollout) == {friend.peer_id, stranger.peer_id}, 60)


def test_a_node_applies_again_if_its_admission_was_lost_before_it_spread(world):
    (trainer,) = friends(world, "trainer")
    world.internet.taps.append(lambda *call: call[2].name == "greet" and world.kill(world.bootstrap))
    assert world.run_until(lambda: not world.bootstrap.process, 10)
    world.internet.taps.clear()
    world.bootstrap.files = {name: held for name, held in world.bootstrap.files.items() if "orders/" not in name}
    world.has_lost_orders = True
    world.start(world.bootstrap)
    world.reach(2, [trainer], seconds=60)


def test_a_wrong_invite_is_named_and_admits_nobody(world):
    (trainer,) = world.add("trainer", invite=world.invite[::-1])
    world.run_for(30)
    assert ["mistyped" in event["text"] for event in world.story_of(trainer, "warning")] == [True]
    assert trainer.head is None


@pytest.mark.parametrize("world", [{"private": True}], indirect=True)
def test_a_private_run_tells_outsiders_nothing(world):
    outsiders = [*world.add("rollout"), *world.add("trainer"), *world.add("bootstrap")]
    insiders = [*friends(world, "trainer"), *friends(world, "rollout"), *friends(world, "bootstrap")]
    world.reach(3, insiders)
    assert [host.files for host in outsiders] == [{}] * 3

    world.order("admit", outsiders[0])
    world.reach(5, [*insiders, outsiders[0]])


def test_a_second_bootstrap_passes_invites_on_but_gets_no_data_and_is_not_relied_on_unless_admitted(world):
    (second,), (other,) = world.add("bootstrap"), friends(world, "trainer")
    (trainer,) = friends(world, "trainer", entry_points=[second.peer_id])
    world.reach(3)
    assert contributors(other) == {trainer.peer_id, other.peer_id}
    assert (DATA in second.files, world.story_of(trainer, "applying")) == (False, [])
    assert list(other.process.member.membership.live("guest")) == [second.peer_id]

    world.order("admit", second)
    assert world.run_until(lambda: DATA in second.files, 30)
    assert world.run_until(lambda: second.peer_id in other.process.member.membership.live("bootstrap"), 30)


def test_a_ban_keeps_the_history_ends_the_node_and_spoils_its_invite(world):
    old_invite = world.invite
    (banned, other), (rollout,) = friends(world, "trainer", 2), world.add("rollout")
    world.reach(4)
    before = rollout.head
    world.order("ban", banned)
    assert world.run_until(lambda: banned.process is None, 30)
    world.start(banned)
    (alias,), (joiner,) = world.add("trainer", invite=old_invite), friends(world, "trainer")
    world.reach(10, [other, rollout, joiner])
    assert (banned.process, alias.head) == (None, None)
    assert contributors(joiner) == {other.peer_id, joiner.peer_id}
    assert world.auditor.chain.leads_to(before.commit, world.auditor.chain[joiner.head.commit])

    world.order("admit", banned)
    world.run_for(10)
    world.start(banned)
    assert world.run_until(lambda: banned.peer_id in contributors(rollout), 120)


@pytest.mark.parametrize("world", [{"open": True}, {}], indirect=True)
def test_a_longer_history_that_a_banned_trainer_made_alone_is_not_followed(world):
    (rogue,), (honest,) = friends(world, "trainer", slowness=0.2), friends(world, "trainer")
    (accomplice,) = friends(world, "bootstrap")
    world.reach(3)
    world.split([rogue, accomplice], [honest, world.bootstrap])
    world.run_for(60)
    world.order("ban", rogue)
    world.run_for(10)
    own = honest.head
    assert accomplice.head.round > own.round + 10

    world.internet.heal()
    world.reach(own.round + 3, [honest, world.bootstrap, accomplice])
    assert world.auditor.chain.leads_to(own.commit, world.auditor.chain[accomplice.head.commit])
    assert world.story_of(honest, "fork") == []


def test_pause_resume_and_stop_reach_a_node_that_was_offline_through_any_peer(world):
    (first, away), (rollout,) = friends(world, "trainer", 2), world.add("rollout")
    world.reach(3)
    world.kill(away)
    world.order("pause")
    world.run_for(10)
    world.kill(world.bootstrap)
    paused_at = first.head
    world.start(away)
    world.run_for(100)
    assert {host.head for host in world.running()} == {paused_at}
    assert {host.process.events.activity for host in world.running()} == {"waiting for the organiser to resume the run"}

    world.order("resume")
    world.start(world.bootstrap)
    world.reach(paused_at.round + 2)
    world.order("stop")
    assert world.run_until(lambda: world.running() == [world.bootstrap], 60)
    assert {host.synced[-1][1]["commit"] for host in world.hosts} == {world.bootstrap.head.commit}

    world.order("resume")
    world.run_for(5)
    world.start(rollout)
    world.start(first)
    world.reach(world.bootstrap.head.round + 2)


@pytest.mark.parametrize("back", [0, 1, 3])
def test_a_rollback_undoes_rounds_for_good_even_on_a_node_that_was_offline(world, back):
    (first, away), (rollout,) = friends(world, "trainer", 2), world.add("rollout")
    world.reach(11)
    world.stop(away)
    chain = world.auditor.chain
    anchor = chain.ancestor_at(chain[rollout.head.commit], 11 - back)
    undone = world.auditor.coins_at(rollout.head.commit) - world.auditor.coins_at(anchor.id)
    before = chain.between(anchor, chain[rollout.head.commit])
    order = world.order("rollback", round_number=anchor.round)
    world.reach(14, [first, rollout, world.bootstrap])
    world.start(away)
    assert world.run_until(lambda: away.peer_id in contributors(rollout), 120)
    world.reach(rollout.head.round + 3)

    head = chain[away.head.commit]
    assert chain.ancestor_at(head, anchor.round) is anchor
    assert chain.ancestor_at(head, anchor.round + 1).epoch == order.body.number
    assert len(undone) == sum(each.stats.steps for each in before) >= 4 * back
    assert not undone & world.auditor.coins_at(head.id)


def roll_back_to_a_damaged_commit(world):
    world.reach(5)
    world.kill(world.bootstrap)
    order = world.order("rollback", round_number=4)
    world.bootstrap.files[f"commits/{order.body.anchor}"] = b"junk"
    world.start(world.bootstrap)
    return order


@pytest.mark.parametrize("world", [{"open": True}], indirect=True)
def test_an_anchor_lost_before_its_order_spread_comes_from_a_peer_that_has_heard_no_order(world):
    (trainer,) = world.add("trainer")
    order = roll_back_to_a_damaged_commit(world)
    world.reach(8, seconds=60)
    assert world.auditor.chain[trainer.head.commit].epoch == order.body.number


def test_an_anchor_that_nobody_has_is_waited_for_until_the_organiser_rolls_back_further(world):
    (gone,) = friends(world, "trainer")
    roll_back_to_a_damaged_commit(world)
    world.kill(gone)
    world.run_for(60)
    assert world.bootstrap.process.events.activity.endswith("the commit that the organiser's last order names")

    order = world.order("rollback", round_number=3)
    (joiner,) = friends(world, "trainer")
    world.reach(6, seconds=60)
    assert world.auditor.chain.leads_to(order.body.anchor, world.auditor.chain[joiner.head.commit])


def test_a_rollback_is_only_to_a_round_that_is_kept(world):
    friends(world, "trainer")
    world.reach(30)
    with pytest.raises(UserError, match=r"Round 3 has been pruned. These rounds are kept: 0, 2\d to 3\d"):
        world.order("rollback", round_number=3)
    with pytest.raises(UserError, match="no round 99 yet"):
        world.order("rollback", round_number=99)
    world.order("rollback", round_number=0)
    assert world.run_until(lambda: set(world.rounds()) == {2}, 60)


def test_a_joiner_gets_more_orders_than_fit_in_a_reply(world, monkeypatch):
    monkeypatch.setattr("pulse_swarm.swarm.control.MAX_ORDERS_PER_REPLY", 2)
    for action in ("pause", "resume") * 4:
        world.order(action)
    (trainer,) = friends(world, "trainer")
    world.reach(2)
    assert len(world.story_of(trainer, "order")) == 10


RUN, ALICE = manifest(), identity("alice").peer_id


def order(number, action, signer="organiser", **fields):
    return sign(identity(signer), Order(**{"run": RUN.id, "number": number, "action": action, **fields}))


def test_a_replayed_order_changes_nothing_whenever_it_comes():
    admit, pause = order(1, "admit", peer=ALICE), order(2, "pause")
    later = [order(3, "ban", peer=ALICE, anchor=RUN.id), order(3, "admit", peer=ALICE), order(4, "resume")]
    for orders in (OrderLog(RUN, [admit, pause, *later]), OrderLog(RUN, later)):
        replayed = orders.merged([pause, admit])
        assert (replayed.state, replayed.may_train(ALICE), len(replayed.log)) == ("running", False, 5)


@pytest.mark.parametrize(
    ("forged", "reason"),
    [(order(1, "stop", signer="alice"), "did not sign"), (order(1, "stop", run=digest("other")), "another run")],
)
def test_an_order_counts_only_from_this_runs_organiser(forged, reason):
    with pytest.raises(PeerError, match=reason):
        OrderLog(RUN).merged([forged])
