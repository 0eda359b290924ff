"""Audits on the tiny model. `make audits` measures them on a real one."""

import random
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch

import pulse_kernels
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.inference.builtin import sample
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.policy import Policy
from pulse_swarm.protocol.sampling import Completion
from pulse_swarm.sync.tensors import InMemory
from pulse_swarm.train.backend import train_step
from pulse_swarm.verify.audit_policy import AUDIT_GAPS, BARRED_SECONDS, PROBATION_GROUPS, AuditPolicy
from pulse_swarm.verify.replay import jittered, replay
from pulse_swarm.verify.rollouts import AuditPlan, AuditVerdict, RemoteGroup, audit, problem_with_form
from simulator.clock import PROCESS
from simulator.toys import COMPLETION, ToyEngine
from simulator.world import World
from support import cheats
from support.architectures import MIXTURES, random_model
from support.groups import job, jobs_of, plan_for, worst_severity
from support.policies import backend_of, flatten, load
from support.runs import settings_with

CPU = torch.device("cpu")


@pytest.fixture
def weights(tiny_weights):
    """Sharper than the tiny model starts out, as a trained one is."""
    return {name: weight * (4 if weight.dim() == 2 else 1) for name, weight in tiny_weights.items()}


def policy_with(weights, folder, **options):
    policy = Policy(folder, CPU, **{"trainable": False, **options})
    load(policy, weights)
    return policy


def backend_at(weights, folder, learning_rate=1e-6):
    return backend_of(Policy(folder, CPU, trainable=True), GrpoSettings(learning_rate=learning_rate), weights)


def step(backend, weights, request, completions, drawn):
    plan = plan_for(request, ["drawn" if number in drawn else "screened" for number in range(len(request.prompts))])
    return train_step(backend, cheats.groups_of(request, completions), plan, lambda _: flatten(weights))


CHEATS = {
    "another model": (cheats.other_weights(0.2), "log-probs"),
    "far weights": (cheats.other_weights(0.03), "log-probs"),
    "invented log-probs": (cheats.shifted_logprobs(0.5), "log-probs"),
    "one chosen text": (cheats.one_chosen_text(lambda prompt, honest: (1, 2, 3, 10)), "seeded draw"),
    "greedy text": (cheats.at_temperature(0.01), "seeded draw"),
    "another seed": (cheats.another_seed, "seeded draw"),
}
SUBTLE_CHEATS = "invented log-probs", "one chosen text"
LONGER_PROMPTS = [tuple(range(first, first + 9)) for first in range(10, 310, 50)]


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.5])
def test_a_bf16_sampler_passes_however_far_the_trainer_has_moved_on(weights, tiny_model, temperature):
    sampler, backend = policy_with(weights, tiny_model, bf16=True), backend_at(weights, tiny_model, 3e-3)
    for seed in range(12):
        request = job(seed=seed, temperature=temperature, samples_per_prompt=2 + seed)
        result = step(backend, weights, request, completions := sample(sampler, request), drawn=range(3))
        assert result.verdict == AuditVerdict(frozenset(range(3)))
    assert (
        max(result.loss.screened.values())
        > 1
        > worst_severity(policy_with(weights, tiny_model), request, completions)
        > 0
    )


@pytest.mark.parametrize("drawn", [range(3), ()], ids=["audit", "screen"])
@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_caught_before_the_optimiser_steps(weights, tiny_model, name, drawn):
    (cheat, reason), backend = CHEATS[name], backend_at(weights, tiny_model)
    before, completions = backend.master[:], cheat(policy_with(weights, tiny_model), job())
    assert reason in step(backend, weights, job(), completions, drawn).verdict.fault.reason
    assert torch.equal(backend.master[:], before)
    assert (backend.adam.steps, backend.gradients.totals) == (0, {})


