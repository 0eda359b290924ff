"""The organiser's bootstrap, restored from a backup, in the simulator. Its invariants are checked throughout."""

import pytest

from pulse_swarm.store.blobs import reference_to
from simulator.world import RUN_FILES, World


@pytest.fixture(params=["whole", "keys only"])
def restored(request):
    """A run that went on after its backup, and banned a trainer. Now all are off, but the restored bootstrap."""
    with World(open=False) as world:
        world.start(world.bootstrap)
        world.old_invite = world.invite
        world.trainers = world.add("trainer", 3, invite=world.old_invite)
        world.reach(3)
        backup = world.back_up()
        if request.param == "keys only":
            kept = {"manifest", "restored", *(f"blobs/{reference_to(file).hash}" for file in RUN_FILES.values())}
            backup = {name: backup[name] for name in kept}
        world.order("ban", world.trainers.pop())
        world.reach(15, world.trainers)
        world.last = world.final
        for host in world.hosts:
            world.kill(host)
        world.restore(backup)
        world.start(world.bootstrap)
        yield world


def test_a_stopped_run_can_be_resumed_though_its_trainers_leave_as_soon_as_they_are_back():
    with World() as world:
        world.start(world.bootstrap)
        trainers = world.add("trainer", 2)
        world.reach(3)
        backup = world.back_up()
        world.order("stop")
        assert world.run_until(lambda: world.running() == [world.bootstrap], 120)
        world.restore(backup)
        world.order("resume")
        for host in world.hosts:
            world.start(host)
        assert world.run_until(lambda: "restored" not in world.bootstrap.files, 30)
        for host in trainers:
            world.start(host)
        world.reach(world.final.round + 2)


def test_a_bootstrap_that_has_lost_its_finality_waits_like_a_restored_one():
    with World() as world:
        world.start(world.bootstrap)
        trainers = world.add("trainer", 2)
        world.reach(4)
        assert world.run_until(lambda: all(host.process.member.chain.final.round == 4 for host in trainers), 5)
        last = world.final
        for host in world.hosts:
            world.kill(host)
        world.bootstrap.files |= {"final": b"junk", "head": b"junk", f"commits/{last.id}": b"junk"}
        before = len(world.story_of(world.bootstrap, "final"))
        world.start(world.bootstrap)
        world.run_for(100)
        assert len(world.story_of(world.bootstrap, "final")) == before
        for host in trainers:
            world.start(host)
        assert world.run_until(lambda: world.final.round > last.round + 2, 120)
        assert world.auditor.chain.leads_to(last.id, world.final)


def test_it_admits_orders_and_finalises_only_once_it_has_caught_up(restored):
    world, (kept, banned) = restored, restored.trainers
    before = len(world.story)
    (stranger,) = world.add("trainer", invite=world.old_invite)
    world.order("ban", banned)
    world.run_for(200)
    assert not [
        what for _, _, what in world.story[before:] if isinstance(what, dict) and what["event"] in ("order", "final")
    ]
    assert "pulse-swarm recover" in world.bootstrap.process.events.activity
    assert "catching up" in stranger.process.events.activity

    for host in world.trainers:
        world.start(host)
    assert world.run_until(lambda: banned.process is None, 60)
    world.reach(kept.head.round + 3, [kept, world.bootstrap])
    assert world.auditor.chain.leads_to(world.last.id, world.final)
    assert world.story_of(kept, "fork") == []
    assert stranger.head is None
    numbers = [order.body.number for order in world.bootstrap.process.member.chain.orders.log]
    assert numbers == list(range(1, 7))


def test_with_no_peer_left_recover_goes_on_from_the_backup_under_a_new_invite(restored):
    world = restored

    world.order("recover")
    world.run_for(5)
    start = world.bootstrap.head.round
    (stranger,), (friend,) = world.add("trainer", invite=world.old_invite), world.add("trainer", invite=world.invite)
    world.reach(start + 3, [friend, world.bootstrap])
    assert stranger.head is None

    recovered = world.final
    world.start(world.trainers[0])  # with a later final round, from before
    world.reach(recovered.round + 3, [friend, world.bootstrap, world.trainers[0]])
    assert world.auditor.chain.leads_to(recovered.id, world.final)
