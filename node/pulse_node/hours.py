"""A volunteer's hours of work. Outside them the node has left the run, and holds no memory on the host or the card."""

import asyncio
import re
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from pulse_swarm.errors import UserError

POLL_SECONDS = 1.0  # of the wall clock, which jumps when a machine wakes or the clocks change
_DAY_MINUTES = 24 * 60
_DAYS = "mon", "tue", "wed", "thu", "fri", "sat", "sun"
_DAY, _TIME = "|".join(_DAYS), r"([01]?\d|2[0-4])(?::([0-5]\d))?"


@dataclass(frozen=True)
class Hours:
    """The minutes of the week in which a node works, in local time from Monday."""

    minutes: frozenset[int]

    @classmethod
    def parse(cls, spans: str) -> Self:
        """Reads spans such as `23:00-08:00` or `mon-fri 9-17`. One that passes midnight begins on the days named."""
        minutes = set[int]()
        for span in map(str.strip, spans.split(",")):
            found = re.fullmatch(
                rf"(?:({_DAY})(?:-({_DAY}))? +)?{_TIME} *- *{_TIME}", span.lower().replace("\u2013", "-")
            )
            start, end = (60 * int(found[n]) + int(found[n + 1] or 0) if found else 0 for n in (3, 5))
            if not found or start == end or max(start, end) > _DAY_MINUTES:
                raise UserError(f"--hours {span!r} is not a span of time. Write it like 23:00-08:00 or 'mon-fri 9-17'.")
            first, last = (
                _DAYS.index(day) for day in ((found[1], found[2] or found[1]) if found[1] else ("mon", "sun"))
            )
            for day in range(first, first + (last - first) % 7 + 1):
                span_minutes = range(start, end + _DAY_MINUTES * (end < start))
                minutes.update((day * _DAY_MINUTES + minute) % (7 * _DAY_MINUTES) for minute in span_minutes)
        return cls(frozenset(minutes))

    def includes(self, moment: datetime) -> bool:
        return _minute_of_week(moment) in self.minutes

    def next_start(self, moment: datetime) -> str:
        """Returns the day and the time at which work goes on."""
        minute = min(self.minutes, key=lambda minute: (minute - _minute_of_week(moment)) % (7 * _DAY_MINUTES))
        return f"{_DAYS[minute // _DAY_MINUTES].title()} {minute // 60 % 24:02}:{minute % 60:02}"

    def wait_for_start(self, say: Callable[[str], None]) -> None:
        if not self.includes(datetime.now()):
            say(f"outside its --hours: this node starts at {self.next_start(datetime.now())}")
        while not self.includes(datetime.now()):
            time.sleep(POLL_SECONDS)

    async def cut_short(self, work: Coroutine[Any, Any, None]) -> bool:
        """Runs the work until it ends, or the hours do and cancel it. Returns whether they did."""

        async def watch(timeout: asyncio.Timeout) -> None:
            while self.includes(datetime.now()):
                await asyncio.sleep(POLL_SECONDS)
            timeout.reschedule(0)

        try:
            async with asyncio.timeout(None) as timeout:
                watching = asyncio.create_task(watch(timeout))
                await work
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            watching.cancel()
        return timeout.expired()


def _minute_of_week(moment: datetime) -> int:
    return moment.weekday() * _DAY_MINUTES + 60 * moment.hour + moment.minute
