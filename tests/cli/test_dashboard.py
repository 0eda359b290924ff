"""The dashboard of a live swarm: in a browser, through its other routes, and in trackers."""

import json
import os
import re
import signal
from dataclasses import dataclass

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.browser import chromium, open_page
from support.processes import ENDLESS, Process, Swarm, fetch, hashes_in, run, wait_until

MARKUP = "<img src=x onerror=alert(1)>[bold]\x1b[2J"
FUNCTIONS = ["last_number", "exact_match"]
INNER_STEPS = 16


@dataclass
class Live:
    bootstrap: Process
    trainer: Process
    rollout: Process
    watcher: Process


@pytest.fixture
def live(tmp_path_factory, tiny_model):
    """The trainer's wandb crashes. The rollout node joins late."""
    broken = tmp_path_factory.mktemp("broken")
    (broken / "wandb.py").write_text("import os, sys; print('no luck', file=sys.stderr, flush=True); os._exit(9)")
    with Swarm(tmp_path_factory.mktemp("dashboard"), tiny_model, forks=True) as swarm:
        swarm.write_run(rounds=ENDLESS, inner_steps=INNER_STEPS, reward_funcs=FUNCTIONS)
        trackers = "--report-to", "tensorboard", "--report-to", "wandb"
        offline = {"WANDB_MODE": "offline", **{f"WANDB_{kind}_DIR": str(swarm.folder) for kind in ("CACHE", "CONFIG")}}
        bootstrap = swarm.bootstrap("bootstrap", *trackers, variables=offline)
        path = os.pathsep.join(filter(None, [str(broken), os.environ.get("PYTHONPATH")]))
        trainer = swarm.node("trainer-1", bootstrap.address, *trackers[2:], variables={"PYTHONPATH": path})
        watch = "pulse-swarm", "status", "--watch", "--bootstrap", bootstrap.address
        watcher = swarm.start("watcher", *watch, variables={"COLUMNS": "200"})
        trainer.reach(1)
        rollout = swarm.node("rollout-1", bootstrap.address, "--name", MARKUP, "--dashboard", "127.0.0.1:0")
        rollout.expect("synced", lambda event: event["work"]["accepted"])
        yield Live(bootstrap, trainer, rollout, watcher)


def test_a_run_is_reported_from_its_start_to_its_end(live):
    check_any_node_serves_the_whole_swarm_and_the_whole_run(live)
    check_metrics(live)
    check_the_page_follows_the_run_and_agrees_with_the_nodes(live)
    check_status_follows_the_run_to_its_end_and_keeps_names_as_text(live)
    check_trackers_get_every_round_under_trls_names_and_a_broken_one_only_warns(live)


def check_any_node_serves_the_whole_swarm_and_the_whole_run(live):
    bootstrap, trainer, rollout = live.bootstrap, live.trainer, live.rollout
    for server in (bootstrap, rollout):
        state = server.state()
        roles = {peer["peer_id"]: peer["role"] for peer in state["peers"]}
        assert roles == {bootstrap.peer_id: "bootstrap", trainer.peer_id: "trainer", rollout.peer_id: "rollout"}
        trainer.reach(state["round"])
        assert state["weights_hash"] == hashes_in(trainer.folder)[state["round"]]
        assert state["evaluations"][0]["score"] == trainer.expect("eval")["score"]
        first, steps = state["history"][0], [step for step in trainer.events("step") if step["round"] == 1]
        assert first["reward"] == pytest.approx(sum(step["reward"] for step in steps) / INNER_STEPS)
        for name in FUNCTIONS:
            assert first["rewards"][name] == pytest.approx(sum(step["rewards"][name] for step in steps) / INNER_STEPS)
        assert 0 < first["changed"] <= 1
        assert 0 < first["seconds"]["training"] < sum(step["seconds"] for step in steps)
        assert any(link["bytes_per_second"] and not link["relayed"] for link in state["links"])
        assert "127.0.0.1" not in json.dumps(state)


def check_metrics(live):
    families = text_string_to_metric_families(fetch(live.rollout.expect("dashboard")["url"] + "/metrics"))
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["pulse_round",] >= 2
    assert (values["pulse_peers", "trainer"], values["pulse_peers_disagreeing",]) == (1, 0)


