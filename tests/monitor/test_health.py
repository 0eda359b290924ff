"""Who holds the chain's weights, whether the run has a pace, and what is wrong: in JSON, metrics and status."""

import json
from io import StringIO

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.live import Live

from pulse_swarm.cli.status import _StatusPrinter
from pulse_swarm.monitor.dashboard.health import DEPARTURE_SECONDS, findings
from pulse_swarm.monitor.dashboard.metrics import render_metrics
from pulse_swarm.monitor.dashboard.page import short_names
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.protocol.messages import Position
from pulse_swarm.protocol.reports import WITHOUT_SIGNAL, Vitals, reward_metric
from support.fake_run import FUNCTIONS, FakeRun
from support.runs import digest


def trained_run(rounds=10, trainers=3, rollouts=0, **round_):
    run = FakeRun(trainers, rollouts, rounds=100)
    run.commit(rounds, **round_)
    run.heartbeat()
    return run


def position_at(run, number):
    """Returns the position of a node at this round, which the serving node may not have heard of."""
    headers = run.view().series.headers
    unknown = Position(round=number, commit=digest(), weights_hash=digest())
    return headers[number].position if number < len(headers) else unknown


def metrics(state):
    families = text_string_to_metric_families(render_metrics(state).decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def status(state, *, then_silence=False):
    """Returns what `pulse-swarm status --watch` shows on a terminal of 80 columns."""
    live = Live(console=Console(file=StringIO(), force_terminal=True, width=80, height=50), auto_refresh=False)
    watcher, plain = _StatusPrinter(live, as_json=False), Console(file=StringIO(), width=80)
    for reply in (json.dumps(state).encode(), *[None] * then_silence):
        watcher.show(reply)
    plain.print(live.get_renderable())
    return plain.file.getvalue()


def test_restarted_trainers_are_catching_up():
    run = trained_run()
    run.change("trainer-2", head=position_at(run, 0))
    run.change("trainer-3", head=None)
    state = swarm_state(run.view())
    assert state["sync"] == {"in_sync": 1, "loading": 1, "behind": 1, "ahead": 0, "differs": 0}
    assert [peer["sync"] for peer in state["peers"]] == ["in_sync", "behind", "loading", None]
    assert state["next_round"]["awaited"] == [run.ids["trainer-1"]]
    assert (metrics(state)["pulse_nodes", "in_sync"], metrics(state)["pulse_nodes", "behind"]) == (1, 1)
    assert "same weights: 1 of 3, 2 catching up\n" in status(state)


@pytest.mark.parametrize(
    ("round_seconds", "number", "head_seconds", "delay", "sync"),
    [
        (20, 11, 19, 0, "in_sync"),
        (20, 12, 19, 0, "ahead"),
        (20, 9, 19, 0, "in_sync"),
        (20, 9, 21, 0, "behind"),
        (20, 8, 1, 0, "behind"),
        (20, 8, 1, 15, "in_sync"),  # as of the bootstrap's peer table, which is 15 s old
        (0.5, 13, 0, 0, "in_sync"),
        (0.5, 7, 0, 0, "in_sync"),
        (0.5, 7, 5, 0, "behind"),
        (0.5, 2, 0, 0, "behind"),
        (0.1, 0, 0, 0, "behind"),
    ],
)
def test_sync_allows_for_the_time_that_a_commit_takes_to_spread(round_seconds, number, head_seconds, delay, sync):
    run = trained_run(timing=(round_seconds, 0))
    run.change("trainer-1", head=position_at(run, number), age_seconds=60, delay_seconds=delay)
    assert run.view(head_seconds=head_seconds).sync[run.ids["trainer-1"]] == sync


def test_a_lone_trainer_that_is_a_round_ahead_is_checked_as_soon_as_its_commit_is_known():
    run = trained_run(trainers=1)
    run.change("trainer-1", head=position_at(run, 11))
    state = swarm_state(run.view())
    assert (state["sync"]["in_sync"], state["progress"], state["next_round"]["awaited"]) == (1, "training", [])
    served, newest = run.head, run.commit()
    run.head = served
    for position, sync in [
        (newest.position, "in_sync"),
        (newest.position.model_copy(update={"weights_hash": digest()}), "differs"),
    ]:
        run.change("trainer-1", head=position)
        peer = swarm_state(run.view())["peers"][0]
        assert (peer["sync"], peer["agrees"]) == (sync, sync == "in_sync")


def test_a_serving_node_that_is_far_behind_does_not_count_itself():
    run = trained_run(trainers=1, rollouts=1)
    run.change("trainer-1", head=position_at(run, 50))
    state = swarm_state(run.view(me=run.ids["rollout-1"]))
    assert (state["progress"], [peer["sync"] for peer in state["peers"]]) == ("waiting", ["ahead", "behind", None])


@pytest.mark.parametrize(
    ("change", "fields", "progress"),
    [
        (lambda run: None, {}, "training"),
        (lambda run: run.order("pause"), {}, "paused"),
        (lambda run: run.change("trainer-1", online=False), {}, "waiting"),
        (lambda run: run.change("trainer-1", head=position_at(run, 0)), {}, "waiting"),
        (lambda run: None, {"head_seconds": 999}, "overdue"),
        (lambda run: None, {"end_reason": "the organiser has stopped it"}, "finished"),
    ],
)
def test_only_a_run_that_is_training_has_a_pace(change, fields, progress):
    change(run := trained_run(trainers=1, rollouts=1))
    state, is_training = swarm_state(run.view(**fields)), progress == "training"
    pace = (20, 90 * 20) if is_training else (None, None)
    assert (state["progress"], state["round_seconds"], state["seconds_left"]) == (progress, *pace)
    assert any(peer["samples_per_second"] for peer in state["peers"]) == is_training
    assert bool(state["next_round"]["awaited"]) == (progress in ("training", "overdue"))
    assert (metrics(state)["pulse_progress", progress], metrics(state).get(("pulse_seconds_left",))) == (1, pace[1])
    assert ("30 min to go" in status(state), "Healthy" in status(state)) == (is_training, is_training)


def test_status_claims_no_health_or_pace_while_the_bootstrap_is_silent():
    shown = status(swarm_state(trained_run().view()), then_silence=True)
    assert ("has not answered" in shown, "Healthy" in shown, "to go" in shown) == (True, False, False)


@pytest.mark.parametrize(
    ("first", "latest", "level", "words"),
    [
        ((0.1, 0.1), (1.0, 0.98), "note", "looks solved"),
        ((1.0, 1.0), (1.0, 1.0), "note", "looks solved"),
        ((0.0, 0.0), (0.0, 0.0), "warning", "looks too hard"),
        ((0.1, 0.1), (1.0, 0.0), "warning", "stuck at 1.00, and began at 0.20"),
        ((0.4, 0.4), (0.0, 0.0), "warning", "stuck at 0.00, and began at 0.80"),
        ((-9.0, 0.0), (0.0, 0.0), "note", "solved, unless a higher reward is possible"),
        ((-9.0, 0.0), (-9.0, 0.0), "warning", "stuck at -9.00"),
    ],
)
def test_solved_and_too_hard_are_told_apart_and_hide_nothing(first, latest, level, words):
    run = FakeRun()
    for rounds, rewards in ((1, first), (5, latest)):
        stats = dict(zip(map(reward_metric, FUNCTIONS), rewards, strict=True)) | {WITHOUT_SIGNAL: 1.0}
        run.commit(rounds, reward=sum(rewards), metrics=stats, seconds=(12, 4, 0))
    run.heartbeat()
    run.change("trainer-2", online=False, age_seconds=20)
    state = swarm_state(run.view())
    said = [state["health"], *state["health"]["also"]]
    assert [each["level"] for each in said if words in each["text"]] == [level]
    assert (state["health"]["text"], metrics(state)["pulse_healthy",]) == ("trainer-2 no longer answers.", 0)
    assert all(
        trouble in " ".join(status(state).split()) for trouble in (words, "add rollout nodes", "no longer answers")
    )


def test_peers_that_left_recently_are_named():
    run = trained_run(trainers=2, rollouts=3)
    run.change("rollout-1", online=False, age_seconds=DEPARTURE_SECONDS + 1)
    run.order("ban", "rollout-2")
    run.change("trainer-2", online=False, age_seconds=9, leaving=True)
    left, healthy = findings(run.view())
    assert (left, healthy.level) == (("note", "trainer-2 has left."), "good")
    run.change("trainer-1", online=False, age_seconds=5)
    run.change("rollout-3", online=False, age_seconds=5)
    assert findings(run.view()) == [
        ("bad", "No trainer is online since trainer-1, trainer-2 left, so nothing is being learned: start one."),
        ("note", "rollout-3 no longer answers."),
    ]


def test_no_trainer_is_both_a_contributor_and_awaited():
    run = trained_run(trainers=2)
    for name in ("trainer-1", "trainer-2"):
        run.change(name, vitals=Vitals(announced=run.head.id, awaiting=[run.ids["trainer-2"]]))
    state = swarm_state(run.view(head_seconds=999))
    assert state["next_round"] == {"contributed": sorted(run.trainers), "awaited": [], "exchanging": run.trainers[1:]}
    assert state["health"]["text"] == "Round 11 is overdue: it is waiting for trainer-2."


def test_names_can_be_told_apart():
    run = trained_run(trainers=2, rollouts=2)
    for name in ("trainer-1", "trainer-2"):
        run.change(name, name="alice")
    assert len(set(map(run.view().name_of, run.trainers))) == 2
    names = {"a" * 9: "gpu-cluster-node-01", "b" * 9: "gpu-cluster-1-east-wing", "c" * 9: "gpu-cluster-2-east-wing"}
    assert list(short_names(names, 16).values()) == ["gpu-clu…-node-01", "gpu-clust…bbbbbb", "gpu-clust…cccccc"]
    run.change("rollout-1", name="university-gpu-cluster-node-on-the-second-floor-Z")
    run.order("ban", "rollout-2")
    assert all(part in status(swarm_state(run.view())) for part in ("Z", "banned"))


def test_the_final_round_is_shown_and_rounds_that_stay_unconfirmed_are_a_warning():
    run = trained_run()
    assert swarm_state(run.view())["final_round"] is None
    run.finalise(9)
    state = swarm_state(run.view())
    assert (state["final_round"], metrics(state)["pulse_final_round",], state["health"]["level"]) == (9, 9, "good")
    assert "final up to round 9" in status(state)

    run.commit(3)
    run.heartbeat()
    assert "as too few trainers have confirmed. 4 rounds since" in findings(run.view())[0].text
    run.change("bootstrap-1", online=False)
    assert "bootstrap is out of reach" in findings(run.view(me=run.trainers[0]))[0].text


def test_trainers_that_refuse_a_round_are_not_blamed_for_their_weights():
    run = trained_run()
    other = run.head.position.model_copy(update={"commit": digest("own"), "weights_hash": digest("other")})
    run.change("trainer-3", head=other, refused=run.head.id)
    (finding,) = (finding for finding in findings(run.view()) if finding.level == "bad")
    author = run.view().name_of(run.head.commit.author)
    assert finding.text.startswith(f"trainer-3 found round 10 wrong, which {author} committed")


def test_skipped_steps_and_a_restore_are_not_healthy():
    run = trained_run()
    assert "restored or damaged" in findings(run.view(is_restored=True))[0].text
    run.change("trainer-2", skipped_steps=2)
    assert findings(run.view())[0] == (
        "bad",
        "The steps of trainer-2 are being skipped: their gradients are not finite.",
    )
