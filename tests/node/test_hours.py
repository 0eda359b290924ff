"""A volunteer's hours of work."""

import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from pulse_node.hours import Hours
from pulse_swarm.errors import UserError
from support.processes import ENDLESS, wait_until

MONDAY = datetime(2024, 1, 1)


@pytest.mark.parametrize(
    ("spans", "inside", "outside", "next_start"),
    [
        ("23:00-08:00", [0, 7.99, 23, 167.5], [8, 22.99], "Mon 23:00"),
        ("Mon-Fri 9-17, sat 0-24", [9, 4 * 24 + 16.9, 5 * 24, 6 * 24 - 0.1], [8.9, 17, 6 * 24 + 10], "Mon 09:00"),
        ("sat-sun 22:30 - 1", [0.5, 5 * 24 + 22.5], [1, 22.75, 5 * 24 + 0.5], "Sat 22:30"),
    ],
)
def test_spans_are_read_as_people_write_them(spans, inside, outside, next_start):
    hours = Hours.parse(spans)
    found = [hours.includes(MONDAY + timedelta(hours=hour)) for hour in (*inside, *outside)]
    assert found == [True] * len(inside) + [False] * len(outside)
    assert hours.next_start(MONDAY + timedelta(hours=outside[0])) == next_start


@pytest.mark.parametrize("spans", ["night", "9-9", "9-25", "8:60-9", "24:30-2", "11pm-8am", "9-17,"])
def test_anything_else_is_refused(spans):
    with pytest.raises(UserError, match="Write it like"):
        Hours.parse(spans)


@pytest.mark.slow
def test_a_node_saves_and_frees_its_memory_when_its_hours_end_and_comes_back(swarm):
    swarm.write_run(rounds=ENDLESS)
    address = swarm.bootstrap().address
    now = datetime.now(UTC)
    off, on = (now + timedelta(seconds=45, minutes=minutes) for minutes in (1, 2))
    trainer = swarm.node("trainer-1", address, "--hours", f"{on:%H:%M}-{off:%H:%M}", variables={"TZ": "UTC"})
    trainer.reach(1)
    saved = trainer.expect("saved")
    wait_until(lambda: f"starts at {on:%a %H:%M}" in trainer.output, "it to rest")
    process = psutil.Process(trainer.popen.pid)
    assert process.memory_info().rss < 200e6 and not [each for each in process.children() if each.status() != "zombie"]
    since = time.time()
    assert trainer.expect("step", lambda event: event["time"] > since)["round"] > saved["round"]
    assert not trainer.events("unsaved")
    trainer.interrupt()
