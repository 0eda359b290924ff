"""Keeping a tracker up to date with the run, from where it left off. Whatever goes wrong is only a warning."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec

from pulse_swarm.condition import run_uncancelled
from pulse_swarm.monitor.dashboard.collector import Collector
from pulse_swarm.monitor.trackers.entries import round_entry, score_entry
from pulse_swarm.protocol.wire import Signable
from pulse_swarm.schema import Count, Hash
from pulse_swarm.swarm.member import Member

LOOK_SECONDS = 5.0
ANSWER_SECONDS = 300.0
CLOSING_SECONDS = 20.0
RETRY_SECONDS = 60.0
ROUNDS_AT_ONCE = 500


class Logged(Signable):
    """How far a tracker has got."""

    TAG = "Logged"
    commit: Hash
    scores_from: Count = 0
    """The first round whose score it lacks."""


def report_to(trackers: Iterable[str], member: Member, lookout: Collector) -> None:
    for tracker in dict.fromkeys(map(str, trackers)):
        member.spawn(Tracking(tracker, member, lookout).keep_logging())


class Tracking:
    def __init__(self, tracker: str, member: Member, lookout: Collector) -> None:
        self._tracker = tracker
        self._member = member
        self._lookout = lookout
        self._errors = member.folder.path / f"{tracker}.log"
        self._record = f"logged-{tracker}"
        self._logged = member.folder.record(self._record, Logged) or Logged(commit=member.run.id)

    async def keep_logging(self) -> None:
        events, tracker, said = self._member.events, self._tracker, None
        if find_spec(tracker) is None:
            events.warn(
                f"nothing is logged to {tracker}: run `pip install {tracker}`, and it gets the whole run next time"
            )
            return
        while True:
            try:
                async with self._child() as send:
                    await self._feed(send)
            except (OSError, EOFError) as error:  # a timeout too
                if said != (cause := self._cause(error)):
                    events.warn(f"logging to {tracker} failed, and is tried again every minute: {cause}")
                said = cause
            await asyncio.sleep(RETRY_SECONDS)

    async def _feed(self, send: Callable[[object], Awaitable[None]]) -> None:
        """When the node stops, the last round still goes out."""
        try:
            while True:
                await self._catch_up(send)
                await asyncio.sleep(LOOK_SECONDS)
        except asyncio.CancelledError:
            with suppress(OSError, EOFError):
                await run_uncancelled(asyncio.wait_for(self._catch_up(send), CLOSING_SECONDS))
            raise

    async def _catch_up(self, send: Callable[[object], Awaitable[None]]) -> None:
        """After a fork, the rounds since are logged again."""
        while True:
            chronicle, logged = self._lookout.chronicle(), self._logged
            chain = chronicle.chain
            known = chain[logged.commit if logged.commit in chain else chain.root.id]
            if chain.leads_to(chronicle.head.id, known) and known is not chronicle.head:
                return  # the node has not got back there yet
            fork = chain.fork_point(known, chronicle.head)
            headers = chronicle.headers[fork.round + 1 : fork.round + 1 + ROUNDS_AT_ONCE]
            last, first_score = [fork, *headers][-1], min(logged.scores_from, fork.round + 1)
            scores = [chronicle.scores[n] for n in sorted(chronicle.scores) if first_score <= n <= last.round]
            if not headers and not scores:
                return
            await send([*(round_entry(chronicle, k) for k in headers), *(score_entry(chronicle, s) for s in scores)])
            self._logged = Logged(commit=last.id, scores_from=scores[-1].round + 1 if scores else first_score)
            self._member.folder.set_record(self._record, self._logged)

    @asynccontextmanager
    async def _child(self) -> AsyncIterator[Callable[[object], Awaitable[None]]]:
        member, pipe = self._member, asyncio.subprocess.PIPE
        command = sys.executable, "-P", "-m", "pulse_swarm.monitor.trackers.child", member.folder.path / self._tracker
        with self._errors.open("wb") as errors:
            child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=errors)
        requests, answers = child.stdin, child.stdout
        assert requests and answers

        async def send(entries: object) -> None:
            requests.write(json.dumps(entries).encode() + b"\n")
            async with asyncio.timeout(ANSWER_SECONDS):
                if not await answers.readline():
                    raise EOFError

        run = {"id": f"{member.run.id[:12]}-{member.membership.me[-6:]}", "settings": member.settings.model_dump()}
        requests.write(json.dumps(run).encode() + b"\n")
        try:
            await send([])
            yield send
        finally:
            requests.close()
            try:
                async with asyncio.timeout(CLOSING_SECONDS):
                    await child.wait()
            except TimeoutError:
                child.kill()
                await child.wait()

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "it does not answer"
        with suppress(OSError, IndexError):
            return f"{self._errors.read_text(errors='replace').splitlines()[-1][:300]} (see {self._errors})"
        return str(error) or "its process ended"
