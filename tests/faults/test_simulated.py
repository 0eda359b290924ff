"""One fault at a time, aimed and timed, in the simulator. Its invariants are checked throughout."""

from collections import Counter
from itertools import pairwise, permutations
from statistics import fmean

import pytest

from pulse_swarm.protocol.rounds import DEADLINE_PACES
from simulator.toys import ToyOuterOptimizer
from simulator.world import JOB_SECONDS, SETTINGS, SHORTENED, World

PACE = SETTINGS["inner_steps"] * (JOB_SECONDS["step"] + JOB_SECONDS["sample"])
DEADLINE = DEADLINE_PACES * PACE + SETTINGS["grace_seconds"]


def begin(world, trainers, rollouts=0, rounds=2):
    world.start(world.bootstrap)
    hosts = world.add("trainer", trainers), world.add("rollout", rollouts)
    world.reach(rounds)
    return hosts


def seconds_per_round(host, rounds):
    return fmean(later - earlier for (earlier, _), (later, _) in pairwise(host.synced[-rounds - 1 :]))


PHASES = {
    "training": lambda method, request: method == "greet" and not request.status.body.stored,
    "announcing": lambda method, request: method == "round" and request.contribution,
    "proposing": lambda method, request: method == "round" and request.plan,
    "fetching its shard": lambda method, request: method == "blob-chunk",
    "having summed": lambda method, request: method == "round" and request.sum,
    "having committed": lambda method, request: method == "greet" and request.status.body.stored,
}


@pytest.mark.parametrize("harm", ["kill", "freeze"])
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    ("seed", "lag"),
    [(0, 0), (2, 0.06), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((1, 0.03), (3, 0.2)))],
)
def test_the_rest_commit_within_two_deadlines_whenever_a_trainer_goes(harm, phase, seed, lag):
    with World(seed) as world:
        trainers, _ = begin(world, 4, 1)
        victims = []

        def tap(sender, _receiver, method, request):
            host = next((host for host in trainers if host.peer_id == sender), None)
            if host and not victims and PHASES[phase](method.name, request):
                victims.append((host, world.now, host.head.round))
                world.after(lag, getattr(world, harm), host)

        world.internet.taps.append(tap)
        assert world.run_until(lambda: victims, 2 * DEADLINE)
        ((victim, struck, round_number),) = victims
        rest = [host for host in world.running() if host is not victim]
        world.reach(round_number + 1, rest)
        assert world.now - struck < 2 * DEADLINE
        world.reach(round_number + 3, rest)
        assert len(rest[0].synced[-1][1]["contributors"]) == 3

        world.thaw(victim) if harm == "freeze" else world.start(victim)
        assert world.run_until(lambda: len(rest[0].synced[-1][1]["contributors"]) == 4, 10 * DEADLINE)


