"""The rollout role: hold the latest committed weights, and sample from them for any trainer that asks."""

from pulse_node.compute_thread import ComputeThread, StoppingError
from pulse_node.parts import Loader, RolloutWeights
from pulse_swarm.errors import CorruptStateError, NotFiniteError, PatchError, PeerError, UnavailableError
from pulse_swarm.inference.engine import InferenceEngine
from pulse_swarm.protocol.header import CommitHeader
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.methods import SAMPLE, SampleRequest, Samples
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.member import Member

MAX_WAITING_JOBS = 16
CATCH_UP_SECONDS = 120.0


async def serve_rollouts(member: Member, compute: ComputeThread, loader: Loader) -> None:
    """Runs the rollout role until the run is over."""
    model = await member.fetch_model()
    member.events.working("loading the model")
    node = RolloutNode(member, compute, *await compute.run(loader.load_rollout, member.run.body, member.folder, model))
    await member.transport.serve(SAMPLE, node.on_request)
    chain_sync = member.chain_sync
    chain_sync.record_head(member.chain.root)
    while True:
        await chain_sync.catch_up(node)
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
        self._jobs = 0

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        await self._compute.run(self._apply, commit)

    async def jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        await self._compute.run(self._jump, header, snapshot)

    async def snapshot(self, header: CommitHeader) -> Snapshot:
        weights = await self._compute.run(self._member.folder.blobs.put_written, self._weights.write_weights)
        return Snapshot(commit=header.id, weights=weights)

    def blobs_in_use(self) -> tuple[BlobRef, ...]:
        return ()

    def report_idle(self) -> None:
        if not self._jobs:
            trainers = self._member.membership.live("trainer")
            usual = "a trainer's next request" if trainers else "a trainer to join"
            self._member.events.waiting(self._member.control.blocked_on or usual)

    async def on_request(self, peer: str, request: SampleRequest) -> Samples:
        member = self._member
        self._check(request)
        if self._jobs >= MAX_WAITING_JOBS:
            raise UnavailableError("too busy")
        self._jobs += 1
        try:
            if not await member.changes.until(lambda: member.chain_sync.head.round >= request.round, CATCH_UP_SECONDS):
                raise UnavailableError(f"still behind round {request.round}")
            member.events.working(f"sampling for {member.membership.names([peer])}")
            samples = await self._compute.run(self._sample, request)
        except StoppingError:
            raise UnavailableError("stopping") from None
        except NotFiniteError:
            member.events.warn("the model's log-probs are not finite here, so this node has turned a job down")
            raise UnavailableError("its log-probs are not finite") from None
        finally:
            self._jobs -= 1
            member.changes.notify()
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
        if problem := self._engine.problem_with(job.prompts, job.max_tokens):
            raise PeerError(f"a sampling request with {problem}")

    def _apply(self, commit: Signed[Commit]) -> None:
        outcome = commit.body.outcome
        try:
            self._weights.apply(self._member.folder.blobs.read(outcome.patch), outcome.weights_hash)
        except PatchError:
            if self._weights.weights_hash() != self._member.chain[self._commit].weights_hash:
                raise CorruptStateError("the weights") from None
            raise
        self._commit = commit.id

    def _jump(self, header: CommitHeader, snapshot: Snapshot | None) -> None:
        self._weights.reset()
        self._commit = self._member.run.id
        if snapshot:
            self._weights.apply(self._member.folder.blobs.mapped(snapshot.weights), header.weights_hash)
            self._commit = header.id

    def _sample(self, request: SampleRequest) -> Samples:
        if self._member.chain[self._commit].round < request.round:
            raise UnavailableError("going back for another history")
        self._engine.update_weights(self._weights.current)
        return Samples(commit=self._commit, completions=tuple(self._engine.generate(request.job)))