@pytest.mark.parametrize("tier", ["probation", "drawn", "screened"])
def test_in_a_batch_of_many_samplers_each_group_is_judged_at_its_own_weights_and_seed(weights, tiny_model, tier):
    history = [weights, {name: weight + torch.randn_like(weight) / 20 for name, weight in weights.items()}]
    jobs = [job(prompts=[(n + 1, 2)], seed=n, first_sample=6 * n) for n in range(4)]
    remote = {n: RemoteGroup(f"peer {n}", jobs[n], n % 2, tier) for n in (1, 2, 3)}  # the trainer sampled the first

    def verdict_on(sampled_at):
        policies = (policy_with(history[staleness], tiny_model) for staleness in sampled_at)
        groups = [cheats.groups_of(each, sample(p, each))[0] for each, p in zip(jobs, policies, strict=True)]
        return train_step(
            backend_at(weights, tiny_model), groups, AuditPlan(remote), lambda ago: flatten(history[ago])
        ).verdict

    assert verdict_on([1, 1, 0, 1]) == AuditVerdict(frozenset({1, 3} if tier == "screened" else remote))
    assert verdict_on([0, 1, 1, 1]).fault.group == 2


@pytest.fixture(scope="module", params=[pytest.param(k, marks=[pytest.mark.slow] * (k != "gpt_oss")) for k in MIXTURES])
def mixture(request, tmp_path_factory):
    random_model(request.param, MIXTURES[request.param]).save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    return folder


def fault_in(auditor, request, completions):
    replays = replay(auditor, jobs_of(request), dict(enumerate(cheats.groups_of(request, completions))))
    return audit(((number, each.finding(request.temperature)) for number, each in replays), 1.0).fault


def test_a_mixture_of_experts_passes_though_bf16_routes_it_otherwise(mixture, monkeypatch):
    """Which ties flip depends on the processor, so jobs are audited until one has needed its jittered replays."""
    sampler = Policy(mixture, CPU, trainable=False, bf16=True)
    exact, mixed = (Policy(mixture, CPU, trainable=True, bf16=bf16) for bf16 in (False, True))
    monkeypatch.setattr("pulse_swarm.verify.replay.jittered", jitter := Mock(wraps=jittered))
    for seed in range(30):
        completions = sample(sampler, request := job(prompts=LONGER_PROMPTS, max_tokens=12, seed=seed))
        assert [fault_in(auditor, request, completions) for auditor in (exact, mixed)] == [None, None]
        if jitter.called:
            break
    assert jitter.called


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in SUBTLE_CHEATS)) for n in CHEATS])
def test_a_cheat_is_caught_on_a_mixture_of_experts(mixture, name):
    request, auditor = job(prompts=LONGER_PROMPTS[:1]), Policy(mixture, CPU, trainable=False)
    completions = CHEATS[name][0](Policy(mixture, CPU, trainable=False), request)
    assert CHEATS[name][1] in fault_in(auditor, request, completions).reason


def test_a_dense_model_gets_no_jittered_replay(weights, tiny_model):
    auditor, passes = policy_with(weights, tiny_model), []
    assert not fault_in(auditor, job(), honest := sample(auditor, job()))
    false = cheats.shifted_logprobs(0.5)(auditor, job())
    auditor.model.register_forward_hook(lambda *_: passes.append(None))
    assert not fault_in(auditor, job(), honest)
    for_honest = len(passes)
    assert fault_in(auditor, job(), false)
    assert len(passes) == 2 * for_honest


def test_an_audit_leaves_the_step_as_it_would_have_been(weights, tiny_model):
    audited, plain = (backend_at(weights, tiny_model, 1e-3) for _ in range(2))
    for seed, drawn in enumerate([[0], range(3), [1], ()]):
        completions = sample(policy_with(weights, tiny_model), request := job(seed=seed))
        step(audited, weights, request, completions, drawn)
        train_step(plain, cheats.groups_of(request, completions))
    assert torch.equal(audited.master[:], plain.master[:])


