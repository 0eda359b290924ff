"""The rollout role: hold the latest committed weights, and sample from them for any trainer that asks."""

from pulse_node.sampler import Sampler
from pulse_node.tuning import UNTUNED, Tuning
from pulse_swarm.errors import CorruptStateError, NotFiniteError, PatchError, PeerError, UnavailableError
from pulse_swarm.protocol.link import Link
from pulse_swarm.protocol.messages import BlobRef, Commit, Snapshot
from pulse_swarm.protocol.methods import SAMPLE, SampleRequest, Samples
from pulse_swarm.protocol.wire import Signed
from pulse_swarm.swarm.member import Member
from pulse_swarm.swarm.worker import StoppingError, Worker

MAX_WAITING_JOBS = 16
CATCH_UP_SECONDS = 120.0


async def serve_rollouts(
    member: Member, worker: Worker, kind: type[Sampler] = Sampler, tuning: Tuning = UNTUNED
) -> None:
    model = await member.fetch_model()
    member.events.working("loading the model")
    sampler = await worker.run(
        kind, member.run.body, member.folder, model, member.profile.device, worker.check_in, tuning
    )
    node = RolloutNode(member, worker, sampler)
    await member.transport.serve(SAMPLE, node.on_request)
    follower = member.follower
    follower.arrive(member.chain.root)
    while True:
        await follower.catch_up(node)
        if follower.finished:
            await member.changes.until(
                lambda: not member.obedience.stragglers() and not member.finality.is_pending(),
                member.settings.swarm.grace_seconds,
            )
            if follower.finished and not follower.is_behind():
                return
            continue
        node.report_idle()
        await member.changes.wait()


class RolloutNode:
    """The weights, and the commit that they belong to, are only touched on the worker's thread."""

    def __init__(self, member: Member, worker: Worker, sampler: Sampler) -> None:
        self._member = member
        self._worker = worker
        self._sampler = sampler
        self._commit = member.run.id
        self._jobs = 0

    async def advance(self, commit: Signed[Commit], *, is_checked: bool) -> None:
        await self._worker.run(self._apply, commit)

    async def jump(self, link: Link, snapshot: Snapshot | None) -> None:
        await self._worker.run(self._jump, link, snapshot)

    async def snapshot(self, link: Link) -> Snapshot:
        weights = await self._worker.run(self._member.folder.blobs.put_written, self._sampler.write_weights)
        return Snapshot(commit=link.id, weights=weights)

    def blobs_in_use(self) -> tuple[BlobRef, ...]:
        return ()

    def report_idle(self) -> None:
        if not self._jobs:
            trainers = self._member.presence.live("trainer")
            usual = "a trainer's next request" if trainers else "a trainer to join"
            self._member.events.waiting(self._member.obedience.hold_up or usual)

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
            samples = await self._worker.run(self._sample, request)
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
        if problem := self._sampler.problem_with(job.prompts, job.max_tokens):
            raise PeerError(f"a sampling request with {problem}")

    def _apply(self, commit: Signed[Commit]) -> None:
        outcome = commit.body.outcome
        try:
            self._sampler.apply(self._member.folder.blobs.read(outcome.patch), outcome.weights_hash)
        except PatchError:
            if self._sampler.hash_weights() != self._member.chain[self._commit].weights_hash:
                raise CorruptStateError("the weights") from None
            raise
        self._commit = commit.id

    def _jump(self, link: Link, snapshot: Snapshot | None) -> None:
        self._sampler.reset()
        self._commit = self._member.run.id
        if snapshot:
            self._sampler.apply(self._member.folder.blobs.mapped(snapshot.weights), link.weights_hash)
            self._commit = link.id

    def _sample(self, request: SampleRequest) -> Samples:
        if self._member.chain[self._commit].round < request.round:
            raise UnavailableError("going back for another history")
        return Samples(commit=self._commit, completions=tuple(self._sampler.sample(request.job)))
