"""Final commits, in the simulator. Its invariants are checked throughout."""

import pytest

from pulse_bootstrap.finaliser import HUNG_GRACE_PERIODS
from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Finality
from pulse_swarm.protocol.validation import check_finality
from pulse_swarm.protocol.votes import confirmed
from pulse_swarm.protocol.wire import sign
from pulse_swarm.store.index import blobs_to, load_snapshots
from simulator.clock import PROCESS
from simulator.toys import ToyOuterOptimizer, flip
from simulator.world import SETTINGS, World
from support.runs import commit, digest, identity, manifest

GRACE = SETTINGS["grace_seconds"]


@pytest.fixture
def world():
    with World() as world:
        world.start(world.bootstrap)
        yield world


def follows(world, host, header):
    return world.auditor.chain.leads_to(header.id, world.auditor.chain[host.head.commit])


def cut_off(world, host):
    world.split([host], [other for other in world.hosts if other is not host])


@pytest.mark.parametrize("others", [0, 1, 2])
def test_a_stopped_run_stays_where_it_stopped_when_a_trainer_comes_back_with_more(world, others):
    (lone,), _ = world.add("trainer", slowness=0.3), world.add("trainer", others)
    world.reach(4)
    cut_off(world, lone)
    world.run_for(40)
    world.order("stop")
    assert world.run_until(lambda: world.running() == [world.bootstrap, lone], 60)
    world.run_for(100)
    last = world.final
    assert world.bootstrap.process.member.chain.is_stopped
    assert world.auditor.chain[lone.head.commit].work > last.work
    assert "lost touch with the organiser" in world.story_of(lone, "warning")[-1]["text"]

    world.internet.heal()
    assert world.run_until(lambda: world.running() == [world.bootstrap], 120)
    assert {host.synced[-1][1]["commit"] for host in world.hosts} == {last.id} == {world.final.id}
    folder = world.open_folder(lone, None)
    assert all(blob in folder.blobs for blob in blobs_to(last, load_snapshots(folder), "rollout"))


@pytest.mark.parametrize("others", [0, 1])
def test_a_paused_run_keeps_its_final_round_and_whatever_builds_on_it(world, others):
    (lone,), _ = world.add("trainer", slowness=0.3), world.add("trainer", others)
    world.reach(4)
    cut_off(world, lone)
    world.run_for(40)
    world.order("pause")
    world.run_for(100)
    paused, own = world.final, world.auditor.chain[lone.head.commit]
    world.internet.heal()
    world.run_for(60)
    assert world.final is paused
    assert world.agree()

    world.order("resume")
    world.reach(world.bootstrap.head.round + 3)
    assert (follows(world, lone, paused), follows(world, lone, own)) == (True, others == 0)


@pytest.mark.parametrize("action", ["ban", "pause", "stop"])
def test_an_order_for_a_bootstrap_that_is_down_undoes_nothing_that_it_missed(world, action):
    first, second = world.add("trainer", 2)
    world.reach(2)
    world.kill(world.bootstrap)
    world.reach(20)
    reached = world.auditor.chain[first.head.commit]
    world.order(action, second if action == "ban" else None)
    world.start(world.bootstrap)
    assert world.run_until(lambda: world.auditor.chain.leads_to(reached.id, world.final), 60)


def test_the_first_trainer_to_find_a_bootstrap_again_is_no_majority(world):
    early, *rest = world.add("trainer", 3)
    world.reach(3)
    world.run_for(3)
    cut_off(world, world.bootstrap)
    world.split([early], rest)
    world.run_for(100)
    reached = world.auditor.chain[rest[0].head.commit]
    world.internet.black_holes -= {(early.peer_id, world.bootstrap.peer_id), (world.bootstrap.peer_id, early.peer_id)}
    assert world.run_until(lambda: world.bootstrap.head.round > 6, 60)
    world.internet.heal()
    world.reach(reached.round + 3)
    assert follows(world, world.bootstrap, reached)


def test_a_trainer_that_hangs_holds_finality_up_for_a_bounded_time(world):
    working, hung = world.add("trainer", 2)
    world.reach(3)
    hung.slowness = 1e6
    world.job_seconds["reduce"] = world.job_seconds["contribute"] = 0  # so it hangs in a step, and owns no shard
    world.reach(6, [working], seconds=2000)
    assert world.run_until(lambda: world.final.round >= 6, (HUNG_GRACE_PERIODS + 1) * GRACE)


def test_every_node_keeps_the_way_to_the_final_round_while_the_bootstrap_is_away(world):
    nodes = [*world.add("trainer"), *world.add("rollout")]
    world.reach(7)
    world.kill(world.bootstrap)
    world.reach(30)
    for node in nodes:
        member = node.process.member
        assert 5 <= member.chain.final.round <= 7
        way = blobs_to(member.chain.final, load_snapshots(member.folder), node.role)
        assert all(blob in member.folder.blobs for blob in way)


def test_nodes_wait_for_the_last_round_to_be_final_before_they_exit():
    with World(rounds=3) as world:
        world.start(world.bootstrap)
        nodes = [*world.add("trainer", 2), *world.add("rollout")]
        assert world.run_until(lambda: world.running() == [world.bootstrap], 60)
        assert [world.story_of(node, "final")[-1]["round"] for node in nodes] == [3, 3, 3]


@pytest.mark.parametrize("moment", [0.1, 3.0, 5.8, 6.1, 6.3])
@pytest.mark.parametrize(("role", "trainers"), [("trainer", 1), ("trainer", 2), ("rollout", 1)])
def test_a_node_with_a_flipped_bit_resyncs_and_nobody_is_blamed(world, role, trainers, moment):
    hosts = [*world.add("trainer", trainers), *world.add("rollout")]
    world.reach(5)
    world.run_for(moment)
    world.flip_a_bit(victim := next(host for host in hosts if host.role == role))
    world.reach(10)
    assert [event["remedy"] for event in world.story_of(victim, "corrupt")] == ["resync"]
    assert len(victim.synced[-1][1]["contributors"]) == trainers


