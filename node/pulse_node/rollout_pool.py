"""The groups that a trainer has requested from rollout nodes, until it trains on them or they go stale."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice

from cachetools import FIFOCache

from pulse_node.environment_queue import EnvironmentQueue
from pulse_node.load_balancer import LoadBalancer
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import now
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.groups import Group
from pulse_swarm.envs.open_groups import OpenGroup, Source
from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.net.transport import Transport
from pulse_swarm.protocol.methods import SAMPLE, SampleRequest, Samples, sampling_of
from pulse_swarm.protocol.peer_table import MAX_PEERS
from pulse_swarm.protocol.reports import Fate, crediting
from pulse_swarm.protocol.sampling import Completion, SamplingJob
from pulse_swarm.swarm.chain_sync import ChainSync
from pulse_swarm.swarm.member import Spawn
from pulse_swarm.swarm.membership import Membership
from pulse_swarm.verify.audit_policy import PROBATION_GROUPS, AuditPolicy
from pulse_swarm.verify.rollouts import AuditTier, problem_with_form

REST_AFTER_FAILURE_SECONDS = 10.0
# A node that is so many rounds behind gets no request, as it would not answer soon.
MAX_ROUNDS_BEHIND = 2

STALE = "the weights had moved on before its turn came"


@dataclass(eq=False)
class Rollout:
    """One prompt's group, on its way from a request to a training step."""

    row: Row
    open_group: OpenGroup
    sampler: str
    """Who has it now, or has finished it. Its turns stay with that node, which has their prefixes, while it lives."""
    round: int
    """The trainer's round when it was requested. Its weights are that new, or newer."""
    sent: float
    group: Group | None = None
    """Set once it has been rewarded."""
    tiers: dict[Source, AuditTier] = field(default_factory=dict)
    """Set when it is first in a batch."""

    @property
    def job(self) -> SamplingJob:
        return self.open_group.job

    @property
    def sources(self) -> list[Source]:
        return self.open_group.sources