@pytest.mark.parametrize("inner_steps", [1, 2, 8])
@pytest.mark.parametrize(("fast_ones", "seed"), [(1, 0), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_a_trainer_ten_times_slower_does_not_set_the_pace_and_its_work_counts(inner_steps, fast_ones, seed):
    # The grace is so long that waiting for the slow one in every round would fit within the deadline.
    # With three fast ones and short rounds, about one seed in seven misses a bound.
    with World(seed, inner_steps=inner_steps, grace_seconds=300.0) as world:
        (fast, *_), _ = begin(world, fast_ones, rounds=5)
        alone = seconds_per_round(fast, 4)
        (slow,) = world.add("trainer", slowness=10)
        world.reach(10, [fast], seconds=3000)
        world.reach(42, [fast], seconds=9000)
        print(f"rounds take {seconds_per_round(fast, 32) / alone:.2f} times as long")
        assert seconds_per_round(fast, 32) < 1.1 * alone
        steps = len(world.auditor.coins_of(slow.peer_id))
        assert steps >= 3
        assert world.auditor.share_applied(slow.peer_id, fast.head.commit) * steps >= steps - 2


@pytest.mark.parametrize("harm", ["kill", "freeze", "hang"])
def test_a_dead_rollout_nodes_requests_go_elsewhere(harm):
    with World() as world:
        (trainer,), (dead, spare) = begin(world, 1, 2, rounds=3)
        assert {dead.peer_id, spare.peer_id} <= {
            peer for step in world.story_of(trainer, "step") for peer in step["samplers"]
        }
        for host, successor in ((dead, spare), (spare, trainer)):
            setattr(host, "slowness", 1e6) if harm == "hang" else getattr(world, harm)(host)
            world.reach(trainer.head.round + 1, [trainer], seconds=2 * DEADLINE)
            world.reach(trainer.head.round + 3, [trainer], seconds=3 * DEADLINE)
            assert {peer for step in world.story_of(trainer, "step")[-4:] for peer in step["samplers"]} == {
                successor.peer_id
            }


@pytest.mark.parametrize("seed", range(5))
def test_four_trainers_started_at_the_same_instant_end_in_one_history(seed):
    with World(seed, rounds=4) as world:
        world.internet.delay = 0.01, 0.5
        world.start(world.bootstrap)
        trainers = world.add("trainer", 4)
        assert world.run_until(lambda: not world.running("trainer"), 200)
        assert len({(host.synced[-1][1]["round"], host.synced[-1][1]["commit"]) for host in trainers}) == 1


@pytest.mark.parametrize("has_bootstrap", [True, False])
@pytest.mark.parametrize("seconds", [20, 200])
def test_both_sides_of_a_partition_train_and_the_final_one_wins_or_else_that_with_more_work(seconds, has_bootstrap):
    with World() as world:
        trainers, (rollout,) = begin(world, 3, 1)
        few, many = [trainers[0], rollout], trainers[1:]
        world.split([*few, world.bootstrap], many)
        if not has_bootstrap:
            world.kill(world.bootstrap)
        world.run_for(seconds + DEADLINE)
        assert min(world.rounds()) > 3
        winning, losers = (world.final.id, many) if has_bootstrap else (many[0].head.commit, few)
        world.internet.heal()
        world.reach(max(world.rounds()) + 2)
        chain = world.auditor.chain
        assert chain.leads_to(winning, chain[rollout.head.commit])
        assert all(world.story_of(host, "fork") for host in losers)
        assert world.run_until(lambda: len(rollout.synced[-1][1]["contributors"]) == 3, 2 * DEADLINE)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cut", ["black_holes", "firewalls"])
@pytest.mark.parametrize("both_ways", [True, False])
def test_rounds_go_on_while_two_trainers_cannot_reach_each_other_but_a_third_reaches_both(cut, both_ways, seed):
    with World(seed) as world:
        (first, second, third), _ = begin(world, 3)
        world.split([first], [second], getattr(world.internet, cut), both_ways=both_ways)
        for number in range(3, 10):
            world.reach(number, [third], seconds=2 * DEADLINE)


def test_peers_go_on_without_the_bootstrap_and_restart_from_memory():
    with World() as world:
        (first, second), (rollout,) = begin(world, 2, 1)
        world.kill(world.bootstrap)
        world.reach(5)
        for host in (second, rollout):
            world.kill(host)
            world.start(host)
        world.reach(9)
        assert len(first.synced[-1][1]["contributors"]) == 2
        world.run_for(100)
        world.start(world.bootstrap)
        world.reach(first.head.round + 1)


@pytest.mark.parametrize(("seed", "order"), list(enumerate(permutations(range(4)))))
def test_after_a_blackout_the_run_resumes_from_the_last_commit_in_any_order(seed, order):
    with World(seed) as world:
        trainers, _ = begin(world, 3, rounds=4)
        trainers[seed % 3].writes_left = seed  # the power goes in the middle of some write
        world.run_until(lambda: len(world.running()) < 4, 100)
        for host in world.hosts:
            world.kill(host)
        last = max((host.synced[-1][1] for host in world.hosts), key=lambda event: event["round"])
        for place, number in enumerate(order):
            world.after(3 * place, world.start, world.hosts[number])
        world.run_for(10)
        world.reach(last["round"] + 2)
        chain = world.auditor.chain
        assert chain.leads_to(last["commit"], chain[trainers[0].head.commit])


@pytest.mark.parametrize("fails_meanwhile", [False, True])
@pytest.mark.parametrize("moment", [0.5, 3.2, 5.9, 6.2, 6.4])
@pytest.mark.parametrize("overlap_above", [0.0, 1.0])
def test_a_clean_stop_loses_no_step(moment, fails_meanwhile, overlap_above):
    with World(overlap_above=overlap_above, rounds=9) as world:
        (stopped, other), _ = begin(world, 2)
        world.run_for(moment)
        world.stop(stopped)
        if fails_meanwhile:  # as when it hears of its ban: the task group cancels it again
            world.after(0.01, stopped.process.task.cancel)
        world.reach(5, [other])
        before = len(world.auditor.coins_of(stopped.peer_id))
        world.start(stopped)
        world.reach(9, [world.bootstrap])
        coins = len(world.auditor.coins_of(stopped.peer_id))
        assert world.auditor.share_applied(stopped.peer_id, world.bootstrap.head.commit) * coins == pytest.approx(coins)
        assert coins > before


@pytest.mark.parametrize("has_bootstrap", [True, False])
@pytest.mark.parametrize("trainers", [1, 4])
def test_with_eight_rollout_nodes_the_trainers_upload_each_patch_at_most_three_times(trainers, has_bootstrap):
    with World() as world:
        trainers, rollouts = begin(world, trainers, 8)
        if not has_bootstrap:
            world.kill(world.bootstrap)
        world.reach(5)
        world.internet.blob_bytes.clear()
        world.reach(10)
        chain, uploads, everyones = world.auditor.chain, Counter(), Counter()
        patches = [
            header.commit.body.outcome.patch
            for header in chain.ancestry(chain[rollouts[0].head.commit])
            if header.round > 5
        ]
        for patch in patches:
            for (sender, _, name), size in world.internet.blob_bytes.items():
                if name == patch.hash:
                    uploads[name] += size / patch.size * any(sender == host.peer_id for host in trainers)
                    everyones[name, sender] += size / patch.size
        assert len(uploads) == 5
        assert max(uploads.values()) == (1 if has_bootstrap else 2)
        assert max(everyones.values()) == 2


@pytest.mark.parametrize("role", ["trainer", "rollout", "bootstrap"])
def test_a_joiner_starts_from_a_snapshot_when_the_early_rounds_are_pruned(role):
    with World() as world:
        begin(world, 2, rounds=30)
        first_patch = world.auditor.chain.commits()[0].body.outcome.patch
        assert not any(f"blobs/{first_patch.hash}" in host.files for host in world.hosts)
        (joiner,) = world.add(role)
        world.reach(32, seconds=3 * DEADLINE)
        assert world.story_of(joiner, "fetched")
        assert [event["round"] for _, event in joiner.synced][:2] == [0, 28]


def test_a_slow_joiner_keeps_what_it_needs_from_being_pruned_and_catches_up(monkeypatch):
    monkeypatch.setattr(ToyOuterOptimizer, "snapshot_padding", 10_000)  # larger than many rounds, as a real one is
    monkeypatch.delitem(SHORTENED, "pulse_swarm.net.transfer.LEASE_SECONDS")
    with World() as world:
        (trainer,), _ = begin(world, 1, rounds=13)
        world.job_seconds["jump"] = 100  # while the run takes four more snapshots
        world.kill(world.bootstrap)  # it would hold the whole history
        (joiner,) = world.add("trainer", entry_points=[trainer.peer_id])
        assert world.run_until(lambda: joiner.peer_id in trainer.synced[-1][1]["contributors"], 400)
        loads = [event for event in world.story_of(joiner, "working") if event["task"].startswith("loading round")]
        assert len(loads) == 1


def test_a_joiner_that_has_caught_up_holds_the_snapshot_that_it_read_but_no_rounds(monkeypatch):
    monkeypatch.setitem(SHORTENED, "pulse_swarm.net.transfer.LEASE_SECONDS", 1000.0)
    with World() as world:
        (trainer,), _ = begin(world, 1, rounds=13)
        world.split([world.bootstrap], world.add("rollout", entry_points=[trainer.peer_id]), world.internet.firewalls)
        snapshot = trainer.process.member.membership.own.snapshots[0]
        world.reach(30)
        patches = {commit.body.round: commit.body.outcome.patch for commit in world.auditor.chain.commits()}
        assert f"blobs/{snapshot.weights.hash}" in trainer.files
        assert min(number for number, patch in patches.items() if f"blobs/{patch.hash}" in trainer.files) == 25


def test_a_waiting_node_says_for_what_and_for_whom():
    with World() as world:
        trainers = world.add("trainer", 2)
        world.run_for(5)
        assert trainers[0].process.events.activity == "waiting for the bootstrap: does not answer"
        world.start(world.bootstrap)
        world.reach(2)
        world.freeze(trainers[1])
        awaiting = f"waiting for contributions from {trainers[1].name}"
        assert world.run_until(lambda: trainers[0].process.events.activity == awaiting, DEADLINE)


def test_a_trainer_that_is_stopped_during_an_outer_step_says_which_round_it_saved():
    with World() as world:
        (trainer,), _ = begin(world, 1)
        world.job_seconds["adopt"] = 5
        assert world.run_until(lambda: trainer.process.events.activity.startswith("applying"), DEADLINE)
        world.run_for(1)
        world.stop(trainer)
        assert world.run_until(lambda: not trainer.process, DEADLINE)
        checkpoint = world.auditor.chain[trainer.files["checkpoint"][0].commit]
        assert world.story_of(trainer, "saved")[-1]["round"] == checkpoint.round == trainer.synced[-1][1]["round"] + 1
