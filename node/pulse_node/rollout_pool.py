"""The groups that a trainer has requested from rollout nodes, until it trains on them or they go stale."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cachetools import FIFOCache

from pulse_node.load_balancer import LoadBalancer
from pulse_node.trainer_state import TrainerState
from pulse_swarm.condition import now
from pulse_swarm.envs.datasets.rows import Row
from pulse_swarm.envs.groups import Group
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
    job: SamplingJob
    sampler: str
    round: int
    """The trainer's round when it was requested. Its weights are that new, or newer."""
    sent: float
    commit: str = ""
    completions: Sequence[Completion] = ()
    group: Group | None = None
    """Set once it has been rewarded."""
    tier: AuditTier | None = None
    """Set when it is first in a batch."""


@dataclass(eq=False)
class RolloutPool:
    """Requests groups, one to a request, from the rollout nodes that can take them, and holds those that have come."""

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
            elif (
                head.round > each.round + self._chain.run.body.settings.swarm.max_staleness + 1
            ):  # it may have queued for a round
                self._open.pop(each).cancel()
                self.balancer.abandoned(each.sampler, each.sent, now())
                self.audit_policy.failed(each.sampler, now())
                self._credit(each, "stale", STALE)
        self.put(self._early)
        self._early = []
        for each in list(self.delivered):
            if self._is_shut_out(each.sampler):
                self.delivered.remove(each)
                self._credit(each, "rejected", self._faults.get(each.sampler, "the organiser has banned it"))
            elif self._is_early(each.commit):
                self.delivered.remove(each)
                self._early.append(each)
            elif not self._is_recent(each.commit, self.state.parts.outer.rounds_kept):  # it could not be audited
                self.delivered.remove(each)
                self._credit(each, "stale", STALE)

    def clear(self) -> None:
        """Drops every request and group, after an amendment."""
        for request in self._open.values():
            request.cancel()
        for each in (*self._early, *self.delivered):
            self._credit(each, "stale", "the run was amended before its turn came")
        self._open, self._early, self.delivered = {}, [], []

    def put(self, rollouts: Iterable[Rollout]) -> None:
        self.delivered = sorted([*self.delivered, *rollouts], key=lambda each: each.sent)

    def remove(self, rollouts: Sequence[Rollout]) -> None:
        self.delivered = [each for each in self.delivered if each not in rollouts]

    def reject(self, rollout: Rollout, reason: str) -> None:
        """Bars a group's sampler. What else it has delivered goes at the next `prune`."""
        if not self._is_shut_out(rollout.sampler):
            self.audit_policy.caught(rollout.sampler, now())
            self.transport.reject(rollout.sampler, reason)
            self._faults[rollout.sampler] = reason
        self._credit(rollout, "rejected", reason)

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

    def _credit(self, rollout: Rollout, fate: Fate, reason: str) -> None:
        if rollout.sampler != self.membership.me:
            self.state.extra_reports.append(crediting(rollout.sampler, fate, rollout.job.samples, reason))

    def _request(self, peer: str) -> Rollout:
        rollout = Rollout(*next(self.prompts), peer, self.chain_sync.head.round, now())
        self._open[rollout] = self.spawn(self._ask(rollout))
        return rollout

    async def _ask(self, rollout: Rollout) -> None:
        request = SampleRequest(run=self._chain.run.id, round=rollout.round, job=rollout.job, config=self.state.config)
        try:
            samples = await self.transport.call(rollout.sampler, sampling_of(rollout.job), request)
            if samples.commit in self._chain and self._chain[samples.commit].round < rollout.round:
                raise PeerError("older weights than were asked for")
            rollout.completions = await asyncio.to_thread(self._unpack, rollout.job, samples)
        except UnavailableError:
            self.rest(rollout.sampler)
        except PeerError as error:
            self.reject(rollout, f"samples with {error}")
        else:
            rollout.commit = samples.commit
            tokens = sum(len(completion.tokens) for completion in rollout.completions)
            self.balancer.delivered(rollout.sampler, rollout.sent, now(), tokens)
            self.put([rollout])
        del self._open[rollout]
        self.on_reply()

    def _unpack(self, job: SamplingJob, samples: Samples) -> list[Completion]:
        """Returns a reply's completions, or raises `PeerError`. It reads every token, so it runs off the event loop."""
        engine, completions = self.state.parts.engine, [each.unpack() for each in samples.completions]
        problem = problem_with_form(job, completions, engine.stop_tokens)
        if problem := problem or engine.problem_with([completion.tokens for completion in completions], 0):
            raise PeerError(problem)
        return completions
