"""The JSON, curves and metrics of a generated run."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pulse_swarm.monitor.dashboard.collector import EventFeed
from pulse_swarm.monitor.dashboard.health import findings
from pulse_swarm.monitor.dashboard.metrics import render_metrics
from pulse_swarm.monitor.dashboard.state import swarm_state
from pulse_swarm.monitor.dashboard.timeseries import MAX_POINTS, curves
from pulse_swarm.protocol.messages import Evaluation, Position
from pulse_swarm.protocol.methods import Applicant
from pulse_swarm.protocol.reports import MAX_CREDITS, WITHOUT_SIGNAL, Credit, Report, Vitals, crediting, mean_metrics
from support.fake_run import PARAMETERS, SAMPLES, FakeRun
from support.runs import digest, identity


@pytest.fixture
def run():
    return FakeRun()


def health_of(view):
    return findings(view)[0]


@pytest.mark.parametrize(
    ("round_", "sentence"),
    [
        ({}, "Healthy: training takes 70% of each round"),
        ({"seconds": (12, 4, 0)}, "Trainers are waiting for samples for 60% of each round: add rollout nodes."),
        ({"timing": (40, 24)}, "Exchanging updates idles trainers for 60% of each round"),
        ({"timing": (20, 12), "seconds": (0, 18, 0, 11)}, "training takes 90% of each round (55% during the exchange)"),
        ({"seconds": (1, 5, 0)}, "Trainers are waiting for trainer-2, the slowest of them, for 55% of each round."),
        ({"seconds": (1, 5, 5)}, "Scoring held-out prompts holds the trainers up for 55% of each round"),
        ({"metrics": {WITHOUT_SIGNAL: 1.0}, "reward": 0.0}, "teaches nothing"),
    ],
)
def test_health_names_the_bottleneck(run, round_, sentence):
    run.commit(5, **round_)
    run.heartbeat()
    assert sentence in health_of(run.view()).text


def test_health_names_what_is_wrong(run):
    assert health_of(run.view()) == ("good", "Round 1 is under way.")
    assert "needs 3 trainers and has 2" in health_of(FakeRun(min_trainers=3).view()).text
    run.commit(3, seconds=(12, 4, 0))
    run.heartbeat()
    run.change("trainer-1", vitals=Vitals(announced=run.head.id))
    assert health_of(run.view(head_seconds=500)) == ("warning", "Round 4 is overdue: it is waiting for trainer-2.")
    for name in ("rollout-1", "rollout-2"):
        run.change(name, online=False)
    assert "sampling for themselves" in health_of(run.view()).text
    for name in ("trainer-1", "trainer-2"):
        run.change(name, head=Position(round=9, commit=digest(), weights_hash=digest()))
    assert "catching up" in health_of(run.view()).text
    run.change("trainer-2", head=Position(round=2, commit=digest(), weights_hash=digest()))
    assert health_of(run.view()).text.startswith("trainer-2 holds other weights")
    for name in ("trainer-1", "trainer-2"):
        run.change(name, online=False)
    waiting = [Applicant(peer=run.me, role="trainer", name="")]
    assert health_of(run.view(applicants=waiting)).text.endswith("being learned: admit the one waiting.")
    assert health_of(run.view(end_reason="its rounds are done")) == (
        "good",
        "The run ended at round 3: its rounds are done.",
    )


def test_health_says_that_rewards_keep_failing(run):
    run.change("trainer-1", reward_failures=0.25)
    level, text = health_of(run.view())
    assert (level, "keep failing: on 25% of the latest completions of trainer-1." in text) == ("warning", True)
    run.change("trainer-1", online=False)
    assert health_of(run.view()).level == "good"
    run.change("trainer-2", online=False)
    assert "keep failing" in health_of(run.view()).text


def test_a_fork_takes_back_work_bytes_and_scores(run):
    fork = run.commit(5)
    before = swarm_state(run.view())
    cheat = run.ids["rollout-1"]
    run.commit(10, credits=[Credit(peer=cheat, fate="rejected", samples=3, reason="false")], late_samples=4)
    work = {peer["name"]: peer["work"] for peer in swarm_state(run.view())["peers"]}
    assert (work["rollout-1"]["rejected"], work["rollout-1"]["reasons"]) == (2 * 10 * 3, {"rejected": "false"})
    assert (work["trainer-1"]["accepted"], work["trainer-1"]["stale"]) == (15 * SAMPLES - 40, 40)
    assert [score["round"] for score in swarm_state(run.view())["evaluations"]] == [0, 10]
    run.head = fork
    assert swarm_state(run.view()) == before
    assert before["bytes"]["patches"]["dense"] == 5 * 2 * PARAMETERS


def test_a_score_counts_only_if_it_is_of_this_history(run):
    run.commit(2)
    series = run.view().series
    claims = [(1, run.head.id), (2, digest()), (7, run.head.id), (0, run.chain.root.id), (2, run.head.id)]
    series.follow(run.head, [Evaluation(round=n, commit=c, score=9, prompts=1, examples=()) for n, c in claims])
    assert {number: score.score == 9 for number, score in series.scores.items()} == {0: False, 2: True}


def test_the_last_rounds_come_with_the_base_models_score(run):
    run.commit(45)
    state = swarm_state(run.view(), last=2)
    assert [[entry["round"] for entry in state[key]] for key in ("history", "evaluations")] == [[44, 45], [0, 30, 40]]
    latest = state["history"][-1]
    assert sum(latest["rewards"].values()) == pytest.approx(latest["reward"])
    assert latest["seconds"] == {
        "sampling": 2,
        "training": 14,
        "overlapped": 0,
        "scoring": 0,
        "waiting": 1,
        "exchanging": 3,
    }


def test_curves_are_means_that_cover_every_round_once(run):
    run.commit(MAX_POINTS * 2 + 3)
    series = run.view().series
    found, rewards = curves(series, None), [header.stats.reward for header in series.headers]
    assert (found["width"], found["rounds"][:2], found["rounds"][-2:]) == (4, [0, 4], [400, 403])
    means = [sum(rewards[start : start + 4]) / len(rewards[start : start + 4]) for start in range(1, 404, 4)]
    assert found["rewards"][0]["training"] == [None, *(pytest.approx(mean, rel=1e-3) for mean in means)]
    assert curves(series, 100)["rounds"] == list(range(303, 404))


def test_a_peer_that_is_in_no_peer_table_keeps_its_credit(run):
    run.commit(2)
    gone = run.ids["rollout-2"]
    del run.peers[gone]
    (peer,) = (peer for peer in swarm_state(run.view(past_names={gone: "old"}))["peers"] if peer["peer_id"] == gone)
    assert (peer["name"], peer["role"], peer["activity"], peer["work"]["accepted"]) == (
        "old",
        "rollout",
        "gone",
        2 * SAMPLES,
    )


def test_no_address_or_path_is_shown(run):
    address, feed = "/ip4/198.51.100.9/tcp/31337", EventFeed()
    run.change("rollout-1", addresses=[address], activity=f"waiting for the bootstrap: {address} …")
    feed.add({"event": "rejected", "time": 1, "peer_id": run.me, "reason": f"from {address}"})
    feed.add({"event": "applied", "time": 2, "peer_id": run.me, "name": "x", "role": "trainer", "state_dir": "/secret"})
    feed.add({"event": "warning", "time": 3, "text": "/secret is full"})
    view = run.view(events=feed.rows(run.view().name_of), refusals={run.me: (1, address)})
    shown = json.dumps(swarm_state(view))
    assert ("198.51.100.9" in shown, "/secret" in shown, shown.count("an address")) == (False, False, 3)


def test_a_name_stays_one_label_in_the_metrics(run):
    name = 'a"} 1\npulse_round 99\n\\'
    run.commit(2)
    run.change("rollout-1", name=name)
    text = render_metrics(swarm_state(run.view(), last=1)).decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert [sample.value for sample in samples if sample.name == "pulse_round"] == [2]
    assert [s.value for s in samples if (s.labels.get("name"), s.labels.get("fate")) == (name, "accepted")] == [
        2 * SAMPLES
    ]


def test_a_report_always_fits_in_a_message():
    report = Report()
    for number in range(MAX_CREDITS + 1):
        report = report.plus(crediting(identity(number).peer_id, "rejected", 1, "x" * 999))
    report = report.plus(crediting(honest := identity("honest").peer_id, "accepted", 2))
    assert report.plus(crediting(honest, "accepted", 3)).credits[0] == Credit(peer=honest, fate="accepted", samples=5)
    assert len(report.credits) == MAX_CREDITS
    weighted = [({"loss": float("nan"), "huge": 1e200, "both": 1.0}, 1), ({"both": 5.0, "one": 2.0}, 3)]
    assert mean_metrics(weighted) == {"both": 4.0, "one": 2.0}
