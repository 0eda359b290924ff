"""The rollout role: hold the latest committed weights, and sample from them for any trainer that asks."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from pulse_node.compute_thread import ComputeThread, StoppingError
from pulse_node.engine_loop import EngineLoop
from pulse_node.parts import Loader
from pulse_swarm.errors import CorruptStateError, NotFiniteError, PatchError, PeerError, UnavailableError
from pulse_swarm.inference.engine import InferenceEngine, RolloutWeights
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.manifest import BlobRef
from pulse_swarm.protocol.messages import Commit, Snapshot
from pulse_swarm.protocol.methods import SAMPLE, SampleRequest, Samples
from pulse_swarm.protocol.sampling import Completion, PackedCompletion
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.member import Member

MAX_OPEN_GROUPS = 512
AMENDMENT_SECONDS = 10.0  # for one that a trainer names to arrive here
CATCH_UP_SECONDS = 120.0  # besides the time that running groups take to finish


async def serve_rollouts(member: Member, compute: ComputeThread, loader: Loader) -> None:
    """Runs the rollout role until the run is over."""
    model = await member.fetch_model()
    member.events.working("loading the model")
    parts = await compute.run(loader.load_rollout, member.chain.orders.manifest, member.folder, model)
    member.events.emit("engine", name=parts.name, reason=parts.reason)
    node = RolloutNode(member, compute, parts.engine, parts.weights)
    member.spawn(node.engine_loop.run())
    await member.transport.serve(SAMPLE, node.on_request)
    chain_sync = member.chain_sync
    chain_sync.record_head(member.chain.root)
    while True:
        await chain_sync.catch_up(node)
        if node.failure:
            await chain_sync.resync(node, node.failure)
            continue
        if chain_sync.finished:
            await member.changes.until(
                lambda: not member.control.unaware_of_stop() and not member.finality.is_pending(),
                member.settings.swarm.grace_seconds,
            )
            if chain_sync.finished and not chain_sync.is_behind():
                return
            continue
        node.report_idle()
        await member.changes.wait()


class RolloutNode:
    """Answers sampling requests, and follows the chain. Only the compute thread touches its weights and commit."""

    def __init__(
        self, member: Member, compute: ComputeThread, engine: InferenceEngine, weights: RolloutWeights
    ) -> None:
        self._member = member
        self._compute = compute
        self._engine = engine
        self._weights = weights
        self._commit = member.run.id
        self._open_groups = Counter[str]()
        self._explained: NotFiniteError | None = None
        self.engine_loop = EngineLoop(engine, compute, lambda: self._commit)
        self.failure: CorruptStateError | None = None
        """Set from when sampling finds the weights lost or corrupt until they have been replaced."""

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        async with self.engine_loop.drained():
            await self._compute.run(self._apply, commit)

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        async with self.engine_loop.drained():
            await self._compute.run(self._jump, header, snapshot)
            self.failure = None  # also what a check has found meanwhile, of the old weights

    async def snapshot(self, header: CommitHeader) -> Snapshot:
        weights = await self._compute.run(self._member.folder.blobs.put_written, self._weights.write_weights)
        return Snapshot(commit=header.id, weights=weights)

    def blobs_in_use(self) -> tuple[BlobRef, ...]:
        return ()

    def report_idle(self) -> None:
        if not self._open_groups:
            trainers = self._member.membership.live("trainer")
            usual = "a trainer's next request" if trainers else "a trainer to join"
            self._member.events.waiting(self._member.control.blocked_on or usual)

    async def on_request(self, peer: str, request: SampleRequest) -> Samples:
        """Samples one turn of a group. It is cancelled if the trainer hangs up."""
        member = self._member
        if not await member.changes.until(lambda: request.config in member.chain.orders.manifests, AMENDMENT_SECONDS):
            raise UnavailableError("it has not heard of that amendment")
        self._check(request)
        if self._open_groups.total() >= MAX_OPEN_GROUPS:
            raise UnavailableError("too busy")
        self._open_groups[peer] += 1
        try:
            await self._wait_for_round(request.round)
            commit, completions = await self._generate(request)
        finally:
            self._open_groups -= Counter([peer])
            self._member.changes.notify()
        if self._member.chain[commit].round < request.round:
            raise UnavailableError("going back for another history")
        samples = await asyncio.to_thread(_pack, commit, completions)
        tokens = sum(len(completion.tokens) for completion in completions)
        self._member.events.emit("sampled", peer_id=peer, commit=commit, samples=len(completions), tokens=tokens)
        return samples

    async def _wait_for_round(self, number: int) -> None:
        member = self._member
        while not await member.changes.until(lambda: member.chain_sync.head.round >= number, CATCH_UP_SECONDS):
            if not self.engine_loop.is_draining:
                raise UnavailableError(f"still behind round {number}")

    async def _generate(self, request: SampleRequest) -> tuple[str, list[Completion]]:
        member = self._member
        member.events.working(f"sampling for {member.membership.names(sorted(self._open_groups))}")
        try:
            try:
                return await self.engine_loop.generate(*request.jobs)
            except NotFiniteError as error:
                if error is not self._explained:  # every running group gets the same one
                    self._explained = error
                    await self._compute.run(self._check_weights)
                    member.events.warn("the model's log-probs are not finite here, so this node has turned work down")
                raise UnavailableError("its log-probs are not finite") from None
        except CorruptStateError as error:
            self.failure = error
            raise UnavailableError("it has to rebuild its weights") from None
        except StoppingError:
            raise UnavailableError("stopping") from None

    def _check(self, request: SampleRequest) -> None:
        jobs, limits = request.jobs, self._member.chain.orders.manifests[request.config].settings.grpo
        if request.run != self._member.run.id:
            raise PeerError("a sampling request of another run")
        if sum(job.samples for job in jobs) > limits.num_generations or any(
            len(job.prompts) > 1 or job.max_tokens > limits.max_completion_length for job in jobs
        ):
            raise PeerError("a sampling request above the run's limits")
        for job in jobs:
            if problem := self._engine.problem_with(job.prompts, job.max_tokens):
                raise PeerError(f"a sampling request with {problem}")
            if len(job.prompts[0]) + job.max_tokens > self._engine.max_length:
                raise UnavailableError("it has no room for so long a sequence")

    def _apply(self, commit: Signed[Commit]) -> None:
        outcome = commit.body.outcome
        self._engine.flush_prefix_cache()
        try:
            self._weights.apply(self._member.folder.blobs.read(outcome.patch), outcome.weights_hash)
        except PatchError:
            self._check_weights()
            raise
        self._commit = commit.id

    def _jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        self._engine.flush_prefix_cache()
        self._weights.reset()
        self._commit = self._member.run.id
        if snapshot:
            self._weights.apply(self._member.folder.blobs.mapped(snapshot.weights), header.weights_hash)
            self._commit = header.id

    def _check_weights(self) -> None:
        if self._weights.weights_hash() != self._member.chain[self._commit].weights_hash:
            raise CorruptStateError("the weights")


def _pack(commit: str, completions: Sequence[Completion]) -> Samples:
    return Samples(commit=commit, completions=tuple(map(PackedCompletion.of, completions)))
