"""The backend of one device: its master weights, its optimizer, and where it keeps them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

from pulse_swarm.config.learning_rate import scheduled_share
from pulse_swarm.config.resources import LEANEST
from pulse_swarm.config.settings import GrpoSettings
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync import spans
from pulse_swarm.train.backend import train_step
from support.architectures import CONFIGS, MIXTURES, random_model
from support.groups import job, plan_for, sampled_groups
from support.policies import backend_of, flatten, gradient_in, set_gradient, tensors_in
from support.runs import settings_with

CPU = torch.device("cpu")
SETTINGS = GrpoSettings(temperature=0.6, learning_rate=1e-4)


@pytest.fixture(autouse=True)
def short_spans(monkeypatch):
    monkeypatch.setattr(spans, "SPAN_ELEMENTS", 5000)


@pytest.fixture
def backend(policy):
    return backend_of(policy, SETTINGS)


def test_the_forward_pass_sees_rounded_master_weights(backend):
    train_step(backend, sampled_groups(backend.policy, temperature=0.6))
    master = backend.master[:]
    assert not torch.equal(master.bfloat16().float(), master)
    assert torch.equal(flatten(backend.policy.model.state_dict()), master.bfloat16().float())


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text", "gpt2", "llama"])
def test_spans_follow_the_checkpoint_however_the_model_holds_its_tensors(kind, tmp_path, monkeypatch):
    if kind == "llama":  # as if it were stored transposed, which some families are
        stored = [WeightConverter("mlp.down.weight", "mlp.down_proj.weight", [Transpose(0, 1)])]
        monkeypatch.setattr(conversion_mapping, "_checkpoint_conversion_mapping_cache", {kind: stored, "legacy": []})
    random_model(kind, (MIXTURES | CONFIGS)[kind]).save_pretrained(tmp_path)
    backend = backend_of(Policy(tmp_path, CPU, trainable=True, bf16=True), SETTINGS)
    assert torch.equal(backend.master[:], flatten(load_file(tmp_path / "model.safetensors")))
    backend.start_from(theta := torch.randn(len(backend.master)).view(torch.int32).bitwise_and(-2).view(torch.float32))
    assert torch.equal(backend.master[3:-5], theta[3:-5])
    assert torch.equal(flatten(tensors_in(backend.policy.weights)), theta.bfloat16().float())
    for share in (0.01, 1.0):
        with backend.master_weights.replaced_by(other := (theta + (torch.rand_like(theta) < share)).bfloat16()):
            assert torch.equal(flatten(tensors_in(backend.policy.weights)), other.float())
        assert torch.equal(backend.master[:], theta)


def test_no_signal_or_an_overflow_moves_nothing(backend):
    before = backend.master[:]
    train_step(backend, [replace(group, rewards=(0.0,) * 6) for group in sampled_groups(backend.policy)])
    set_gradient(backend, torch.inf)
    assert backend.optimizer_step().grad_norm == torch.inf
    assert torch.equal(backend.master[:], before)


@pytest.mark.parametrize("warmup", [{"warmup_steps": 4}, {"warmup_ratio": 0.1}, {}])
@pytest.mark.parametrize("kind", ["constant_with_warmup", "linear", "cosine", "cosine_with_min_lr"])
def test_the_schedule_is_that_of_transformers_but_for_its_idle_first_step(kind, warmup):
    from transformers import get_scheduler

    floor, steps = {"min_lr_rate": 0.1} if "min" in kind else {}, 4 * len(warmup)
    settings = settings_with(rounds=5, lr_scheduler_type=kind.removesuffix("_with_min_lr"), **warmup, **floor)
    (theirs,) = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], 1.0), steps, 40, floor).lr_lambdas
    expected = [theirs(done + (done < steps)) for done in range(40)]
    assert [scheduled_share(settings, done + 1) for done in range(40)] == pytest.approx(expected)


@pytest.mark.parametrize(("schedule", "epsilon", "moved"), [(0.25, 1e-8, 0.25e-3), (1.0, 1e-4, 0.5e-3)])
def test_a_step_follows_its_schedule_and_adam_epsilon(backend, schedule, epsilon, moved):
    backend.configure(GrpoSettings(learning_rate=1e-3, adam_epsilon=epsilon))
    backend.start_from(torch.zeros(len(backend.master)))
    set_gradient(backend, 1e-4)
    assert backend.optimizer_step(schedule).grad_norm == pytest.approx(1e-4 * len(backend.master) ** 0.5, rel=1e-3)
    assert -backend.master[:].mean().item() == pytest.approx(moved, rel=1e-2)


@pytest.mark.parametrize(
    ("rewards", "anneal_below", "share_of_the_rate"),
    [
        ([(0, 1, 1, 1, 1, 1)] + 9 * [6 * (1,)], 0.05, 1 / 3),
        ([(0, 1, 1, 1, 1, 1)] + 9 * [6 * (1,)], 0.0, 1),
        ([(0, 0, 0, 1, 1, 1)] + 9 * [6 * (1,)], 0.05, 1),
        ([(0, 1, 1, 1, 1, 1)] + 4 * [6 * (1,)] + 5 * [6 * (0,)], 0.05, 2 / 3),  # some prompts are never solved
        ([(1, 0, 0, 0, 0, 0)] + 29 * [6 * (0,)], 0.05, 1),  # a hard task
        ([(0, 1, 1, 1, 1, 1)] + 4 * [(1, 1, 1, 1, 1, 1 - 1e-9)] + [6 * (torch.nan,)], 0.05, 2 / 3),
    ],
)
def test_the_rate_falls_only_as_the_task_is_solved(policy, rewards, anneal_below, share_of_the_rate):
    backend = backend_of(policy, GrpoSettings(learning_rate=1e-3, anneal_below=anneal_below))
    before, group = backend.master[:], sampled_groups(policy)[0]
    train_step(backend, [replace(group, rewards=each) for each in rewards])
    assert (backend.master[:] - before).abs().max().item() == pytest.approx(share_of_the_rate * 1e-3, rel=1e-2)


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.9, 0.999), (0.9, 0.5), (0.0, 0.0)])
def test_steps_follow_adamw_with_clipping_at_any_betas(policy, betas):
    backend = backend_of(policy, GrpoSettings(learning_rate=1e-5, adam_beta1=betas[0], adam_beta2=betas[1]))
    start, exact = backend.master[:], torch.zeros(len(backend.master))
    oracle = torch.optim.AdamW([exact], 1e-5, betas, weight_decay=0)
    for step in range(30):
        weights = backend.parameters.weights()
        backend.gradients.totals = {n: (torch.randn_like(w) + 1) * 10 ** -(step % 4) for n, w in enumerate(weights)}
        exact.grad = gradient_in(backend)
        torch.nn.utils.clip_grad_norm_([exact], 1.0)
        oracle.step()
        backend.optimizer_step()
    assert (backend.master[:] - start - exact).norm() / exact.norm() < 0.1


def test_restored_adam_state_gives_the_same_next_step(backend):
    groups = sampled_groups(backend.policy, temperature=0.6)
    train_step(backend, groups)
    resumed, theta, reached = backend_of(backend.policy, SETTINGS), backend.master[:], []
    assert resumed.load_state_dict(backend.state_dict()) == []
    for each in (backend, resumed):
        each.start_from(theta)
        train_step(each, groups)
        reached.append(each.master[:])
    assert torch.equal(*reached)


def test_a_nan_in_the_fp32_adam_state_of_an_old_checkpoint_is_reset_and_reported(backend, tiny_weights):
    name, weight = next(iter(tiny_weights.items()))
    saved = {f"adam/{state}/{name}": torch.ones(weight.numel()) for state in ("exp_avg", "exp_avg_sq")}
    saved[f"adam/step/{name}"] = torch.tensor([7.0])
    assert (backend.load_state_dict(saved), backend.adam.steps) == ([], 7)
    saved[f"adam/exp_avg/{name}"][5] = torch.nan
    assert (backend.load_state_dict(saved), backend.adam.steps) == (["the Adam state"], 0)
    assert not backend.state_dict()["adam/roots"][:].any()


@pytest.mark.parametrize("bf16", [False, True])
def test_offloading_and_checkpointing_change_no_bit(tiny_model, bf16):
    reached = []
    for options in ({}, {"placement": LEANEST}):
        policy = Policy(tiny_model, CPU, trainable=True, bf16=bf16)
        policy.limits.tokens, policy.limits.checkpointing = 30, bool(options)
        backend = backend_of(policy, SETTINGS, **options)
        for seed in range(2):
            train_step(backend, sampled_groups(policy, seed=seed))
        reached.append(backend.master[:])
    assert torch.equal(*reached)


def test_bf16_gradients_of_many_micro_batches_add_up(tiny_model):
    backend = backend_of(Policy(tiny_model, CPU, trainable=True, bf16=True), SETTINGS)
    weight = backend.policy.model.lm_head.weight
    with backend.gradients.collecting():
        for _ in range(1000):
            weight.sum().backward()
    (total,) = backend.gradients.totals.values()
    assert total.float().mean() == pytest.approx(1000, rel=0.01), "rounding to the nearest would stop at 256"


@pytest.mark.parametrize("share", [0.01, 1.0])
def test_an_audit_gives_the_master_weights_back_even_if_it_is_cut_short(backend, share):
    train_step(backend, groups := sampled_groups(backend.policy))
    master, seen = backend.master[:], []
    other = (master + (torch.rand_like(master) < share)).bfloat16()

    def stop(*_):
        seen.append(flatten(backend.policy.model.state_dict()))
        raise KeyboardInterrupt

    with backend.policy.model.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        backend.replay(plan_for(job(), ["drawn"]), {0: groups[0]}, other)
    assert torch.equal(seen[0], other.float()) and torch.equal(backend.master[:], master)


def test_a_suspect_weight_that_no_step_can_have_reached_is_reset_and_the_others_are_kept(backend):
    theta = backend.master[:]
    train_step(backend, sampled_groups(backend.policy))
    expected = backend.master[:]
    assert backend.repair(theta, is_suspect=True) == []
    backend.policy.model.lm_head.weight.data[0, 0], expected[0] = 1e9, theta[0]
    assert (backend.repair(theta), backend.repair(theta, is_suspect=True)) == ([], ["the master weights"])
    assert torch.equal(backend.master[:], expected)
