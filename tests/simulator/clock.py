"""An event loop whose clock jumps to the next timer, and that can hold back the callbacks of one process."""

import asyncio
import heapq
import itertools
from contextvars import ContextVar

PROCESS = ContextVar("process", default=None)
"""The process whose callback is running. While its `parked` is a list, its callbacks go there and do not run."""


class SimulatedLoop(asyncio.BaseEventLoop):
    """An event loop on a simulated clock."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._timers = []
        self._order = itertools.count()

    def time(self):
        return self._now

    def call_at(self, when, callback, *arguments, context=None):
        timer = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def run_in_executor(self, _executor, function, *arguments):
        done = self.create_future()
        try:
            done.set_result(function(*arguments))
        except Exception as error:
            done.set_exception(error)
        return done

    def resume(self, process):
        self._ready.extend(process.parked or ())
        process.parked = None

    def _run_once(self):
        while not self._ready:
            when, _, timer = heapq.heappop(self._timers)
            if not timer.cancelled():
                # A nanosecond more, or a wait for the last rounding error of a deadline would never end.
                self._now = max(self._now, when) + 1e-9
                self._ready.append(timer)
        for _ in range(len(self._ready)):
            handle = self._ready.popleft()
            process = handle._context.get(PROCESS)
            if process and process.parked is not None:
                process.parked.append(handle)
            elif not handle._cancelled:
                handle._run()

    def _write_to_self(self):
        pass
