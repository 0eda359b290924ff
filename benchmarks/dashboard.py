"""Measures the page with 1,000 peers and 10,000 generated rounds: how soon it is usable, and what updates take.

Then measures a real bootstrap on loopback with clients that never read: its memory, and how long a reader waits.
"""

import gzip
import json
import site
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil

site.addsitedir(str(Path(__file__).parents[1] / "tests"))

from pulse_swarm.model.tiny import write_tiny_model
from support.browser import chromium, open_page
from support.fake_run import FakeRun, serving
from support.processes import Swarm, fetch
from timing import print_machine, print_table

TURNS = 9
FLOOD_ROUNDS = 150
FLOOD_CLIENTS = 500
FLOOD_REQUESTS = 50  # from each, without waiting for an answer
FLOOD_SECONDS = 30


def measure_page() -> None:
    run = FakeRun(trainers=63, rollouts=936)
    run.commit(10_000)
    run.heartbeat()
    loads, sorts, delays = [], [], []
    with serving(run.view) as url, chromium() as browser:
        for turn in range(TURNS):
            page, _ = open_page(browser, url)  # with a cache of its own, and the first time a cold server too
            page.locator("#peers td").first.wait_for()
            loads.append(page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))"))
            began = time.monotonic()
            page.get_by_role("button", name="Name").click()
            page.locator("#peers tbody:first-of-type", has_text="bootstrap-1").wait_for()
            sorts.append(1000 * (time.monotonic() - began))
            time.sleep(turn / TURNS)  # so that rounds end at any point between two polls
            began = time.monotonic()
            page.locator("#round", has_text=f"{run.commit().round:,}").wait_for()
            delays.append(1000 * (time.monotonic() - began))
            page.close()

        sizes = {"All that the page shows": (whole := fetch(f"{url}/sections"))}
        update = f"{url}/sections?have={json.loads(whole)['have']}"
        sizes["An update when nothing has changed"] = fetch(update)
        run.commit()
        run.heartbeat()
        sizes["After a new round and news from every peer"] = fetch(update)
        sizes["`/api/v1/state`, for comparison"] = fetch(f"{url}/api/v1/state")

    times = {"Until the page is drawn": loads, "Sorting the peers": sorts, "From a commit to the page": delays}
    print_table(
        ["", "Median ms", "Longest"], ([what, f"{median(ms):.0f}", f"{max(ms):.0f}"] for what, ms in times.items())
    )
    rows = ([what, f"{len(text):,}", f"{len(gzip.compress(text.encode(), 6)):,}"] for what, text in sizes.items())
    print_table(["", "Bytes", "Compressed"], rows)


def measure_flood(scratch: Path) -> None:
    write_tiny_model(scratch / "model")
    with Swarm(scratch, scratch / "model") as swarm, ExitStack() as clients:
        swarm.write_run(rounds=FLOOD_ROUNDS, inner_steps=1)
        bootstrap = swarm.bootstrap()
        swarm.node("trainer-1", bootstrap.address).finish()
        url, process = bootstrap.expect("dashboard")["url"], psutil.Process(bootstrap.popen.pid)
        size, memory, waits, failures = len(fetch(f"{url}/api/v1/state")), [process.memory_info().rss], [], 0
        for _ in range(FLOOD_CLIENTS):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port)))
            with suppress(ConnectionError):
                client.sendall(b"GET /api/v1/state HTTP/1.1\r\nHost: localhost\r\n\r\n" * FLOOD_REQUESTS)
        end = time.monotonic() + FLOOD_SECONDS
        while (began := time.monotonic()) < end:
            try:
                fetch(f"{url}/sections")
            except OSError:
                failures += 1
            waits.append(time.monotonic() - began)
            memory.append(process.memory_info().rss)
            time.sleep(0.2)
        held = sum(
            each.status == psutil.CONN_ESTABLISHED
            for each in process.net_connections("tcp")
            if each.laddr.port == urlsplit(url).port
        )
    print_table(
        [f"{FLOOD_CLIENTS} clients that never read a state of {size / 1e3:.0f} kB", ""],
        [
            ["The bootstrap's memory before, and at most", f"{memory[0] / 1e6:.0f} MB, {max(memory) / 1e6:.0f} MB"],
            ["A reader's median and longest wait", f"{median(waits):.3f} s, {max(waits):.2f} s"],
            ["Its requests that failed", f"{failures} of {len(waits)}"],
            [f"Connections still open after {FLOOD_SECONDS} s", held],
        ],
    )


if __name__ == "__main__":
    print_machine()
    measure_page()
    with tempfile.TemporaryDirectory() as folder:
        measure_flood(Path(folder))
