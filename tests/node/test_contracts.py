"""What the trainer relies on in each of its four parts. The simulator's stand-ins have to pass too."""

import inspect
from collections import Counter
from dataclasses import replace
from io import BytesIO
from itertools import count, repeat

import pytest
import torch

from pulse_bootstrap.create_run import create_or_resume_run
from pulse_node.parts import Loader, TrainerParts
from pulse_swarm.envs.environment import Environment, Share
from pulse_swarm.errors import PeerError
from pulse_swarm.inference.engine import InferenceEngine, generate
from pulse_swarm.loco.outer_optimizer import OuterOptimizer
from pulse_swarm.monitor.events import EventLog
from pulse_swarm.protocol.messages import Attestation
from pulse_swarm.store.folder import StateFolder
from pulse_swarm.train.backend import TrainBackend, train_step
from pulse_swarm.verify.rollouts import problem_with_form
from simulator.toys import ToyBackend, ToyEngine, ToyEnvironment, ToyOuterOptimizer, added, negated
from support.groups import plan_for
from support.outer import all_reduce
from support.processes import Swarm
from support.runs import digest


@pytest.fixture(params=["real", "simulated"])
def load(request, tmp_path, tiny_model):
    """Returns a function that makes a trainer's parts at round 0."""
    loaded, coins = [], count()

    def load():
        if request.param == "real":
            parts = Loader().load_trainer(manifest, folder, folder.model_folder(manifest))
        else:
            outer = ToyOuterOptimizer(manifest.settings.swarm)
            parts = TrainerParts(ToyEnvironment(), ToyEngine(), ToyBackend(coins.__next__), outer, None)
        parts.backend.start_from(parts.outer.origin)
        loaded.append(parts)
        return parts

    with StateFolder.claim(tmp_path / "state") as folder:
        run_file = Swarm(tmp_path, tiny_model).write_run(exchange="exact", local_momentum=False)
        create_or_resume_run(run_file, folder, EventLog(None))
        manifest = folder.run().body
        yield load
        for parts in loaded:
            parts.environment.close()


def assert_implements(part, interface):
    for name in (name for name in (*vars(interface), *interface.__annotations__) if not name.startswith("_")):
        found, declared = getattr(part, name), getattr(interface, name, None)
        if inspect.isfunction(declared):
            assert list(inspect.signature(found).parameters) == list(inspect.signature(declared).parameters)[1:], name


def rollout(parts, seed=0):
    job = parts.environment.training_job(rows := parts.environment.draw(Share(0, 1), 0), seed)
    return job, parts.environment.reward(rows, job, generate(parts.engine, job))


def with_lower_logprobs(completion):
    return completion.model_copy(update={"logprobs": tuple(logprob - 2 for logprob in completion.logprobs)})


def values_of(tensor):
    return dict(tensor) if isinstance(tensor, Counter) else tensor[:].tolist()


def test_inference_engine(load):
    parts = load()
    assert_implements(engine := parts.engine, InferenceEngine)
    job, groups = rollout(parts)
    completions = generate(engine, job)
    assert completions == [completion for group in groups for completion in group.completions], "same seed and weights"
    assert problem_with_form(job, completions, engine.stop_tokens) is None
    assert engine.problem_with(job.prompts, job.max_tokens) is None
    assert "token id" in engine.problem_with([[10**6]], 1)


def test_environment(load):
    parts = load()
    assert_implements(environment := parts.environment, Environment)
    rows = environment.draw(Share(0, 1), 3)
    assert rows == environment.draw(Share(0, 1), 3)
    job = environment.training_job(rows, seed=7)
    assert (len(job.prompts), job.seed) == (len(rows), 7)
    groups = environment.reward(rows, job, generate(parts.engine, job))
    assert [(group.prompt, len(group.rewards)) for group in groups] == [
        (p, job.samples_per_prompt) for p in job.prompts
    ]
    assert isinstance(environment.reply(rows[0], groups[0].completions[0]), str)
    assert environment.held_out_job() == environment.held_out_job()
    assert len(environment.held_out_job().prompts) == len(environment.held_out)


