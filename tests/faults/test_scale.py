"""Large swarms in the simulator."""

import pytest

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_node.parts import Loader
from pulse_node.trainer import train
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.store.folder import StateFolder
from simulator.world import World
from support.processes import Swarm


@pytest.mark.parametrize(
    ("trainers", "rollouts", "rounds"),
    [
        pytest.param(10, 60, 4, marks=pytest.mark.slow),
        pytest.param(64, 1000, 5, marks=[pytest.mark.large, pytest.mark.timeout(1800)]),
    ],
)
def test_a_swarm_advances_while_a_tenth_of_it_is_replaced_in_every_round(trainers, rollouts, rounds):
    with World(inner_steps=8, shards=8, grace_seconds=30.0) as world:
        world.keeps_story = False
        world.start(world.bootstrap)
        world.add("trainer", trainers)
        world.add("rollout", rollouts)
        world.reach(1)
        pace = 8 * world.job_seconds["step"]

        def replace_one(role):
            world.random.choice([world.kill, world.freeze])(world.random.choice(awake(role)))
            world.add(role)

        def awake(role):
            return [host for host in world.running(role) if host.process.parked is None]

        began = world.now
        for number in range(2, rounds + 2):
            for role, count in (("trainer", trainers), ("rollout", rollouts)):
                for _ in range(-(-count // 10)):
                    world.after(world.random.uniform(0, pace), replace_one, role)
            world.reach(number, [world.bootstrap], seconds=2 * (1.5 * pace + 30))
        took = (world.now - began) / rounds
        sizes = [len(event["contributors"]) for _, event in world.bootstrap.synced[-rounds:]]
        print(f"{took:.0f} s a round, where the steps take {pace:.0f} s. Contributors: {sizes}")
        assert min(sizes) >= 0.7 * trainers
        world.reach(rounds + 2, awake("trainer") + awake("rollout"), seconds=200)


class RealTensors(World):
    """The tiny Llama, real GRPO and the real codec, so that the trainers' updates overlap as real ones do."""

    def __init__(self, run_file):
        self._run_file = run_file
        super().__init__()

    def create_or_resume_run(self, settings):
        folder = self.open_folder(self.bootstrap, None)
        create_or_resume_run(self._run_file, folder, EventLog(None))
        return folder.run()

    def open_folder(self, host, on_write):
        with StateFolder.claim(self._run_file.parent / host.name) as folder:
            folder.unplug = lambda: None
            return folder

    async def play_role(self, member, compute, exchange):
        await (
            train(member, compute, exchange, Loader())
            if member.profile.role == "trainer"
            else super().play_role(member, compute, exchange)
        )


@pytest.mark.slow
def test_sixteen_trainers_each_download_far_less_than_an_all_gather(tmp_path, tiny_model):
    paper = {"learning_rate": 1e-6, "inner_steps": 8, "shards": 8}
    small = {"prompts_per_step": 4, "num_generations": 16, "held_out": 0}
    with RealTensors(Swarm(tmp_path, tiny_model).write_run(min_trainers=16, **paper, **small)) as world:
        world.start(world.bootstrap)
        trainers = world.add("trainer", 16)
        world.reach(3)
        member = trainers[0].process.member
        sent = [c for commit in member.chain.commits() for c in commit.body.contributions]
        assert len(sent) == 3 * 16
        shares = []
        for host in trainers:
            all_gather = sum(shard.size for c in sent if c.author != host.peer_id for shard in c.body.shards)
            shares.append(host.process.member.fetcher.received["updates"] / all_gather)
        print(f"downloads are {min(shares):.0%} to {max(shares):.0%} of an all-gather")
        assert 0 < min(shares) <= max(shares) <= 0.4
