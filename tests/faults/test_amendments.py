"""Amendments and saved rounds in the simulator: what crosses them, and what stays reachable."""

import pytest

from pulse_swarm.errors import UserError
from simulator.toys import FIRST_RATE
from simulator.world import World


def rates_by_round(world):
    headers = world.auditor.chain.between(world.auditor.chain.root, world.final)
    return [header.config.learning_rate if header.config else FIRST_RATE for header in headers]


@pytest.mark.parametrize("overlap_above", [0.0, 1.0])
@pytest.mark.parametrize("moment", ["contribution", "plan", "sum"])
def test_work_in_flight_counts_once_and_the_amendment_holds_from_the_round_that_it_names(moment, overlap_above):
    with World(1, overlap_above=overlap_above) as world:  # a seed at which both trainers have announced by then
        world.job_seconds |= {"reduce": 1.0, "preview": 3.0}
        world.start(world.bootstrap)
        trainers, _ = world.add("trainer", 2), world.add("rollout")
        world.reach(3)

        def amend(_sender, _receiver, method, request):
            if method.name == "round" and getattr(request, moment):
                world.internet.taps.remove(amend)
                world.amend(b"other prompts", learning_rate=3 * FIRST_RATE, prompts_per_step=3)

        world.internet.taps.append(amend)
        world.reach(9)
        (order,) = (event for event in world.story_of(world.bootstrap, "order") if event["action"] == "amend")
        rates = rates_by_round(world)
        assert rates == [FIRST_RATE] * order["round"] + [3 * FIRST_RATE] * (len(rates) - order["round"])
        assert world.counts["returned contribution"] == 2, "both were withdrawn, and read in their own unit"
        for trainer in trainers:
            early = world.auditor.coins_of(trainer.peer_id)[:12]
            assert set(early) <= world.auditor.coins_at(world.final.id)
            last = world.story_of(trainer, "step")[-1]
            assert (last["learning_rate"], last["samples"]) == (3 * FIRST_RATE, 3)


def test_a_cut_off_trainers_longer_history_is_undone_and_a_joiner_replays_both_configs():
    with World() as world:
        world.start(world.bootstrap)
        slow, fast = *world.add("trainer", slowness=2), *world.add("trainer")
        world.reach(2)
        world.kill(slow)
        world.split([fast], [world.bootstrap, slow])
        world.amend(learning_rate=2 * FIRST_RATE)
        world.reach(6, [fast])
        world.internet.heal()
        world.run_until(lambda: world.story_of(fast, "fork"), 60)
        assert world.story_of(fast, "fork")[0]["round"] == 2
        world.start(slow)
        world.add("trainer"), world.add("rollout")
        world.reach(8)
        assert rates_by_round(world)[:4] == [FIRST_RATE] * 2 + [2 * FIRST_RATE] * 2


def test_after_a_rollback_the_latest_amendment_still_holds():
    with World() as world:
        world.start(world.bootstrap)
        world.add("trainer", 2)
        world.reach(3)
        world.amend(learning_rate=2 * FIRST_RATE)
        world.reach(5)
        world.order("rollback", round_number=1)
        world.run_for(5)
        world.reach(4)
        assert rates_by_round(world)[:3] == [FIRST_RATE, 2 * FIRST_RATE, 2 * FIRST_RATE]


def test_a_finished_run_is_extended_and_a_live_one_shortened():
    with World(rounds=3) as world:
        world.start(world.bootstrap)
        nodes = [*world.add("trainer", 2), *world.add("rollout")]
        assert world.run_until(lambda: world.running() == [world.bootstrap], 300)
        world.amend(rounds=100)
        world.run_for(5)
        for host in nodes:
            world.start(host)
        world.reach(5)
        world.amend(rounds=8)
        assert world.run_until(lambda: world.running() == [world.bootstrap], 300)
        assert world.final.round == 8


@pytest.mark.parametrize("is_away", [False, True], ids=["bootstrap up", "bootstrap away"])
@pytest.mark.parametrize("save_every", [8, 7])
def test_a_saved_round_can_be_rolled_back_to_long_after_and_only_the_bootstrap_keeps_it(save_every, is_away):
    with World(save_every=save_every) as world:
        world.start(world.bootstrap)
        nodes = [*world.add("trainer", 2), *world.add("rollout")]
        world.reach(2)
        if is_away:
            world.kill(world.bootstrap)
        world.reach(34, nodes)
        world.start(world.bootstrap)
        world.reach(48)
        assert all(len(trainer.process.member.collector._snapshots) <= 3 for trainer in nodes[:2])
        with pytest.raises(UserError, match=rf"pruned. These rounds are kept: 0, .*\b{3 * save_every}\b"):
            world.order("rollback", round_number=9)
        saved = world.auditor.chain.ancestor_at(world.final, save_every)
        world.order("rollback", round_number=save_every)
        assert world.run_until(lambda: max(world.rounds()) < 20, 120)
        world.reach(save_every + 3)
        assert world.auditor.chain.leads_to(saved.id, world.final) and world.final.epoch


def test_saved_rounds_give_way_to_max_disk_with_a_warning():
    with World(save_every=4) as world:
        world.bootstrap.max_disk = 1
        world.start(world.bootstrap)
        world.add("trainer")
        world.reach(20)
        assert sum("save_every" in event["text"] for event in world.story_of(world.bootstrap, "warning")) == 1
        with pytest.raises(UserError, match="pruned"):
            world.order("rollback", round_number=4)
