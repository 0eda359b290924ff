"""The rollout role: hold the latest committed weights, and sample from them for any trainer that asks."""

from pathlib import Path

import torch

from pulse_swarm.errors import PeerError, UnavailableError
from pulse_swarm.protocol.chain import Link
from pulse_swarm.protocol.messages import Commit
from pulse_swarm.protocol.methods import SAMPLE, SampleRequest, Samples
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.rl.policy import Policy
from pulse_swarm.rl.samples import SamplingJob
from pulse_swarm.rl.sampling import sample
from pulse_swarm.run.weights import load_base
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import StoppingError, Worker
from pulse_swarm.sync.patch import Patch
from pulse_swarm.sync.replica import Replica

MAX_WAITING_JOBS = 16
CATCH_UP_SECONDS = 120.0


async def serve_rollouts(member: Member, worker: Worker) -> None:
    model = await member.fetch_model()
    member.events.working("loading the model")
    node = await worker.run(RolloutNode, member, worker, model)
    await member.rpc.serve(SAMPLE, node.on_request)
    follower = member.follower
    follower.arrive(node, follower.chain.root)
    while True:
        await follower.catch_up(node)
        if follower.finished:
            return
        node.report_idle()
        await member.changes.wait()


class RolloutNode:
    """The weights, and the commit that they belong to, are only touched on the worker's thread."""

    hashes_weights = True

    def __init__(self, member: Member, worker: Worker, model: Path) -> None:
        self._member = member
        self._worker = worker
        self._policy = Policy(model, torch.device(member.profile.device), trainable=False)
        self._jobs = 0
        self._restart()

    async def advance(self, commit: Signed[Commit]) -> None:
        await self._member.fetcher.patch(commit.body)
        await self._worker.run(self._apply, commit)

    async def rewind(self, to: Link) -> Link:
        await self._worker.run(self._restart)
        return self._member.follower.chain.root

    def report_idle(self) -> None:
        if not self._jobs:
            trainers = self._member.presence.live("trainer")
            self._member.events.waiting("a trainer's next request" if trainers else "a trainer to join")

    async def on_request(self, peer: str, request: SampleRequest) -> Samples:
        member = self._member
        self._check(request)
        if self._jobs >= MAX_WAITING_JOBS:
            raise UnavailableError("too busy")
        self._jobs += 1
        try:
            if not await member.changes.until(lambda: member.follower.head.round >= request.round, CATCH_UP_SECONDS):
                raise UnavailableError(f"still behind round {request.round}")
            member.events.working(f"sampling for {member.presence.names([peer])}")
            samples = await self._worker.run(self._sample, request.job)
        except StoppingError:
            raise UnavailableError("stopping") from None
        finally:
            self._jobs -= 1
        tokens = sum(len(completion.tokens) for completion in samples.completions)
        member.events.emit(
            "sampled", peer_id=peer, commit=samples.commit, samples=len(samples.completions), tokens=tokens
        )
        return samples

    def _check(self, request: SampleRequest) -> None:
        job, limits = request.job, self._member.settings.grpo
        if request.run != self._member.run.id:
            raise PeerError("a sampling request of another run")
        if (
            len(job.prompts) > limits.prompts_per_step
            or job.samples_per_prompt > limits.num_generations
            or job.max_tokens > limits.max_completion_length
        ):
            raise PeerError("a sampling request above the run's limits")
        if problem := self._policy.problem_with(job.prompts, job.max_tokens):
            raise PeerError(f"a sampling request with {problem}")

    def _restart(self) -> None:
        self._weights = load_base(self._member.folder, self._member.run.body)
        self._replica = Replica(self._weights)
        self._commit = self._member.run.id
        self._loaded: str | None = None

    def _apply(self, commit: Signed[Commit]) -> None:
        patch = self._member.folder.blobs.read(commit.body.outcome.patch)
        if Patch.from_bytes(patch).result_hash != commit.body.outcome.weights_hash:
            raise PeerError("its patch leads to other weights than it names")
        self._replica.apply(patch)
        self._commit = commit.id

    def _sample(self, job: SamplingJob) -> Samples:
        if self._loaded != self._commit:
            self._policy.load(self._weights)
            self._loaded = self._commit
        return Samples(commit=self._commit, completions=tuple(sample(self._policy, job, self._worker.check_in)))
