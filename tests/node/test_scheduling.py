"""In the simulator: groups spread over rollout nodes, whose engines batch completions of varied length."""

import asyncio
from collections import Counter
from functools import cache
from random import Random
from statistics import fmean

import pytest

from pulse_swarm.config.resources import SAMPLES_AT_ONCE
from pulse_swarm.errors import CorruptStateError, NotFiniteError
from pulse_swarm.protocol.sampling import Completion
from simulator import toys
from simulator.clock import PROCESS
from simulator.world import World

# Completions have up to 256 tokens, 16 of which are one here. A decode step reads the weights once, and computes for
# each running sample. Here the second takes the most time, as on a slow CPU.
MAX_TOKENS, READ_SECONDS, SAMPLE_SECONDS = 16, 16 * 0.027, 16 * 0.008
FAST_SAMPLE_SECONDS = 16 * 0.0013  # SmolLM2-135M on 2 cores with AVX-512, where batching counts for far more
GROUP = 8


def lengths_for(job):
    """Log-normal, partly by prompt. One completion in ten is cut at the limit."""
    random = Random(job.seed + job.first_sample)
    typical = random.normalvariate(1.9, 0.45)
    return [min(MAX_TOKENS, 1 + int(random.lognormvariate(typical, 0.45))) for _ in range(job.samples)]


class BatchingEngine(toys.ToyEngine):
    """Makes one token of each running sample at a step."""

    max_samples, stop_tokens = SAMPLES_AT_ONCE, frozenset([0])

    def __init__(self):
        self.running, self.steps, self.failure = {}, 0, None
        PROCESS.get().engine = self

    def add(self, number, job):
        self.running[number] = self.steps, lengths_for(job)

    def abort(self, number):
        self.running.pop(number, None)

    def step(self):
        if failure := self.failure:
            self.failure = None
            raise failure
        self.steps += 1
        done = [number for number, (began, lengths) in self.running.items() if began + max(lengths) == self.steps]
        return {number: list(map(completion_of, self.running.pop(number)[1])) for number in done}

    def seconds_for(self, admitted):
        rows = sum(began + length > self.steps for began, lengths in self.running.values() for length in lengths)
        return READ_SECONDS + SAMPLE_SECONDS * (rows + sum(each.job.samples for each in admitted))


@cache
def completion_of(length):
    return Completion(tokens=[1] * (length - 1) + [0], logprobs=[-1] * length)


@pytest.fixture
def swarm(monkeypatch):
    """Returns a function that makes a world with one trainer, whose steps take next to no time."""
    monkeypatch.setattr(toys, "ToyEngine", BatchingEngine)
    monkeypatch.setattr(
        toys, "JOB", toys.JOB.model_copy(update={"max_tokens": MAX_TOKENS, "samples_per_prompt": GROUP})
    )
    backward = toys.ToyBackend.forward_backward

    def swarm(seed=0, **settings):
        world = World(seed, **{"inner_steps": 8, "prompts_per_step": 8, "grace_seconds": 30.0} | settings)
        world.job_seconds |= {
            "step": 0.2,
            "sample": lambda groups, _: 10 * (READ_SECONDS + len(groups) * GROUP * SAMPLE_SECONDS),
            "decode": lambda _, admitted: PROCESS.get().engine.seconds_for(admitted),
        }
        world.lengths = []

        def measuring(self, groups, *more):
            world.lengths += [len(completion.tokens) for group in groups for completion in group.completions]
            return backward(self, groups, *more)

        monkeypatch.setattr(toys.ToyBackend, "forward_backward", measuring)
        return world

    return swarm


def begin(world, slownesses, rounds=4):
    world.start(world.bootstrap)
    nodes = [host for slowness in slownesses for host in world.add("rollout", slowness=slowness)]
    (trainer,) = world.add("trainer")
    world.reach(rounds, [trainer], seconds=10_000)
    return trainer, nodes


def measure(world, trainer, rounds):
    """Returns the samples an hour of the next rounds, and who made them."""
    began, steps, world.lengths = world.now, len(world.story_of(trainer, "step")), []
    world.reach(trainer.head.round + rounds, [trainer], seconds=100_000)
    made = sum((Counter(step["samplers"]) for step in world.story_of(trainer, "step")[steps:]), Counter())
    return 3600 * made.total() / (world.now - began), made


