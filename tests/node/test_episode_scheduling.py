"""Episodes in the simulator: which node samples each turn, and what a death or a cheat between turns costs."""

from collections import Counter

import pytest

from simulator import toys
from simulator.clock import PROCESS
from simulator.world import World

TURNS = 4


@pytest.fixture
def world(monkeypatch):
    """It records the batches that are trained on, and who has sampled each turn, by its seed."""
    backward = toys.ToyBackend.forward_backward

    def record(self, groups, *more):
        world.episodes += [episode for group in groups for episode in group.completions]
        return backward(self, groups, *more)

    def complete(_engine, job):
        process = PROCESS.get()
        world.turns.append(
            (job.seed - len(job.prompts[0]) // 2, job.first_sample, len(job.prompts[0]) // 2, process.peer_id)
        )
        is_false = process.peer_id in world.suspects and len(job.prompts[0]) == 3
        return toys.COMPLETION.model_copy(update={"logprobs": (-2.0,)}) if is_false else toys.COMPLETION

    monkeypatch.setattr(toys.ToyBackend, "forward_backward", record)
    monkeypatch.setattr(toys.ToyEngine, "complete", complete)
    monkeypatch.setattr(toys.ToyEngine, "max_samples", 64)
    with World(max_tool_calling_iterations=TURNS - 1, prompts_per_step=8, inner_steps=4) as world:
        world.episodes, world.turns = [], []
        world.start(world.bootstrap)
        yield world


def samplers_of(world):
    """Returns who has sampled each turn of each episode, in order."""
    found = {}
    for seed, sample, turn, peer in world.turns:
        found.setdefault((seed, sample), {})[turn] = peer
    return {episode: list(turns.values()) for episode, turns in found.items()}


def half_done_on(world, host):
    return [e for e, peers in samplers_of(world).items() if peers == [host.peer_id] * 2]


def test_many_episodes_are_in_flight_and_each_stays_with_its_node(world):
    nodes, (trainer,) = world.add("rollout", 3), world.add("trainer")
    world.reach(2, [trainer])
    world.turns.clear()
    assert world.run_until(lambda: sum(len(half_done_on(world, host)) for host in nodes) >= 8, 100)
    world.reach(6, [trainer])
    whole = [peers for peers in samplers_of(world).values() if len(peers) == TURNS]
    assert {peers[0] for peers in whole} == {host.peer_id for host in nodes}
    assert all(len(set(peers)) == 1 for peers in whole)
    assert {(episode.tokens, len(episode.turns)) for episode in world.episodes} == {((1, 2, 1, 2, 1, 2, 1), TURNS)}


@pytest.mark.parametrize("has_other_node", [True, False])
def test_an_episode_goes_on_where_a_dead_node_has_left_it(world, has_other_node):
    (dead, *others), (trainer,) = world.add("rollout", 1 + has_other_node), world.add("trainer")
    world.reach(3, [trainer])
    world.turns.clear()
    assert world.run_until(lambda: half_done_on(world, dead), 100)
    begun = half_done_on(world, dead)
    world.kill(dead)
    world.reach(trainer.head.round + 3, [trainer])
    heir = (others or [trainer])[0].peer_id
    assert {(peers[0], peers[-1], len(peers)) for peers in map(samplers_of(world).get, begun)} == {
        (dead.peer_id, heir, TURNS)
    }
    shared = sum(episode.turns[0].source != episode.turns[-1].source for episode in world.episodes)
    assert shared >= len(begun)


def test_a_false_later_turn_is_caught_and_never_trained_on(world):
    (cheat, honest), (trainer,) = world.add("rollout", 2), world.add("trainer")
    world.suspects.add(cheat.peer_id)
    world.reach(5, [trainer])
    assert {event["peer_id"] for event in world.story_of(trainer, "rejected")} == {cheat.peer_id}
    assert {logprob for episode in world.episodes for logprob in episode.logprobs} == {-1, 0}
    assert sum((Counter(step["samplers"]) for step in world.story_of(trainer, "step")), Counter())[honest.peer_id]