def test_a_trainer_has_the_exact_weights_of_the_rounds_that_samples_may_be_from(tiny_weights):
    shared, held = SharedState(InMemory(tiny_weights), settings_with(max_staleness=2, exchange="exact", shards=3)), []
    for _ in range(4):
        held.insert(0, shared.theta.bfloat16())
        spans = [shared.theta[span] for span in shared.layout.shards]
        sums = [pulse_kernels.Sparse(torch.arange(0, len(s), 9), torch.randn_like(s[::9]) / 100) for s in spans]
        shared.apply(sums, [8])
    assert shared.rounds_kept == 2
    assert [torch.equal(shared.weights_at(ago)[:], held[0]) for ago in range(3)] == [False, True, False]
    assert torch.equal(shared.weights_at(2)[1234:56789], held[1][1234:56789])


@pytest.mark.parametrize(
    ("tokens", "log_prob", "reason"),
    [
        ([1, 2, 3, 10], -1, "too many tokens"),
        ([1, 2], -1, "first stop token"),
        ([10, 2, 10], -1, "first stop token"),
        ([1, 10], -1e300, "no draw can give"),
    ],
)
def test_completions_of_the_wrong_form(tokens, log_prob, reason):
    request, fine = job(prompts=[[1]], samples_per_prompt=2, max_tokens=3), Completion(tokens=[10], logprobs=[-1])
    completions = [fine, Completion(tokens=tokens, logprobs=[log_prob] * len(tokens))]
    assert reason in problem_with_form(request, completions, frozenset([10]))
    assert "number of completions" in problem_with_form(request, [fine], frozenset([10]))


@pytest.mark.parametrize("size", [1, 4, 16])
def test_all_of_a_newcomers_work_is_audited_and_then_one_group_in_every_ten(size):
    audit_policy, audited = AuditPolicy(1.0, random.Random(size)), []
    for first in range(0, 2000, size):
        plan = plan_for(job(prompts=[[1]] * size), [audit_policy.draw_tier("peer") for _ in range(size)])
        audited += [first + number for number in plan.on_probation + plan.due({})]
        audit_policy.passed(plan, {}, AuditVerdict())
    probation = max(size, PROBATION_GROUPS)
    assert audited[:probation] == list(range(probation))
    assert {b - a for a, b in pairwise(audited[probation:])} == set(range(AUDIT_GAPS[0], AUDIT_GAPS[1] + 1))

    audit_policy.caught("peer", now=0)
    assert (audit_policy.is_barred("peer", 1), audit_policy.is_barred("peer", BARRED_SECONDS)) == (True, False)
    for name in ("peer", "a new identity"):
        assert audit_policy.draw_tier(name) == "probation"


@pytest.mark.parametrize(("trick", "helped"), [("cheat", 1), ("cheat", 0), ("hang", 1), ("dawdle and fail", 1)])
def test_a_stream_of_new_identities_gets_nothing_in_and_cannot_hold_a_trainer_up(trick, helped, monkeypatch):
    with World() as world:
        world.start(world.bootstrap)
        (trainer,), honest = world.add("trainer"), world.add("rollout", helped)
        world.reach(8)
        began, false = world.now, COMPLETION.model_copy(update={"logprobs": (-2.0,)})

        def complete(_self, _job):
            return false if PROCESS.get().peer_id in world.suspects else COMPLETION

        def newcomer():
            (host,) = world.add("rollout")
            world.suspects.add(host.peer_id)
            if trick != "cheat":
                world.after(2, setattr, host, "slowness", 1e6)
            world.after(9 if trick == "dawdle and fail" else 60, world.kill, host)

        monkeypatch.setattr(ToyEngine, "complete", complete)
        for second in range(0, 300, 2):
            world.after(second, newcomer)
        world.run_for(300)
        steps = world.story_of(trainer, "step")
        assert {peer for step in steps for peer in step["samplers"]} <= {host.peer_id for host in (trainer, *honest)}
        # At worst each step has a failed audit before it, which here costs as much as a step.
        assert trainer.head.round - 8 > (0.5 if trick == "cheat" else 0.9) * 300 / (began / 8)