@dataclass(eq=False)
class RolloutPool:
    """Requests groups, turn by turn, from the rollout nodes that can take them, and holds those that have come."""

    chain_sync: ChainSync
    membership: Membership
    transport: Transport
    spawn: Spawn
    state: TrainerState
    audit_policy: AuditPolicy
    balancer: LoadBalancer
    prompts: Iterator[tuple[Row, SamplingJob]]
    on_reply: Callable[[], None]

    def __post_init__(self) -> None:
        self.delivered: list[Rollout] = []
        """In the order of their requests, so that a long group is not passed over when it has come."""
        self._early: list[Rollout] = []  # from weights that the trainer has yet to reach
        self._unfinished: list[Rollout] = []  # episodes whose node has gone between two turns
        self._environment = EnvironmentQueue(lambda: self.state.parts.environment, self.spawn)
        self._open: dict[Rollout, asyncio.Task[None]] = {}
        self._chain = self.chain_sync.chain
        self._resting: dict[str, float] = {}
        self._faults = FIFOCache[str, str](MAX_PEERS)

    def awaited(self) -> list[Rollout]:
        """Returns the open requests, and the groups from beyond the head, that are worth waiting for."""
        return [each for each in (*self._open, *self._early) if now() < self.overdue_at(each)]

    def overdue_at(self, rollout: Rollout) -> float:
        """Returns when the trainer stops waiting for a node that hangs or is slow. The request stays open."""
        is_doubted = not self.audit_policy.is_proven(rollout.sampler) and self.audit_policy.is_wary(now())
        is_awaited = not is_doubted and not self.balancer.is_slow(rollout.sampler)
        return rollout.sent + is_awaited * self.balancer.patience_seconds

    def fill(self, groups: int) -> None:
        """Sends requests until so many groups are delivered or awaited, or no node can take another."""
        awaited = set(self.awaited())
        shortfall = groups - len(self.delivered) - len(awaited)
        if shortfall <= 0:
            return
        in_hand = Counter(each.sampler for each in self._open)
        overdue = {each.sampler for each in self._open if each not in awaited}
        nodes = {peer: in_hand[peer] for peer in self._samplers() if peer not in overdue}
        while shortfall > 0 and (able := self._with_room(nodes)):
            rollout = self._request(peer := self.balancer.choose(able))
            if now() < self.overdue_at(rollout):
                nodes[peer] += 1
                shortfall -= 1
            else:
                del nodes[peer]

    def prune(self) -> None:
        """Drops the groups that no step can use any more. A node stops on a request that is dropped."""
        live, head = self.membership.live("rollout"), self.chain_sync.head
        for each in list(self._open):
            status = live.get(each.sampler)
            is_gone = status is None or status.head is None  # or started afresh
            if is_gone or self._is_shut_out(each.sampler) or each.round > head.round:  # the last: after going back
                self._open.pop(each).cancel()
                self._set_aside(each)
            elif (
                head.round > each.round + self._chain.run.body.settings.swarm.max_staleness + 1
            ):  # it may have queued for a round
                self._open.pop(each).cancel()
                self.balancer.abandoned(each.sampler, each.sent, now())
                self.audit_policy.failed(each.sampler, now())
                self._credit(each, "stale", STALE)
        self.put(self._early)
        self._early = []
        for each in (*self.delivered, *self._unfinished):
            commits = [source.commit for source in each.sources]
            if cheat := next((source.sampler for source in each.sources if self._is_shut_out(source.sampler)), None):
                self._credit(each, "rejected", self._faults.get(cheat, "the organiser has banned it"), cheat)
            elif not all(self._is_early(c) or self._is_recent(c, self.state.parts.outer.rounds_kept) for c in commits):
                self._credit(each, "stale", STALE)  # it could not be audited
            elif each in self.delivered and any(map(self._is_early, commits)):
                self._early.append(each)
            else:
                continue
            self.remove([each])

    async def clear(self) -> None:
        """Drops every request and group, after an amendment. Returns when no tool is running."""
        for request in self._open.values():
            request.cancel()
        for each in (*self._early, *self.delivered):
            self._credit(each, "stale", "the run was amended before its turn came")
        self._open, self._early, self._unfinished, self.delivered = {}, [], [], []
        await self._environment.drain()

    def next_for(self, sampler: str) -> Rollout:
        """Returns a group for a sampler to work on: one whose node has left it unfinished, or else a new one."""
        head = self.chain_sync.head
        for each in self._unfinished:
            if sampler != self.membership.me or not any(self._is_early(source.commit) for source in each.sources):
                self._unfinished.remove(each)
                each.sampler, each.sent, each.round = sampler, now(), min(each.round, head.round)
                return each
        row, job = next(self.prompts)
        return Rollout(row, self.state.parts.environment.begin(row, job), sampler, head.round, now())

    def put(self, rollouts: Iterable[Rollout]) -> None:
        self.delivered = sorted([*self.delivered, *rollouts], key=lambda each: each.sent)

    def remove(self, rollouts: Sequence[Rollout]) -> None:
        self.delivered = [each for each in self.delivered if each not in rollouts]
        self._unfinished = [each for each in self._unfinished if each not in rollouts]

    def reject(self, rollout: Rollout, peer: str, reason: str) -> None:
        """Bars one of a group's samplers. What else it has delivered goes at the next `prune`."""
        if not self._is_shut_out(peer):
            self.audit_policy.caught(peer, now())
            self.transport.reject(peer, reason)
            self._faults[peer] = reason
        self._credit(rollout, "rejected", reason, peer)

    def rest(self, peer: str) -> None:
        """Asks nothing of a node for a while, after it has delivered nothing usable. That may not be its fault."""
        self.audit_policy.failed(peer, now())
        self._resting[peer] = now() + REST_AFTER_FAILURE_SECONDS

    def _samplers(self) -> list[str]:
        """Returns the rollout nodes that are at the head, or about to be."""
        self._resting = {peer: until for peer, until in self._resting.items() if until > now()}
        live = {peer: status for peer, status in self.membership.live("rollout").items() if not self._is_shut_out(peer)}
        self.balancer.retain(live)
        return [
            peer
            for peer, status in live.items()
            if status.head and peer not in self._resting
            if self._is_recent(status.head.commit, MAX_ROUNDS_BEHIND) or self._is_early(status.head.commit)
        ]

    def _with_room(self, nodes: dict[str, int]) -> dict[str, int]:
        """Returns the nodes that may have one more group. Only a few newcomers have any, and each a step's at most."""
        is_proven = self.audit_policy.is_proven
        most = max(PROBATION_GROUPS, self.state.manifest.settings.grpo.prompts_per_step)
        on_trial = Counter(
            each.sampler for each in (*self._open, *self._early, *self.delivered) if not is_proven(each.sampler)
        )
        del on_trial[self.membership.me]
        has_place = len(on_trial) < self.audit_policy.max_newcomers(now())

        def has_room(peer: str) -> bool:
            return is_proven(peer) or (on_trial[peer] < most if peer in on_trial else has_place)

        return {peer: groups for peer, groups in nodes.items() if groups < SAMPLE.at_once and has_room(peer)}

    def _is_recent(self, commit: str, rounds: int) -> bool:
        chain, head = self._chain, self.chain_sync.head
        return commit in chain and chain[commit].round >= head.round - rounds and chain.leads_to(commit, head)

    def _is_early(self, commit: str) -> bool:
        """Returns whether a commit is built on the head. A node may take one while the trainer is in a step."""
        chain, head = self._chain, self.chain_sync.head
        return commit in chain and commit != head.id and chain.leads_to(head.id, chain[commit])

    def _is_shut_out(self, peer: str) -> bool:
        return self.audit_policy.is_barred(peer, now()) or peer in self._chain.orders.banned

    def _credit(self, rollout: Rollout, fate: Fate, reason: str, peer: str = "") -> None:
        if (peer := peer or rollout.sampler) != self.membership.me:
            self.state.extra_reports.append(crediting(peer, fate, rollout.job.samples, reason))

    def _request(self, peer: str) -> Rollout:
        rollout = self.next_for(peer)
        self._open[rollout] = self.spawn(self._play(rollout))
        return rollout

    def _set_aside(self, rollout: Rollout) -> None:
        """Keeps the turns that a group has had, for another node or the trainer to go on from."""
        if rollout.sources:
            self._unfinished.append(rollout)

    async def _play(self, rollout: Rollout) -> None:
        group, tokens = rollout.open_group, 0
        try:
            await self._environment.advance(group)
            while jobs := _fitting_a_request(group.jobs):
                tokens += await self._ask(rollout, jobs)
                await self._environment.advance(group)
        except UnavailableError:
            self.rest(rollout.sampler)
            self._set_aside(rollout)
        except PeerError as error:
            self.reject(rollout, rollout.sampler, f"samples with {error}")
            self._set_aside(rollout)
        else:
            if tokens:  # another node may have sampled its last turn
                self.balancer.delivered(rollout.sampler, rollout.sent, now(), tokens)
            rollout.sampler = rollout.sources[-1].sampler
            self.put([rollout])
        del self._open[rollout]
        self.on_reply()

    async def _ask(self, rollout: Rollout, jobs: Sequence[SamplingJob]) -> int:
        """Has the group's node sample a turn, and returns how many tokens it wrote."""
        request = SampleRequest(run=self._chain.run.id, round=rollout.round, jobs=tuple(jobs), config=self.state.config)
        samples = await self.transport.call(rollout.sampler, sampling_of(*jobs), request)
        if samples.commit in self._chain and self._chain[samples.commit].round < rollout.round:
            raise PeerError("older weights than were asked for")
        completions = await asyncio.to_thread(self._unpack, jobs, samples)
        rollout.open_group.add(completions, Source(rollout.sampler, samples.commit))
        return sum(len(completion.tokens) for completion in completions)

    def _unpack(self, jobs: Sequence[SamplingJob], samples: Samples) -> list[Completion]:
        """Returns a reply's completions, or raises `PeerError`. It reads every token, so it runs off the event loop."""
        if len(samples.completions) != sum(job.samples for job in jobs):
            raise PeerError("the wrong number of completions")
        engine, completions = self.state.parts.engine, [each.unpack() for each in samples.completions]
        remaining = iter(completions)
        problems = (problem_with_form(job, list(islice(remaining, job.samples)), engine.stop_tokens) for job in jobs)
        if problem := next(filter(None, problems), None) or engine.problem_with([c.tokens for c in completions], 0):
            raise PeerError(problem)
        return completions


def _fitting_a_request(jobs: Sequence[SamplingJob]) -> Sequence[SamplingJob]:
    """Returns as many of the first jobs as one request has room for. A token takes up to 5 bytes."""
    sizes = accumulate(256 + 5 * len(job.prompts[0]) for job in jobs)
    return jobs[: max(1, sum(size <= SAMPLE.max_request_bytes - 4096 for size in sizes))]