def check_the_page_follows_the_run_and_agrees_with_the_nodes(live):
    bootstrap, trainer, rollout = live.bootstrap, live.trainer, live.rollout
    with chromium() as browser:
        page, problems = open_page(browser, bootstrap.expect("dashboard")["url"])
        chart, row = page.locator("#chart"), page.locator(f"[data-peer='{rollout.peer_id}']")
        expect(page.locator("#connection")).to_have_text("live")
        expect(chart).to_have_attribute("aria-label", re.compile("Up to round"))
        label, picture = chart.get_attribute("aria-label"), picture_of(chart)
        expect(chart).not_to_have_attribute("aria-label", label)
        wait_until(lambda: picture_of(chart) != picture, "the chart to be redrawn")
        expect(page.locator("#agreement")).to_contain_text(re.compile(r"2\s*of 2"))
        expect(page.locator("#score")).to_contain_text("64 prompts")
        expect(page.locator("#map .flow").first).to_be_attached()
        expect(page.locator("#join")).to_contain_text(f"--role rollout --bootstrap {bootstrap.address}")
        expect(row.locator(".name bdi")).to_have_text(MARKUP.replace("\x1b", "\\x1b"))
        expect(row).to_contain_text("✓")
        assert page.locator("main img").count() == 0

        bootstrap.order("pause")
        expect(page.locator("#connection")).to_have_text("paused")
        expect(page.locator("#round .note.live")).to_have_text("Paused")
        wait_until(lambda: shows_its_own_counts(row, rollout), "the page to agree with the rollout node")
        last = rollout.events("synced")[-1]
        used = [s for s in trainer.events("step") if s["sampler"] == rollout.peer_id and s["round"] <= last["round"]]
        assert last["work"]["accepted"] == sum(step["samples"] for step in used)
        assert f"{last['work']['accepted']:,} samples accepted" in rollout.output

        rollout.signal(signal.SIGKILL)
        expect(row).to_contain_text("gone")
        expect(page.locator("#events")).to_contain_text("no longer answers")
        expect(page.locator("#health")).to_contain_text("[2J no longer answers")
        assert problems == []


def picture_of(chart):
    return chart.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def shows_its_own_counts(row, node):
    work, delivered = node.events("synced")[-1]["work"], sum(event["samples"] for event in node.events("sampled"))
    counts = [work["accepted"], work["stale"], work["rejected"], delivered]
    return row.locator(".accepted, .stale, .rejected, .samples").all_inner_texts() == [f"{count:,}" for count in counts]


def check_status_follows_the_run_to_its_end_and_keeps_names_as_text(live):
    live.bootstrap.order("stop")
    live.trainer.finish()
    live.watcher.finish()
    shown = live.watcher.output
    assert len(set(re.findall(r"round (\d+) of", shown))) > 1
    assert "the organiser has stopped it" in shown
    assert "same weights: 2 of 2\n" in shown
    assert "[bold]\\x1b[2J" in shown
    assert "\x1b" not in shown + live.bootstrap.output

    printed = json.loads(run("pulse-swarm", "status", "--bootstrap", live.bootstrap.address, "--json").stdout)
    moving = dict.fromkeys(("peers", "links"))
    assert printed | moving == live.bootstrap.state() | moving


def check_trackers_get_every_round_under_trls_names_and_a_broken_one_only_warns(live):
    state = live.bootstrap.state()
    live.bootstrap.interrupt()
    assert [("wandb" in e["text"], "no luck" in e["text"]) for e in live.trainer.events("warning")] == [(True, True)]
    assert live.bootstrap.events("warning") == []

    board = EventAccumulator(str(live.bootstrap.folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    for tag, entries, value in [
        ("train/reward", state["history"], lambda entry: entry["reward"]),
        ("train/rewards/exact_match/mean", state["history"], lambda entry: entry["rewards"]["exact_match"]),
        ("eval/reward", state["evaluations"], lambda entry: entry["score"]),
    ]:
        logged = {event.step: event.tensor_proto.float_val[0] for event in board.Tensors(tag)}
        assert logged == pytest.approx({entry["round"] * INNER_STEPS: value(entry) for entry in entries})
    (offline_run,) = live.bootstrap.folder.glob("wandb/offline-run-*/*.wandb")
    rounds_logged = offline_run.read_bytes().count(b"train/frac_reward_zero_std")
    assert rounds_logged >= state["round"] - 1  # one may span two blocks


@pytest.mark.slow
def test_a_nodes_own_page_shows_the_end_of_the_run(swarm):
    swarm.write_run(rounds=ENDLESS)
    bootstrap = swarm.bootstrap()
    trainer = swarm.node("trainer-1", bootstrap.address, "--dashboard", "127.0.0.1:0")
    with chromium() as browser:
        page, _ = open_page(browser, trainer.expect("dashboard")["url"])
        expect(page.locator("#round")).to_contain_text("to go")
        bootstrap.order("stop")
        trainer.finish()
        expect(page.locator("#stale")).to_contain_text("This is how the run ended")
        expect(page.locator("#health")).to_contain_text(f"ended at round {trainer.expect('finished')['round']:,}:")
