"""The page in a real browser, on generated runs."""

import json
import re
import socket
import urllib.error

import pytest
from playwright.sync_api import expect

from pulse_swarm.protocol.group_records import CompletionRecord, GroupRecord, turn_records
from pulse_swarm.protocol.messages import Evaluation, Example
from pulse_swarm.protocol.methods import Applicant
from pulse_swarm.protocol.reports import Credit
from support.browser import chromium, open_page
from support.fake_run import FakeRun, serving
from support.processes import fetch

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J\u202e" + "w" * 40
AS_TEXT = "<img src=x onerror=alert(1)>\\x1b[2J\\u202e"
CLAIMS_OF_A_LIVE_RUN = ("Healthy", "to go", "samples/s †", "awaiting", "in transit", "Join")
CUT_OFF = """parts => parts
    .filter(part => part.getBoundingClientRect().right > innerWidth || part.scrollWidth > part.clientWidth + 1)
    .map(part => part.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.mark.slow
def test_a_thousand_peers_and_ten_thousand_rounds(browser):
    run = FakeRun(trainers=63, rollouts=936)
    run.commit(10_000)
    run.heartbeat()
    with serving(run.view) as url:
        first = json.loads(whole := fetch(f"{url}/sections"))
        assert json.loads(fetch(f"{url}/sections?have={first['have']}"))["sections"] == {}
        run.commit()
        run.heartbeat()
        assert len(fetch(f"{url}/sections?have={first['have']}")) < len(whole) < 40_000
        with pytest.raises(urllib.error.HTTPError, match="400"):
            fetch(f"{url}/api/v1/state?last=many")

        page, problems = open_page(browser, url)
        names = page.locator("#peers .name bdi")
        expect(page.locator("#round")).to_contain_text("10,001")
        expect(page.locator("#pager")).to_contain_text("1\N{EN DASH}15 of 1,000")
        assert page.locator("#map .node, #map .crowd circle").count() == 1000

        page.get_by_role("button", name="Name").press("Enter")
        expect(names.nth(2)).to_have_text("rollout-2")
        page.keyboard.press("Enter")  # the focus has stayed there, though the table was drawn again
        expect(names.first).to_have_text("trainer-63")
        expect(page.locator("th.name")).to_have_attribute("aria-sort", "descending")
        page.get_by_role("button", name="Next").press("Space")
        expect(names.first).to_have_text("trainer-48")
        page.get_by_role("searchbox").fill(run.ids["rollout-700"][-9:])
        expect(names).to_have_text(["rollout-700"])

        expect(page.locator("#chart-note")).to_contain_text("mean of 64 rounds")
        page.get_by_role("button", name="last 100", exact=True).click()
        page.get_by_role("button", name="exact_match").click()
        expect(page.locator("#chart-note")).to_have_text("Reward: exact_match.")
        assert problems == []
        page.close()


def test_from_empty_to_stale_to_finished(browser):
    run = FakeRun()
    for name in ("trainer-1", "trainer-2"):
        run.change(name, online=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with serving(run.view, port) as url:
        page, problems = open_page(browser, url, color_scheme="dark", permissions=["clipboard-read", "clipboard-write"])
        expect(page.locator("#health")).to_contain_text("No trainer is online")
        expect(page.locator("#timeline")).to_have_text("No round has begun.")
        assert not re.search(r"NaN|undefined|null|Infinity", page.inner_text("body"))

        page.get_by_role("button", name="Copy").first.press("Enter")
        expect(page.locator("#join")).to_contain_text("Copied")
        copied = page.evaluate("navigator.clipboard.readText()")
        assert copied == f"pulse-node --role rollout --bootstrap {run.view().entry_point}"

        expect(page.locator("body")).to_have_css("background-color", "rgb(12, 17, 22)")
        page.locator("#theme").press("Enter")
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 247)")
        expect(page.locator("#connection")).to_have_text("live")
        run.commit(3)
        run.heartbeat()
        expect(page.locator("#round")).to_contain_text("to go")
        assert all(claim in page.inner_text("body") for claim in CLAIMS_OF_A_LIVE_RUN)
        assert problems == []

    expect(page.locator("#stale")).to_contain_text(re.compile(r"does not answer\. What you see is \d+ s old"))
    assert [claim for claim in CLAIMS_OF_A_LIVE_RUN if claim in page.inner_text("body")] == []
    assert "no answer" in page.title()
    with serving(lambda: run.view(end_reason="its rounds are done"), port):
        expect(page.locator("#connection")).to_have_text("finished")
        expect(page.locator("#timeline li")).to_have_count(3)
        expect(page.locator("#stale")).to_be_hidden()
        assert [claim for claim in CLAIMS_OF_A_LIVE_RUN if claim in page.inner_text("body")] == ["in transit"]

    expect(page.locator("#stale")).to_contain_text("This is how the run ended")
    expect(page.locator("#connection")).to_have_text("finished")
    expect(page.locator("#health")).to_be_visible()
    page.close()


def test_a_phone_shows_every_peers_sync_state_and_whole_name(browser):
    run = FakeRun(trainers=3)
    run.commit(9)
    run.heartbeat()
    for number, name in enumerate(run.ids):
        run.change(name, name=f"university-gpu-cluster-node-{number}-of-the-second-floor-lab")
    run.change("trainer-2", head=run.chain.root.position)
    run.change("trainer-3", head=None)
    run.order("ban", "rollout-2")
    with serving(run.view) as url:
        page, problems = open_page(browser, url, viewport={"width": 390, "height": 844})
        expect(page.locator("#agreement")).to_contain_text(re.compile(r"2\s*of 4\s*2 catching up"))
        expect(page.locator(f"[data-peer='{run.ids['rollout-2']}'] .name")).to_contain_text("banned")
        expect(page.locator(f"[data-peer='{run.ids['trainer-2']}'] :is(.lag, .sync)")).to_have_text(["9", "behind"])
        parts = page.locator("#peers :is(th, td, bdi, .tag), #timeline .who, #timeline .who span")
        assert parts.evaluate_all(CUT_OFF) == []
        assert len(set(page.locator("#map text").all_text_contents())) == len(run.ids)
        assert problems == []
        page.close()


def group_record(run, number, text, reward):
    completion, names = CompletionRecord(text=text, tokens=1, reward=reward, rewards=[None]), (text, text)
    peers = dict(zip(("trainer", "sampler", "trainer_name", "sampler_name"), (run.me, run.me, *names), strict=True))
    return GroupRecord(
        round=number, **peers, prompt=text, answer=text, functions=[text], completions=[completion], size=2
    )


def test_samples_are_filtered_and_metrics_chosen_and_an_amendment_is_marked(browser):
    run = FakeRun()
    run.commit(10, metrics={"grad_norm": 2.0, "learning_rate": 1e-6, "a stranger's": 1.0})
    run.amend(learning_rate=3e-6, temperature=0.5)
    run.commit(11, metrics={"grad_norm": 2.0, "learning_rate": 3e-6})
    groups = [(number, group_record(run, number + 1, f"group {number}", number % 2)) for number in range(6)]
    with serving(lambda: run.view(groups=groups)) as url:
        page, problems = open_page(browser, url)
        shown = page.locator("#samples .mono")
        expect(shown).to_have_text("group 5")
        page.get_by_label("With a reward of at most").fill("0.5")
        expect(shown).to_have_text("group 4")
        page.get_by_role("button", name="Older").click()
        expect(shown).to_have_text("group 2")
        page.get_by_label("Only this round").fill("2")
        expect(page.locator("#samples")).to_have_text("No recent group matches.")

        expect(page.locator("#metric option")).to_have_text(["grad_norm", "learning_rate"])
        page.locator("#metric").select_option("learning_rate")
        expect(page.locator("#metric-chart")).to_have_attribute("aria-label", "learning_rate: 3e-6")
        note = "Amended from round 11: grpo.learning_rate, grpo.temperature (scores begin afresh)"
        expect(page.locator("#chart-note")).to_contain_text(note)
        expect(page.locator("#score")).not_to_contain_text("base")
        assert problems == []
        page.close()

        page, _ = open_page(browser, url, extra_http_headers={"Via": "a proxy"})
        expect(page.locator("#samples")).to_contain_text("Only the organiser and admitted peers")
        page.close()


def test_an_episode_is_shown_turn_by_turn(browser):
    run = FakeRun()
    run.commit()
    turns = turn_records([("assistant", "one\n  two"), (f"tool {HOSTILE}", HOSTILE), ("assistant", "")], 1)
    episode = CompletionRecord(text="", turns=turns, tokens=1, reward=1, rewards=[1])
    groups = [(0, group_record(run, 1, "prompt", 0).model_copy(update={"completions": (episode,)}))]
    with serving(lambda: run.view(groups=groups)) as url:
        page, problems = open_page(browser, url, viewport={"width": 360, "height": 740})
        expect(page.locator("#samples .turns li")).to_contain_text(["assistant", f"tool {AS_TEXT}", "(nothing)"])
        assert page.locator("#samples .turns p").first.inner_text() == "one\n  two"
        assert (page.locator("main img").count(), page.evaluate("document.documentElement.scrollWidth")) == (0, 360)
        assert problems == []
        page.close()


def test_hostile_text_stays_text_and_fits_a_phone(browser):
    run = FakeRun(name=HOSTILE)
    run.commit(credits=[Credit(peer=run.ids["rollout-1"], fate="rejected", samples=1, reason=HOSTILE)])
    for name in run.ids:
        run.change(name, **dict.fromkeys(("name", "device", "version", "activity"), HOSTILE))
    examples = [Example(prompt=HOSTILE, completion=HOSTILE, reward=-1e99)]
    score = Evaluation(round=1, commit=run.head.id, score=-1e99, prompts=1)
    run.view().series.follow(run.head, [score])
    more = {
        "me": run.ids["rollout-1"],
        "examples": examples,
        "groups": [(0, group_record(run, 1, HOSTILE, -1e99))],
        "applicants": [Applicant(peer=run.me, role="trainer", name=HOSTILE)],
        "events": [{"time": 0, "level": "note", "text": HOSTILE}],
    }
    with serving(lambda: run.view(**more)) as url:
        page, problems = open_page(browser, url, viewport={"width": 360, "height": 740})
        for part in ("name", "own", "map", "timeline", "applicants", "peers .reasons", "examples", "events", "samples"):
            expect(page.locator(f"#{part}")).to_contain_text(AS_TEXT)
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert problems == []
        assert "TrustedHTML" in page.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.message }")
        page.close()
