"""Clients that idle, trickle or never read are closed, and do not keep a reader out."""

import json
import socket
import threading
from contextlib import ExitStack, suppress
from select import select
from urllib.parse import urlsplit

import pytest

from pulse_swarm.monitor.dashboard.connections import SEND_BUFFER_BYTES
from support.fake_run import FakeRun, serving
from support.processes import fetch, wait_until

REQUEST = b"GET /api/v1/state HTTP/1.1\r\nHost: localhost\r\n\r\n"
NEVER = 9999.0
LARGE_BYTES = 8 * SEND_BUFFER_BYTES


@pytest.fixture(scope="module")
def view():
    """Returns a source of views whose JSON is far larger than the kernel's buffers."""
    view = FakeRun().view(events=[{"time": 0, "level": "note", "text": "x" * LARGE_BYTES}])
    return lambda: view


@pytest.fixture
def connect():
    def connect(url, sending=b""):
        client = clients.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect(("127.0.0.1", urlsplit(url).port))
        client.sendall(sending)
        return client

    with ExitStack() as clients:
        yield connect


def read_to_end(client):
    received = b""
    with suppress(ConnectionError):
        while more := client.recv(1 << 20):
            received += more
    return received


def is_refused(client, byte=b"x"):
    """Returns whether the server has closed the connection, without reading from it."""
    try:
        client.sendall(byte)
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("limits", [{"stall_seconds": 0.2}, {"connection_seconds": 0.2, "stall_seconds": NEVER}])
def test_idle_trickling_and_never_reading_clients_are_closed(view, connect, limits):
    with serving(view, **limits) as url:
        idle, trickling, never_reading = connect(url), connect(url, REQUEST[:-4]), connect(url, REQUEST)
        wait_until(lambda: is_refused(trickling), "a request that never ends to be cut off")
        wait_until(lambda: is_refused(never_reading, b"\n"), "a client that never reads to be cut off")
        assert (read_to_end(idle), len(read_to_end(never_reading)) < LARGE_BYTES) == (b"", True)


def test_a_new_reader_takes_the_place_of_the_oldest_connection(view, connect):
    with serving(view, connections=4, stall_seconds=NEVER) as url:
        flood = [connect(url) for _ in range(20)]
        assert json.loads(fetch(f"{url}/api/v1/state"))["round"] == 0
        assert {read_to_end(client) for client in flood[:17]} == {b""}
        flood[-1].sendall(REQUEST)
        assert len(read_to_end(flood[-1])) > LARGE_BYTES


def test_unread_answers_are_dropped_when_they_take_too_much_memory(view, connect):
    with serving(view, unsent_bytes=2 * LARGE_BYTES, stall_seconds=NEVER) as url:
        flood = []
        for _ in range(6):
            flood.append(connect(url, REQUEST))
            flood[-1].recv(1)  # its answer has been written
        assert [len(read_to_end(client)) > LARGE_BYTES for client in flood] == [False] * 4 + [True] * 2


def test_a_quiet_route_goes_before_a_queue_for_another(connect):
    run, answered, is_open = FakeRun(), [], threading.Event()

    def view():
        is_open.wait()  # holds the server up until every request has been sent
        answered.append(select(clients, [], [], 0)[0])
        return run.view()

    with serving(view) as url:
        clients = [connect(url, REQUEST), connect(url, REQUEST.replace(b"api/v1/state", b"metrics"))]
        clients += [connect(url, REQUEST) for _ in range(12)]
        is_open.set()
        assert all(client.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200" for client in clients[::-1])
    assert clients[1] in answered[5]


def test_a_connection_carries_one_request_of_limited_size(view, connect):
    with serving(view, request_bytes=1000, stall_seconds=NEVER) as url:
        assert read_to_end(connect(url, REQUEST * 3)).count(b"HTTP/1.1 200") == 1
        assert read_to_end(connect(url, REQUEST[:-2] + b"Cookie: x\r\n" * 100)) == b""
