"""Who may read a dashboard, and who sees the held-out examples on it."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from pulse_swarm.protocol.messages import Example
from support.fake_run import FakeRun, serving

EXAMPLES = [Example(prompt="secret", completion="5", reward=1)]


def get(url, path, **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=10)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.mark.parametrize("access", [{}, {"open": True}, {"private": True}])
def test_every_run_answers_only_at_addresses_and_given_names(access):
    with serving(FakeRun(**access).view, host_names=["Swarm.example.org"]) as url:
        for path in ("/", "/api/v1/state", "/metrics", "/sections", "/static/app.js"):
            refused = ["other.example", "localhost.example:80", "127.0.0.1.example", "swarm.example.org.example"]
            assert {get(url, path, Host=host)[0] for host in refused} == {403}
            answered = ["localhost:8787", "192.0.2.1", "[::1]:80", "swarm.example.org:443"]
            assert {get(url, path, Host=host)[0] for host in answered} == {200}


@pytest.mark.parametrize("headers", [{"Host": "192.0.2.1"}, {"Host": "swarm.example.org"}, {"Forwarded": "for=a"}])
def test_held_out_examples_are_shown_on_this_machine_only(headers):
    run = FakeRun()
    run.chain.orders.is_open = False
    with serving(lambda: run.view(examples=EXAMPLES), host_names=["swarm.example.org"]) as url:
        assert json.loads(get(url, "/api/v1/state")[1])["examples"][0]["prompt"] == "secret"
        for path in ("/api/v1/state", "/sections"):
            status, text = get(url, path, **headers)
            assert (status, "secret" in text) == (200, False)