def test_train_backend(load):
    parts = load()
    assert_implements(backend := parts.backend, TrainBackend)
    (job, groups), start = rollout(parts), values_of(backend.master)
    plan = plan_for(job, repeat("probation"))
    forged = [replace(group, completions=tuple(map(with_lower_logprobs, group.completions))) for group in groups]
    backend.forward_backward(groups)
    assert "log-probs" in train_step(backend, forged, plan, parts.outer.weights_at).verdict.fault.reason
    assert (values_of(backend.master), backend.steps) == (start, 0)

    result = train_step(backend, groups, plan, parts.outer.weights_at)
    assert (result.verdict.cleared, result.is_skipped, backend.steps) == (set(plan.groups), False, 1)
    assert values_of(backend.master) != start
    assert (backend.is_sane(), backend.repair(parts.outer.origin)) == (True, [])
    backend.start_from(parts.outer.origin, 5)
    assert (values_of(backend.master), backend.steps) == (start, 5)


def test_outer_optimizer(load):
    one, other = trainers = load(), load()
    assert_implements(outer := one.outer, OuterOptimizer)
    for seed, parts in enumerate(trainers):
        train_step(parts.backend, rollout(parts, seed)[1])
    sent = [parts.outer.compress(parts.backend.master, 4) for parts in trainers]

    outer.add_back([each.local_copy for each in sent[0]], 1)
    one.backend.start_from(outer.origin)
    assert outer.compress(one.backend.master, 4) == sent[0], "what is added back goes out again"

    steps = [4, 4]
    sums = [outer.reduce(number, [a.shard, b.shard], steps) for number, (a, b) in enumerate(zip(*sent, strict=True))]
    sketches = [outer.sketches([each.local_copy for each in shards], digest(0)) for shards in sent]
    attestations = [Attestation(contribution=digest(1), challenge=digest(0), sketches=each) for each in sketches]
    outer.check_sum(0, sums[0], steps, attestations)
    with pytest.raises(PeerError, match="not the sum"):
        outer.check_sum(0, sent[1][0].shard, steps, attestations)

    base = outer.weights_hash(), outer.state_hash()
    preview = outer.preview(sums, steps, base[0])
    assert ((outer.weights_hash(), outer.state_hash()), outer.rounds_kept) == (base, 0)
    outer.apply(sums, steps)
    assert (outer.weights_hash(), outer.state_hash()) == (preview.weights_hash, preview.state_hash) != base
    assert (outer.rounds_kept, outer.repair()) == (1, [])

    outer.write_snapshot(snapshot := BytesIO())
    other.outer.load_snapshot(snapshot.getvalue())
    assert other.outer.state_hash() == preview.state_hash
    other.outer.load_snapshot(None)
    assert other.outer.state_hash() == base[1]
    other.outer.load_state_dict(outer.state_dict())
    assert other.outer.state_hash() == preview.state_hash


def test_overlapped_steps_keep_their_progress_across_a_commit(load):
    one, _ = trainers = load(), load()
    for seed, parts in enumerate(trainers):
        train_step(parts.backend, rollout(parts, seed)[1])
    own, others = (parts.outer.compress(parts.backend.master, 4) for parts in trainers)

    theta = values_of(one.outer.origin)
    one.outer.set_in_flight([each.local_copy for each in own])
    assert theta != values_of(one.outer.origin)
    one.backend.start_from(one.outer.origin)
    train_step(one.backend, rollout(one, 2)[1])

    def progress():
        master, origin = one.backend.master, one.outer.origin
        return added(master, negated(origin)) if isinstance(master, Counter) else master[:] - origin[:]

    before, sums = progress(), all_reduce(one.outer, [own, others], [4, 4])
    one.outer.apply(sums, [4, 4], one.backend.shift)
    assert values_of(one.outer.origin) == values_of(one.outer.theta) != theta
    assert len(before)
    torch.testing.assert_close(progress(), before, rtol=0, atol=2e-7)
