"""Sends a run's rounds and scores to a tracker, from where it left off. A failure is only a warning."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec

from pulse_swarm.condition import run_uncancelled
from pulse_swarm.monitor.dashboard.timeseries import Timeseries
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.monitor.trackers.child import STEP, Scalars
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.reports import reward_metric
from pulse_swarm.protocol.wire import Signable
from pulse_swarm.schema import Count, Hash
from pulse_swarm.store.folder import StateFolder

POLL_SECONDS = 5.0
ANSWER_SECONDS = 300.0
CLOSING_SECONDS = 20.0
RETRY_SECONDS = 60.0
ROUNDS_AT_ONCE = 500

_Send = Callable[[list[Scalars]], Awaitable[None]]


class Logged(Signable):
    """The stored record of the last commit and score that a tracker has logged."""

    TAG = "Logged"
    commit: Hash
    scores_from: Count = 0
    """The first round whose score the tracker lacks."""


@dataclass(eq=False)
class TrackerLogger:
    """Keeps one tracker up to date with `series`, through a child process that it restarts after a failure."""

    tracker: str
    series: Timeseries
    update_series: Callable[[], None]
    peer_id: str
    folder: StateFolder
    events: EventLog

    def __post_init__(self) -> None:
        self._errors = self.folder.path / f"{self.tracker}.log"
        self._record = f"logged-{self.tracker}"
        self._logged = self.folder.record(self._record, Logged) or Logged(commit=self.series.chain.run.id)

    async def keep_logging(self) -> None:
        events, tracker, said = self.events, self.tracker, None
        if find_spec(tracker) is None:
            remedy = f"run `pip install {tracker}`, and it gets the whole run next time"
            events.warn(f"nothing is logged to {tracker}: {remedy}")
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

    async def _feed(self, send: _Send) -> None:
        """Logs new rounds as they come, and the last ones when the node stops."""
        try:
            while True:
                await self._catch_up(send)
                await asyncio.sleep(POLL_SECONDS)
        except asyncio.CancelledError:
            with suppress(OSError, EOFError):
                await run_uncancelled(asyncio.wait_for(self._catch_up(send), CLOSING_SECONDS))
            raise

    async def _catch_up(self, send: _Send) -> None:
        """Logs the rounds and scores that the tracker lacks. After a fork, the rounds since are logged again."""
        series, chain = self.series, self.series.chain
        while True:
            self.update_series()
            logged = self._logged
            known = chain[logged.commit if logged.commit in chain else chain.root.id]
            if chain.leads_to(series.head.id, known) and known is not series.head:
                return  # the node has not got back there yet
            fork = chain.fork_point(known, series.head)
            headers = series.headers[fork.round + 1 : fork.round + 1 + ROUNDS_AT_ONCE]
            last, first_score = [fork, *headers][-1], min(logged.scores_from, fork.round + 1)
            scores = [series.scores[n] for n in sorted(series.scores) if first_score <= n <= last.round]
            if not headers and not scores:
                return
            evaluations = [_trl_scalars(series, "eval", each.round, each.score, each.metrics) for each in scores]
            await send([_round_scalars(series, header) for header in headers] + evaluations)
            self._logged = Logged(commit=last.id, scores_from=scores[-1].round + 1 if scores else first_score)
            self.folder.set_record(self._record, self._logged)

    @asynccontextmanager
    async def _child(self) -> AsyncIterator[_Send]:
        pipe, series = asyncio.subprocess.PIPE, self.series
        command = sys.executable, "-P", "-m", "pulse_swarm.monitor.trackers.child", self.folder.path / self.tracker
        with self._errors.open("wb") as errors:
            child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=errors)
        requests, answers = child.stdin, child.stdout
        assert requests and answers

        async def send(entries: list[Scalars]) -> None:
            requests.write(json.dumps(entries).encode() + b"\n")
            async with asyncio.timeout(ANSWER_SECONDS):
                if not await answers.readline():
                    raise EOFError

        run = {"id": f"{series.chain.run.id[:12]}-{self.peer_id[-6:]}", "settings": series.settings.model_dump()}
        requests.write(json.dumps(run).encode() + b"\n")
        try:
            await send([])
            yield send
        finally:
            requests.close()
            try:
                await asyncio.wait_for(child.wait(), CLOSING_SECONDS)
            except TimeoutError:
                child.kill()
                await child.wait()

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "it does not answer"
        with suppress(OSError, IndexError):
            return f"{self._errors.read_text(errors='replace').splitlines()[-1][:300]} (see {self._errors})"
        return str(error) or "its process ended"


def _round_scalars(series: Timeseries, header: CommitHeader) -> Scalars:
    stats = header.stats
    swarm: Scalars = {"round": header.round, "trainers": len(header.contributors), "samples": stats.samples}
    swarm |= {f"bytes/{channel}": sizes["sent"] for channel, sizes in series.sizes_of(header).items()}
    swarm["weights_changed"] = series.changed_share(header)
    swarm |= {f"seconds/{phase}": spent for phase, spent in header.stats.phases._asdict().items()}
    training = _trl_scalars(series, "train", header.round, stats.reward, stats.metrics)
    return training | {f"swarm/{name}": value for name, value in swarm.items()}


def _trl_scalars(series: Timeseries, mode: str, number: int, reward: float, metrics: Mapping[str, float]) -> Scalars:
    """Returns a round's metrics under TRL's names, at its last inner step."""
    known = *series.metric_names, *map(reward_metric, series.functions)
    named = {"reward": reward} | {name: metrics[name] for name in known if name in metrics}
    step = number * series.settings.swarm.inner_steps
    return {STEP: step} | {f"{mode}/{name}": value for name, value in named.items()}
