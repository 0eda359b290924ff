"""In the simulator: the chain credits each node with the work that it did, and every node counts the same."""

from collections import Counter

from pulse_node.rollout_pool import STALE
from pulse_swarm.monitor.dashboard.collector import Collector, PeerTablePoller
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.protocol.credit import LATE
from simulator.world import World


def test_every_sample_is_credited_once_to_its_trainer_and_its_sampler():
    with World(rounds=12) as world:
        world.start(world.bootstrap)
        trainers, rollouts = world.add("trainer", 3), world.add("rollout", 3)
        world.reach(4)
        rollouts += world.add("rollout")
        assert world.run_until(lambda: world.running() == [world.bootstrap], 600)

        credits = world.bootstrap.process.member.chain_sync.credits
        steps = [(host, step) for host in trainers for step in world.story_of(host, "step")]
        done = sum((Counter(step["samplers"] | {host.peer_id: step["samples"]}) for host, step in steps), Counter())
        for host in trainers + rollouts:
            work = host.synced[-1][1]["work"]
            assert work == credits.of(host.peer_id).summary
            assert work["accepted"] == done[host.peer_id] > 0


def test_a_restarted_node_shows_the_stored_credit_and_leaves_its_own_state_alone(tmp_path):
    with World() as world:
        world.start(world.bootstrap)
        (trainer,), (rollout,) = world.add("trainer"), world.add("rollout")
        world.reach(5)
        earned = rollout.synced[-1][1]["work"]
        world.kill(rollout)
        world.job_seconds["load_rollout"] = 1000.0
        world.start(rollout)
        assert world.run_until(lambda: rollout.process.member, 60)
        node = rollout.process.member
        node.folder.events_file = tmp_path / "events.jsonl"

        async def collect():
            poller = PeerTablePoller(node.chain, node.membership, node.transport)
            parts = node.chain_sync, node.membership, poller, node.admission, node.examples, node.samples.log
            collector, status = Collector(*parts, node.folder, node.events, None), node.membership.own
            collector.update_series()
            assert node.membership.own is status
            return swarm_state(await collector.collect())

        state = world.loop.run_until_complete(collect())
        shown = {peer["peer_id"]: peer["work"] for peer in state["peers"]}
        assert (state["round"], shown[rollout.peer_id], shown[trainer.peer_id]["rounds"]) == (5, earned, 5)
        assert earned["accepted"] > 0
        assert (node.chain_sync.head.round, node.chain_sync.credits.by_peer) == (0, {})


def test_slow_nodes_are_told_why_their_work_is_stale():
    with World(grace_seconds=5.0) as world:
        world.start(world.bootstrap)
        (fast, *_), _ = world.add("trainer", 3), world.add("rollout", 3)
        world.reach(2)
        (trainer,), (rollout,) = world.add("trainer", slowness=10), world.add("rollout", slowness=40)
        requests = Counter()
        world.internet.taps.append(lambda _, receiver, method, __: requests.update([(receiver, method.name)]))
        world.reach(40, [fast], seconds=3000)

        credits = fast.process.member.chain_sync.credits
        assert credits.of(trainer.peer_id).summary["reasons"] == {"stale": LATE}
        assert credits.of(rollout.peer_id).summary["reasons"] == {"stale": STALE}
        assert sum(credits.of(rollout.peer_id).samples.values()) <= requests[rollout.peer_id, "sample"]