def miscomputes(monkeypatch, world, host):
    """Makes a trainer's outer step wrong every time, in a way that its own checks cannot see."""
    stepped = ToyOuterOptimizer._stepped

    def wrongly(self, *given):
        theta, momentum = stepped(self, *given)
        return theta, flip(momentum, "x" * (PROCESS.get().peer_id == host.peer_id))

    monkeypatch.setattr(ToyOuterOptimizer, "_stepped", wrongly)
    world.suspects |= {each.peer_id for each in world.hosts}
    world.auditor.liars.add(host.peer_id)


@pytest.mark.parametrize("healthy", [1, 2])
def test_a_history_that_other_trainers_refuse_never_becomes_final(world, monkeypatch, healthy):
    (faulty,), others = world.add("trainer", slowness=0.2), world.add("trainer", healthy)
    world.reach(3)
    assert world.run_until(lambda: all("training" in host.process.events.activity for host in others), 30)
    agreed = max(world.rounds())
    miscomputes(monkeypatch, world, faulty)
    world.run_for(200)
    assert follows(world, others[0], world.final)
    if healthy == 1:  # one against one: the organiser has to ban either
        assert world.final.round < agreed + 3
        world.order("ban", faulty)
    world.reach(others[0].head.round + 2, [*others, world.bootstrap])
    assert world.run_until(lambda: world.final.round >= others[0].head.round - 1, 30)


def test_a_majority_is_more_than_half_of_the_voters():
    run, author = manifest(), identity("a")
    chain = Chain(run)
    first = chain.add(commit(run, author, chain.root))
    second, sibling = (chain.add(commit(run, identity(name), first)) for name in "ab")
    unknown = second.position.model_copy(update={"commit": digest("unknown")})
    for heads, absent, expected in [
        ([second.position], 0, second),
        ([second.position], 1, chain.root),
        ([second.position, sibling.position], 0, first),
        ([second.position, unknown], 0, chain.root),
        ([second.position, second.position, chain.root.position], 0, second),
        ([], 0, chain.root),
    ]:
        assert confirmed(chain, second, heads, absent) is expected


@pytest.mark.parametrize(("signer", "other_run"), [("alice", None), ("organiser", digest("other"))])
def test_a_finality_counts_only_from_this_runs_organiser(signer, other_run):
    run = manifest()
    body = Finality(run=other_run or run.id, epoch=0, position=Chain(run).root.position, bootstrap=run.author)
    with pytest.raises(PeerError, match=r"did not sign|another run"):
        check_finality(run, sign(identity(signer), body))


def lose_the_last_final_round_but_for_the_bootstrap(world):
    """Leaves one trainer that knows only the rounds before, and stops the bootstrap. Returns the final commit."""
    early, late = world.add("trainer", 2)
    world.reach(2)
    world.kill(early)
    world.run_until(lambda: world.final.round == 3, 120)
    final = world.final
    for host in (late, world.bootstrap):
        world.kill(host)
    world.start(early)
    return early, final


def test_a_final_round_above_a_damaged_commit_stays_final(world):
    trainer, final = lose_the_last_final_round_but_for_the_bootstrap(world)
    world.bootstrap.files[f"commits/{world.auditor.chain.ancestor_at(final, 1).id}"] = b"junk"
    world.start(world.bootstrap)
    world.reach(8)
    assert follows(world, trainer, final)
    assert world.final.round >= 7


def test_the_organiser_is_told_of_a_final_commit_that_is_lost_and_can_roll_back(world):
    _, final = lose_the_last_final_round_but_for_the_bootstrap(world)
    world.bootstrap.files[f"commits/{final.id}"] = b"junk"
    world.start(world.bootstrap)
    world.run_for(6 * GRACE)
    (warning,) = world.story_of(world.bootstrap, "warning")
    assert "round 3, which is final, is damaged here" in warning["text"]
    world.order("rollback", round_number=2)
    assert world.run_until(lambda: world.final.round >= 6, 120)


def test_a_damaged_commit_costs_no_blob_or_snapshot_of_the_final_rounds_above_it(world):
    (trainer,) = world.add("trainer")
    world.reach(10)
    world.kill(trainer)
    world.run_for(GRACE)
    world.kill(world.bootstrap)
    files = world.bootstrap.files
    files[f"commits/{world.auditor.chain.ancestor_at(world.final, 3).id}"] = b"junk"
    held = {name: content for name, content in files.items() if name.startswith(("blobs/", "snapshots"))}
    world.start(world.bootstrap)
    world.run_for(6 * GRACE)
    assert "snapshots" in held and held.items() <= files.items()


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_rollback_that_is_destroyed_before_it_has_spread_is_given_again(is_deleted):
    with World() as world:
        world.start(world.bootstrap)
        trainers = world.add("trainer", 2)
        world.reach(3)
        world.split([world.bootstrap], trainers)
        before = set(world.bootstrap.files)
        world.order("rollback", round_number=1)
        world.run_for(5)
        world.kill(world.bootstrap)
        (name,) = (name for name in world.bootstrap.files.keys() - before if name.startswith("orders/"))
        world.bootstrap.files.pop(name) if is_deleted else world.bootstrap.files.update({name: b"junk"})
        world.internet.heal()
        world.start(world.bootstrap)
        assert world.run_until(lambda: world.final.epoch and world.final.round >= 3, 200)
        assert [world.story_of(trainer, "fork")[-1]["round"] for trainer in trainers] == [1, 1]
