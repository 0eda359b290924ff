"""The dashboard of a live swarm, in a real browser and through its other routes."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from support.processes import Swarm, fetch, hashes_in, run, wait_until

MARKUP = "<img src=x onerror=alert(1)>[bold]\x1b[2J"
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def live(tmp_path_factory, tiny_model):
    with Swarm(tmp_path_factory.mktemp("dashboard"), tiny_model) as swarm:
        swarm.write_run(rounds=100_000, inner_steps=16)
        bootstrap = swarm.bootstrap()
        trainer = swarm.node("trainer-1", bootstrap.address)
        rollout = swarm.node("rollout-1", bootstrap.address, "--name", MARKUP, "--dashboard", "127.0.0.1:0")
        rollout.reach(3)
        yield bootstrap, trainer, rollout


@pytest.fixture
def page():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER).new_page()


def test_any_node_serves_the_state_of_the_whole_swarm(live):
    bootstrap, trainer, rollout = live
    for server in (bootstrap, rollout):
        wait_until(lambda server=server: server.state()["round"] >= 3, "round 3")
        state = server.state()
        roles = {peer["peer_id"]: peer["role"] for peer in state["peers"]}
        assert roles == {bootstrap.peer_id: "bootstrap", trainer.peer_id: "trainer", rollout.peer_id: "rollout"}
        assert state["weights_hash"] == hashes_in(trainer.folder)[state["round"]]
        assert state["evaluations"][0]["score"] == trainer.expect("eval")["score"]
        rewards = [step["reward"] for step in trainer.events("step") if step["round"] == 1]
        assert state["history"][0]["reward"] == pytest.approx(sum(rewards) / len(rewards))
        assert "127.0.0.1" not in json.dumps(state)


def test_metrics(live):
    families = text_string_to_metric_families(fetch(live[2].expect("dashboard")["url"] + "/metrics"))
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["pulse_round",] >= 3
    assert (values["pulse_peers", "trainer"], values["pulse_peers_disagreeing",]) == (1, 0)


def test_status_prints_the_same_state_and_keeps_names_as_text(live):
    bootstrap = live[0]
    state = json.loads(run("pulse-swarm", "status", "--bootstrap", bootstrap.address, "--json").stdout)
    served = bootstrap.state()
    assert state.keys() == served.keys()
    assert state["history"] == served["history"][: state["round"]]

    table = run("pulse-swarm", "status", "--bootstrap", bootstrap.address, env=os.environ | {"COLUMNS": "200"}).stdout
    assert "[bold]\\x1b[2J" in table
    assert "\x1b" not in table + bootstrap.output


def test_the_page_follows_the_run(live, page):
    bootstrap, _, rollout = live
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(bootstrap.expect("dashboard")["url"])
    expect.set_options(timeout=60_000)

    expect(page.locator("#connection")).to_have_text("live")
    expect(page.locator("#round")).not_to_have_text(page.inner_text("#round"))
    expect(page.locator("#agreement")).to_have_text("2 of 2")
    expect(page.locator("#score-note")).to_contain_text("64 prompts")
    expect(page.locator("#patches")).to_contain_text("instead of")
    expect(page.locator("#chart canvas")).to_be_visible()
    row = page.locator("#peers tr", has_text=re.compile("^<img src=x"))
    expect(row).to_contain_text("✓")
    assert page.locator("#peers img").count() == 0

    rollout.interrupt()
    expect(row).to_contain_text("gone")
    assert problems == []
    bootstrap.interrupt()
    expect(page.locator("#connection")).to_have_text("no connection")
