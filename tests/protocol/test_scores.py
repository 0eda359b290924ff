"""Held-out scores end a run for everyone at once, and the best round outlives pruning."""

import pytest

from pulse_swarm.envs.groups import Group
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.messages import Evaluation
from pulse_swarm.protocol.route import SNAPSHOT_ROUNDS
from pulse_swarm.store.index import load_best
from simulator.toys import BASE_HASH, ToyEnvironment
from simulator.world import World
from support.runs import commit, contribution, digest, identity, manifest


def scoring(monkeypatch, score_of):
    def reward(_self, rows, job, completions, step):  # a round has 2 steps, and is scored before them
        return [Group((1,), (completion,), (score_of(step // 2),)) for completion in completions]

    monkeypatch.setattr(ToyEnvironment, "reward", reward)


@pytest.mark.parametrize(
    ("condition", "last_scored", "reason"),
    [({"target_score": 4.0}, 4, "round 4 reached the target"), ({"early_stopping_patience": 2}, 10, "since round 6")],
)
def test_every_node_stops_at_the_same_round_without_the_bootstrap(monkeypatch, condition, last_scored, reason):
    scoring(monkeypatch, lambda number: min(number, 6))
    with World(held_out=1, eval_every=2, **condition) as world:
        world.start(world.bootstrap)
        nodes = [*world.add("trainer"), *world.add("trainer"), *world.add("rollout")]
        world.reach(2)
        syncs = [node.process.member.chain_sync for node in nodes]
        world.kill(world.bootstrap)
        assert world.run_until(lambda: not world.running(), 600)
        assert {chain_sync.head.round for chain_sync in syncs} == {last_scored + 1}
        assert all(reason in chain_sync.end_reason for chain_sync in syncs)


def test_scores_from_before_an_amendment_of_the_data_neither_win_nor_stop_the_run(monkeypatch):
    scoring(monkeypatch, lambda number: 100 if number <= 3 else min(number, 9))
    with World(held_out=1, eval_every=3, early_stopping_patience=2) as world:
        world.start(world.bootstrap)
        (trainer,) = world.add("trainer")
        world.reach(4)
        world.amend(b"other prompts")
        assert world.run_until(lambda: not trainer.process, 600)
        first = world.story_of(trainer, "order")[-1]["round"] + 1
        assert [event["round"] for event in world.story_of(trainer, "eval")] == sorted({0, 3, first, 6, 9, 12, 15, 16})
        assert load_best(world.bootstrap.process.member.folder)["best"].evaluation.round == 9


@pytest.mark.parametrize("past_snapshot", [0, 2])  # the simulator takes one every 4 rounds
def test_the_bootstrap_keeps_the_shortest_way_to_the_best_round_however_tight_its_disk(monkeypatch, past_snapshot):
    best_round = SNAPSHOT_ROUNDS + past_snapshot
    scoring(monkeypatch, lambda number: -abs(number - best_round))
    with World(held_out=1, eval_every=2) as world:
        world.bootstrap.max_disk = 1
        world.start(world.bootstrap)
        world.add("trainer")
        world.reach(4 * SNAPSHOT_ROUNDS + 5, seconds=2000)
        member = world.bootstrap.process.member
        best, blobs = load_best(member.folder)["best"], member.folder.blobs
        header = member.chain[best.evaluation.commit]
        assert header.round == best_round
        assert member.chain.ancestor_at(member.chain_sync.head, best_round + 1).commit.body.outcome.patch not in blobs
        steps = [blobs.read(patch).decode().split(">") for patch in best.patches]
        assert [BASE_HASH, *(after for _, after in steps)] == [*(before for before, _ in steps), header.weights_hash]
        assert len(steps) == 1 + past_snapshot


@pytest.mark.parametrize("best_round", [6, 8])
def test_a_bootstrap_fetches_the_best_round_that_it_missed_or_lost(monkeypatch, best_round):
    scoring(monkeypatch, lambda number: -abs(number - best_round))
    with World(held_out=1, eval_every=2) as world:
        world.start(world.bootstrap)
        world.add("trainer")
        world.reach(2)
        world.kill(world.bootstrap)
        world.reach(30)
        world.start(world.bootstrap)

        def holds_it():
            folder = world.bootstrap.process.folder
            best = load_best(folder).get("best-final")
            is_known = best and best.evaluation.round == best_round and best.patches
            return is_known and all(patch in folder.blobs for patch in best.patches) and best

        assert world.run_until(holds_it, 60)
        del world.bootstrap.files[f"blobs/{holds_it().patches[-1].hash}"]
        assert world.run_until(holds_it, 60)


@pytest.mark.parametrize("survivor", ["bootstrap", "trainer"])
def test_a_score_that_no_commit_carries_outlives_its_trainer_and_the_bootstrap(monkeypatch, survivor):
    scoring(monkeypatch, float)
    with World(held_out=1, eval_every=2) as world:
        world.start(world.bootstrap)
        (trainer,) = world.add("trainer")
        assert world.run_until(lambda: len(world.story_of(trainer, "eval")) == 2, 60)
        world.run_for(2.0)
        world.kill(trainer)
        world.kill(world.bootstrap)
        lost = (trainer.files, "score") if survivor == "bootstrap" else (world.bootstrap.files, "scores")
        del lost[0][lost[1]]
        world.bootstrap.files.pop("peers")
        for _ in range(2):
            world.kill(world.bootstrap)
            world.start(world.bootstrap)
            world.start(trainer)
            world.reach(max(world.rounds()) + 5)
        member = world.bootstrap.process.member
        carried = [
            score for header in member.chain.ancestry(member.chain_sync.head) for score in header.stats.evaluations
        ]
        assert {0, 2, 4} <= {score.round for score in (*carried, *member.membership.scores.uncommitted())}


def test_a_score_counts_once_and_only_for_a_round_of_its_own_history():
    run, author = manifest(), identity("a")
    chain = Chain(run)
    head = first = chain.add(commit(run, author, chain.root))
    for number, scored, score in ((1, digest("elsewhere"), 9), (7, first.id, 9), (1, first.id, 1), (1, first.id, 9)):
        evaluation = Evaluation(round=number, commit=scored, score=score, prompts=1, examples=())
        head = chain.add(commit(run, author, head, [contribution(run, author, head, evaluation=evaluation)]))
    assert (head.scoreboard.best.score, head.scoreboard.since_best) == (1, 0)
