"""Random faults in the simulator, and proof that its checks bite. `make simulate` runs 10,000 seeds."""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from pulse_node.outer_state import OuterState
from pulse_node.self_check import SelfCheck
from pulse_node.trainer_state import TrainerState
from pulse_swarm.protocol import chain, peer_table, rounds, sent_log
from pulse_swarm.protocol.round_events import Reduce
from pulse_swarm.swarm.gc import GarbageCollector
from simulator.__main__ import tell
from simulator.auditor import InvariantError
from simulator.storm import weather
from simulator.toys import ToyBackend, ToyOuterOptimizer

SEEDS = 32


def simulate(*arguments, **variables):
    command = [sys.executable, "-m", "simulator", *map(str, arguments)]
    folder, environment = Path(__file__).parents[1], os.environ | variables
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def test_the_invariants_hold_in_every_storm_and_the_rare_paths_are_taken():
    with simulate(0, SEEDS) as survey:
        report = survey.stdout.read()
    assert report.startswith(f"{SEEDS} of {SEEDS} seeds passed"), report
    for rare in (
        "fork",
        "damaged",
        "fetched snapshot",
        "saved",
        "returned contribution",
        "killed in a write",
        "final",
        "corrupt",
        "caught_up",
    ):
        assert f"'{rare}'" in report


@pytest.mark.slow
def test_a_seed_tells_the_same_story_in_any_process(capsys):
    first = simulate(7, PYTHONHASHSEED="random").communicate()[0]
    tell(7)
    second = capsys.readouterr().out
    assert first == second
    assert first.count("synced") > 20


def test_a_seed_tells_the_same_story_on_a_machine_of_any_speed(monkeypatch):
    stories = []
    for seconds_per_reading in (0, 1):
        for clock in ("monotonic", "perf_counter"):
            monkeypatch.setattr(time, clock, partial(next, count(0, seconds_per_reading)))
        stories.append(weather(7).story)
    monkeypatch.undo()
    assert stories[0] == stories[1]


def left_out_work_is_dropped(monkeypatch):
    reconcile = sent_log.SentLog.reconcile
    monkeypatch.setattr(sent_log.SentLog, "reconcile", lambda *given, **named: (reconcile(*given, **named)[0], []))


def work_in_a_losing_sibling_is_thought_included(monkeypatch):
    reconcile = sent_log.SentLog.reconcile

    class AnyBranch:
        def __init__(self, real):
            self.includes = lambda _, sent: any(sent in commit.body.contributions for commit in real.commits())

    monkeypatch.setattr(
        sent_log.SentLog, "reconcile", lambda self, real, head, **_: reconcile(self, AnyBranch(real), head)
    )


def overlapped_steps_are_not_rebased(monkeypatch):
    monkeypatch.setattr(ToyBackend, "shift", lambda *_: None)


def a_saved_error_buffer_is_sent_again_after_a_crash(monkeypatch):
    restore = TrainerState.restore

    def without_the_gate(self):
        self.parts.outer.compress = lambda *_: []
        try:
            return restore(self)
        finally:
            del self.parts.outer.compress

    monkeypatch.setattr(TrainerState, "restore", without_the_gate)


def an_owner_sums_without_a_late_plans_first_contributor(monkeypatch):
    adopt = rounds.Round._adopt

    def careless(self, plan, now):
        skip = plan.body.attempt > 0 and len(plan.body.contributions) > 1
        return [Reduce(job.plan, job.shard, job.parts[skip:], job.steps[skip:]) for job in adopt(self, plan, now)]

    monkeypatch.setattr(rounds.Round, "_adopt", careless)


def a_snapshot_lacks_the_momentum(monkeypatch):
    reset = ToyOuterOptimizer.load_snapshot

    def forgetful(self, snapshot):
        reset(self, snapshot)
        self.momentum = ""

    monkeypatch.setattr(ToyOuterOptimizer, "load_snapshot", forgetful)
    monkeypatch.setattr(
        OuterState,
        "settle_at",
        lambda self, header: vars(self).update(commit=header.id, _weights_hash=header.weights_hash),
    )


def fork_choice_sticks_to_its_own_history(monkeypatch):
    choose = chain.Chain.choose

    def loyal(self, heads, avoiding=()):
        own, *others = [*heads] or [self.root.id]
        return choose(self, [own, *(h for h in others if h in self and self.leads_to(own, self[h]))], avoiding)

    monkeypatch.setattr(chain.Chain, "choose", loyal)


def pruning_takes_the_local_copies(monkeypatch):
    collect = GarbageCollector.collect
    monkeypatch.setattr(GarbageCollector, "collect", lambda self, head, in_use: collect(self, head, ()))


def a_peer_that_was_once_gone_is_never_live_again(monkeypatch):
    note = peer_table.PeerTable.note

    def grudging(self, status, heard, **more):
        if status.author not in self.records or self.status_of(status.author):
            note(self, status, heard, **more)

    monkeypatch.setattr(peer_table.PeerTable, "note", grudging)


def fork_choice_ignores_the_final_commit(monkeypatch):
    choose = chain.Chain.choose

    def by_work_alone(self, heads, avoiding=()):
        final, self.final = self.final, self.root
        try:
            return choose(self, heads, avoiding) if not self.is_stopped else final
        finally:
            self.final = final

    monkeypatch.setattr(chain.Chain, "choose", by_work_alone)


def a_trainer_never_checks_its_own_state(monkeypatch):
    monkeypatch.setattr(SelfCheck, "check_shared", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "symptom", "first_seed"),
    [
        (left_out_work_is_dropped, "books", 0),
        (work_in_a_losing_sibling_is_thought_included, "books", 10),
        (overlapped_steps_are_not_rebased, "books|applied twice", 0),
        (a_saved_error_buffer_is_sent_again_after_a_crash, "applied twice|books", 32),
        (an_owner_sums_without_a_late_plans_first_contributor, "refused .* a wrong sum", 37),
        (a_snapshot_lacks_the_momentum, "wrong weights", 0),
        (fork_choice_sticks_to_its_own_history, "no progress", 38),
        (pruning_takes_the_local_copies, "books", 10),
        (a_peer_that_was_once_gone_is_never_live_again, "no progress", 0),
        (fork_choice_ignores_the_final_commit, "finality", 0),
        (a_trainer_never_checks_its_own_state, "false hash|honest peer was refused", 5),
    ],
)
def test_a_planted_bug_is_caught(plant, symptom, first_seed, monkeypatch):
    """The search starts at a seed that shows the bug, which a change to the nodes may move."""
    plant(monkeypatch)
    with pytest.raises(InvariantError, match=symptom):
        for seed in range(first_seed, first_seed + 100):
            weather(seed)