@pytest.mark.parametrize(
    ("sample_seconds", "prompts_per_step", "least_gain"),
    [
        (SAMPLE_SECONDS, 8, 13),
        pytest.param(FAST_SAMPLE_SECONDS, 64, 13, marks=pytest.mark.slow),
        pytest.param(
            FAST_SAMPLE_SECONDS, 8, 6, marks=pytest.mark.slow
        ),  # a round has too few groups to fill 16 batches
    ],
)
def test_sixteen_rollout_nodes_multiply_the_samples_of_one_and_none_are_shorter(
    swarm, sample_seconds, prompts_per_step, least_gain, monkeypatch
):
    monkeypatch.setitem(globals(), "SAMPLE_SECONDS", sample_seconds)
    expected = fmean(n for seed in range(5000) for n in lengths_for(toys.JOB.model_copy(update={"seed": seed})))
    rates = []
    for nodes, first_round in ((1, 2), (16, 4)):
        with swarm(prompts_per_step=prompts_per_step) as world:
            trainer, _ = begin(world, [1] * nodes, first_round)
            rate, made = measure(world, trainer, 16 if prompts_per_step == 8 else 6)
            credits = trainer.process.member.chain_sync.credits.by_peer.values()
            stale = sum(credit.samples["stale"] for credit in credits)
            print(f"{nodes} nodes: {rate:.0f} samples an hour, {fmean(world.lengths):.2f} of {expected:.2f} tokens")
            assert (len(made), trainer.peer_id in made, stale) == (nodes, False, 0)
            assert fmean(world.lengths) == pytest.approx(expected, rel=0.035)  # two standard errors
            rates.append(rate)
    assert rates[1] >= least_gain * rates[0]


def test_nodes_get_groups_by_their_pace_and_a_slow_one_holds_nobody_up(swarm):
    with swarm() as world:
        trainer, nodes = begin(world, [0.1, 0.3, 10])
        rate, made = measure(world, trainer, 8)
        fast, slower, slowest = (made[host.peer_id] for host in nodes)
        assert fast / slower == pytest.approx(3, rel=0.2)
        assert slowest < slower / 10
        world.kill(nodes[2])
        assert rate > 0.9 * measure(world, trainer, 8)[0]


def test_a_node_that_dies_costs_only_its_groups(swarm):
    with swarm() as world:
        trainer, (dead, *rest) = begin(world, [0.3] * 4)
        world.kill(dead)
        _, made = measure(world, trainer, 3)
        credits = trainer.process.member.chain_sync.credits
        assert trainer.peer_id not in made
        assert [credits.of(host.peer_id).samples["stale"] for host in rest] == [0, 0, 0]


def test_a_group_may_take_hours(swarm, monkeypatch):
    monkeypatch.setitem(globals(), "lengths_for", lambda job: [2] * job.samples)
    with swarm(grace_seconds=3 * 3600.0, prompts_per_step=1, inner_steps=1, rounds=1) as world:
        world.job_seconds |= {"decode": 3600, "load_trainer": 60}
        world.start(world.bootstrap)
        (node,), (trainer,) = world.add("rollout"), world.add("trainer")
        assert world.run_until(lambda: world.story_of(trainer, "step"), 3 * 3600)
        assert (world.now > 6000, world.story_of(trainer, "step")[0]["sampler"]) == (True, node.peer_id)


def test_a_node_stops_on_groups_that_nobody_waits_for(swarm):
    with swarm() as world:
        trainer, (node,) = begin(world, [1], rounds=1)
        assert world.run_until(lambda: len(node.process.engine.running) >= 8, 600)
        world.stop(trainer)
        assert world.run_until(lambda: not trainer.process, 5)
        world.run_for(2 * (READ_SECONDS + SAMPLES_AT_ONCE * SAMPLE_SECONDS) + 1)
        assert not node.process.engine.running
        assert node.process.events.activity == "waiting for a trainer to join"


def test_weights_change_only_between_groups(swarm, monkeypatch):
    apply, running = toys.ToyRolloutWeights.apply, []
    monkeypatch.setattr(
        toys.ToyRolloutWeights,
        "apply",
        lambda *given: (running.append(len(PROCESS.get().engine.running)), apply(*given)),
    )
    with swarm() as world:
        world.add("trainer")
        begin(world, [0.2, 0.2])
        assert world.run_until(lambda: len(running) >= 8, 1000)
    assert not any(running)


@pytest.mark.parametrize(
    ("failure", "flipped", "resyncs"),
    [(NotFiniteError(), False, 0), (NotFiniteError(), True, 1), (CorruptStateError("the weights"), False, 1)],
)
def test_a_node_whose_engine_fails_rebuilds_its_weights_if_they_are_the_cause(swarm, failure, flipped, resyncs):
    with swarm() as world:
        trainer, (node,) = begin(world, [0.1], rounds=2)
        world.run_for(3)
        node.process.engine.failure, node.process.weights.flipped = failure, "x" * flipped
        assert world.run_until(lambda: not node.process.engine.failure, 10)
        world.run_for(1)
        assert (len(world.story_of(node, "corrupt")), len(world.story_of(node, "warning"))) == (resyncs, 1 - resyncs)
        world.reach(4, seconds=1000)
        assert measure(world, trainer, 1)[1].keys() == {node.peer_id}


def test_sampling_slow_rewards_and_training_all_overlap(monkeypatch):
    async def to_thread(function, *arguments, to_thread=asyncio.to_thread):
        await asyncio.sleep(3 * (getattr(function, "__name__", "") == "reward"))
        return await to_thread(function, *arguments)

    monkeypatch.setattr(asyncio, "to_thread", to_thread)
    with World(inner_steps=8, prompts_per_step=1) as world:
        world.job_seconds |= {"step": 2.0, "decode": 2.0}
        trainer, _ = begin(world, [1])
        assert fmean(step["seconds"] for step in world.story_of(trainer, "step")[8:24]) < 3.1
