"""Trainers on slow links and unequal machines stay busy, in the simulator. Its invariants are checked throughout."""

import math

import pytest

from simulator.links import LinkedWorld, RoundBytes, busy_shares
from simulator.world import World

SIZES = RoundBytes(contribution=12e6, sums=18e6, patch=8e6)


def begin(world, slownesses, rollouts=2, rounds=3):
    world.job_seconds["decode"] = 0.02  # so that samples are never what a trainer lacks
    world.start(world.bootstrap)
    trainers = [host for slowness in slownesses for host in world.add("trainer", slowness=slowness)]
    world.add("rollout", rollouts)
    world.reach(rounds, [world.bootstrap], seconds=1e4)
    return trainers


def overlapped_steps(world, host):
    return [step for step in world.story_of(host, "step") if step["overlapped"]]


def test_a_slow_link_costs_next_to_no_computing_time_and_only_then_do_trainers_overlap():
    busy = {}
    for case, rate, changes in (("fast", math.inf, {}), ("slow", 10e6, {}), ("never", 10e6, {"overlap_above": 1.0})):
        with LinkedWorld(rate, 0.05, SIZES, inner_steps=8, min_trainers=2, **changes) as world:
            trainers = begin(world, [1, 1])
            busy[case] = min(busy_shares(world, trainers, 5)[0])
            assert all(bool(overlapped_steps(world, host)) == (case == "slow") for host in trainers)
    print({case: f"{share:.0%}" for case, share in busy.items()})
    assert busy["slow"] > 0.9 * busy["fast"] > 0.8
    assert busy["never"] < 0.7


def test_overlapped_steps_are_for_the_next_round_and_are_not_late():
    with LinkedWorld(10e6, 0.05, SIZES, seed=1, inner_steps=8, min_trainers=2, rounds=5, overlap_above=0.0) as world:
        trainers = begin(world, [1, 1], rounds=5)
        chain = world.auditor.chain
        for header in chain.between(chain.root, chain[world.bootstrap.head.commit]):
            for host in trainers:
                (sent,) = (each.body for each in header.contributions if each.author == host.peer_id)
                steps = [step for step in world.story_of(host, "step") if step["round"] == header.round]
                assert [step["step"] for step in steps] == list(range(1, sent.steps + 1))
                assert (sent.report.late_samples, sent.stale_steps) == (0, sum(step["overlapped"] for step in steps))
                assert sent.report.overlapped_seconds or header.round <= 2, "nobody goes ahead without a quorum"
            assert sum(header.stats.phases) == pytest.approx(header.commit.body.timing.seconds)
            assert not any(c.fate == "stale" for each in header.contributions for c in each.body.report.credits)
        assert header.stats.phases.exchanging < header.commit.body.timing.exchange_seconds / 3
        assert all(world.auditor.share_applied(host.peer_id, header.id) == 1 for host in trainers), "none after the end"


def test_a_lone_trainer_takes_longer_rounds_rather_than_outrun_its_link_and_so_can_be_joined():
    with LinkedWorld(5e6, 0.05, SIZES, inner_steps=2) as world:
        (first,) = begin(world, [1], rollouts=0, rounds=6)
        assert not world.run_until(lambda: first.head.round - world.bootstrap.head.round > 3, 200)
        assert busy_shares(world, [first], 3)[0][0] > 0.8
        (second,) = world.add("trainer")
        commits = world.auditor.chain.commits
        assert world.run_until(lambda: any(len(each.body.contributions) == 2 for each in commits()), 600)
        assert abs(first.head.round - second.head.round) <= 1


@pytest.mark.parametrize(
    ("slownesses", "inner_steps"), [((1, 10, 10), 2), ((1, 10, 10), 8), ((1, 10), 8), ((1, 1, 10), 8)], ids=str
)
def test_with_speeds_of_ten_to_one_every_trainer_is_busy_and_its_work_counts(slownesses, inner_steps):
    with World(inner_steps=inner_steps, min_trainers=len(slownesses), grace_seconds=30.0) as world:
        trainers = begin(world, slownesses)
        shares, _ = busy_shares(world, trainers, 3 if slownesses.count(10) > 1 else 16)
        print([f"{share:.0%}" for share in shares])
        assert min(shares) >= 0.85
        applied = world.auditor.coins_at(world.bootstrap.head.commit)
        counts = [len(applied.intersection(world.auditor.coins_of(host.peer_id))) for host in trainers]
        assert 7 < counts[0] / counts[-1] < 13


def test_a_trainer_stops_at_the_most_steps_that_a_contribution_may_have():
    with World(min_trainers=3, max_steps_factor=3, grace_seconds=30.0) as world:
        begin(world, [1, 10, 10], rounds=5)
        assert max(each.body.steps for c in world.auditor.chain.commits() for each in c.body.contributions) == 6
