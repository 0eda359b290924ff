"""The mathematics of PULSELoCo."""

import pytest
import torch

from pulse_swarm import Replica, weights_hash
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.rules import gate_rule, outer_rule
from pulse_swarm.loco.shards import decode_shard, sum_shards
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.tensors import InMemory
from pulse_swarm.train import grpo
from pulse_swarm.train.backend import train_step
from pulse_swarm.verify.sums import check_part
from support.groups import sampled_groups
from support.policies import backend_of, flatten, load, take_gradients, tensors_in
from support.runs import settings_with
from support.tensors import cloned, dense

MODES = ["packed", "exact", "dense"]
LEARNING_RATE = 1e-5


@pytest.fixture
def base():
    return {"b": (torch.randn(40, 50) * 0.05).bfloat16(), "a": (torch.randn(1001) * 0.05).bfloat16()}


def start(base, mode, **changes):
    settings = settings_with(**{"exchange": mode, "learning_rate": LEARNING_RATE, "shards": 3, **changes})
    return settings, SharedState(InMemory(base), settings)


def trained(theta):
    return theta - torch.randn_like(theta) * 2 * LEARNING_RATE


def thetas(shared):
    return [shared.theta[span] for span in shared.layout.shards]


def contribute(feedback, shared, local=None):
    return [shard for shard, _ in feedback.compress(shared.theta, trained(shared.theta) if local is None else local)]


def as_vector(shards, shared, settings):
    mode = settings.swarm.exchange
    parts = [dense(decode_shard(data, t, mode), len(t)) for data, t in zip(shards, thetas(shared), strict=True)]
    return torch.cat(parts).float() * (gate_rule(settings).quantum or 1)


def all_reduce(contributions, shared, mode):
    return [sum_shards([c[shard] for c in contributions], theta, mode) for shard, theta in enumerate(thetas(shared))]


@pytest.mark.parametrize("mode", MODES)
def test_sent_plus_error_buffer_is_what_went_in(base, mode):
    settings, shared = start(base, mode, local_momentum=False)
    feedback = ErrorFeedback(shared.layout, settings)
    for _ in range(5):
        local = trained(shared.theta)
        went_in = (shared.theta - local) + feedback.values
        sent = as_vector(contribute(feedback, shared, local), shared, settings)
        assert torch.equal(sent + feedback.values, went_in)
        share_sent = (sent != 0).float().mean()
        assert share_sent > 0.99 if mode == "dense" else 0.02 < share_sent < 0.5


def with_fp32_momentum(feedback):
    """The same rule without the rounding of its momentum, so that an oracle can be held to FP32's precision."""
    feedback.momentum = feedback.momentum.float()
    return feedback


@pytest.mark.parametrize("beta", [0.9, 0.999])
def test_local_momentum_in_bf16_follows_fp32_and_decays_however_slowly(base, beta):
    settings, shared = start(base, "dense", outer_momentum=beta)
    rounded, exact = ErrorFeedback(shared.layout, settings), with_fp32_momentum(ErrorFeedback(shared.layout, settings))
    for local in (*(trained(shared.theta) for _ in range(5)), *[shared.theta] * 300):
        for feedback in (rounded, exact):
            feedback.accumulate(shared.theta, local)
    assert (rounded.values - exact.values).norm() / exact.values.norm() < (0.01 if beta == 0.9 else 0.03)


@pytest.mark.parametrize("mode", MODES)
def test_with_local_momentum_sent_plus_error_buffer_is_the_nesterov_steps(base, mode):
    settings, shared = start(base, mode)
    feedback, sent = with_fp32_momentum(ErrorFeedback(shared.layout, settings)), 0
    moved = torch.zeros_like(shared.theta, dtype=torch.float64)
    oracle = torch.optim.SGD([moved], lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(5):
        local = trained(shared.theta)
        moved.grad = (shared.theta - local).double()
        oracle.step()
        sent += as_vector(contribute(feedback, shared, local), shared, settings).double()
    torch.testing.assert_close(sent + feedback.values, -moved, rtol=0, atol=5e-8)


@pytest.mark.parametrize("mode", MODES)
def test_a_contribution_taken_back_is_as_if_never_sent(base, mode):
    settings, shared = start(base, mode)
    sender, keeper = ErrorFeedback(shared.layout, settings), ErrorFeedback(shared.layout, settings)
    local = trained(shared.theta)
    local_copies = [local_copy for _, local_copy in sender.compress(shared.theta, local)]
    after_sending = sender.values.clone()
    keeper.accumulate(shared.theta, local)
    shared.theta.normal_()  # the run has moved on
    sender.add_back(local_copies, 1)
    assert torch.equal(sender.values, keeper.values)
    sender.add_back(local_copies, -1)
    assert torch.equal(sender.values, after_sending)


@pytest.mark.parametrize("mode", MODES)
def test_the_outer_step_is_nesterov_sgd_on_the_mean(base, mode):
    settings, shared = start(base, mode, local_momentum=False)
    feedbacks = [ErrorFeedback(shared.layout, settings) for _ in range(3)]
    origin, moved = shared.theta.clone(), torch.zeros_like(shared.theta, dtype=torch.float64)
    oracle = torch.optim.SGD([moved], lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(6):
        contributions = [contribute(feedback, shared) for feedback in feedbacks]
        moved.grad = torch.stack([as_vector(shards, shared, settings) for shards in contributions]).double().mean(0)
        oracle.step()
        shared.apply(all_reduce(contributions, shared, mode), 3 * settings.swarm.inner_steps)
    assert moved.abs().max() > 1e-4
    torch.testing.assert_close((shared.theta - origin).double(), moved, rtol=0, atol=5e-8)
    torch.testing.assert_close(shared.momentum.double(), oracle.state[moved]["momentum_buffer"], rtol=0, atol=1e-10)


def test_local_momentum_is_the_same_outer_step_when_nothing_is_held_back(base):
    moved = []
    for is_local in (False, True):
        torch.manual_seed(1)
        settings, shared = start(base, "dense", local_momentum=is_local, inner_steps=16)
        origin, feedbacks = (
            shared.theta.clone(),
            [with_fp32_momentum(ErrorFeedback(shared.layout, settings)) for _ in range(3)],
        )
        for _ in range(6):
            shared.apply(all_reduce([contribute(feedback, shared) for feedback in feedbacks], shared, "dense"), 3 * 16)
        moved.append(shared.theta - origin)
    assert moved[0].abs().max() > 1e-4
    torch.testing.assert_close(*moved, rtol=0, atol=2e-7)


def test_local_momentum_reaches_large_weights_sooner_and_stays_within_the_honest_bound():
    base, lags = {"w": torch.linspace(0.07, 0.12, 3000).bfloat16()}, {}
    for mode, is_local in [("dense", False), ("packed", False), ("packed", True)]:
        settings, shared = start(base, mode, local_momentum=is_local, inner_steps=2)
        feedback, lags[mode, is_local] = ErrorFeedback(shared.layout, settings), 0
        while torch.equal(shared.weights_at(0)[:], base["w"]):
            shards = contribute(feedback, shared, shared.theta - 2 * LEARNING_RATE)
            for data, theta in zip(shards, thetas(shared), strict=True):
                check_part(decode_shard(data, theta, mode), theta, gate_rule(settings))
            shared.apply(shards, 2)
            lags[mode, is_local] += 1
    assert lags["packed", True] == lags["dense", False] < lags["packed", False] / 2


def test_one_trainer_without_outer_momentum_follows_plain_adamw(tiny_model, tiny_weights):
    """The oracle is fed gradients at the weights that the trainer's forward pass sees: theta, rounded."""
    changes = {"inner_steps": 1, "outer_learning_rate": 1.0, "outer_momentum": 0.0, "learning_rate": 3e-5}
    settings, shared = start(tiny_weights, "exact", **changes)
    feedback = ErrorFeedback(shared.layout, settings)
    policy, twin = (Policy(tiny_model, torch.device("cpu"), trainable=True) for _ in range(2))
    backend = backend_of(policy, settings.grpo)
    origin, plain, stepped = (shared.theta.clone() for _ in range(3))
    oracle = torch.optim.AdamW([plain], lr=3e-5, betas=(0.9, 0.95), weight_decay=0)

    for step in range(12):
        backend.start_from(shared.theta)
        groups = sampled_groups(policy, seed=step)
        load(twin, tensors_in(shared.weights()))
        grpo.backward(twin, groups, settings.grpo)
        plain.grad = flatten(take_gradients(twin))
        torch.nn.utils.clip_grad_norm_([plain], 1.0)
        oracle.step()

        train_step(backend, groups)
        stepped += backend.master[:] - shared.theta
        shared.apply(all_reduce([contribute(feedback, shared, backend.master)], shared, "exact"), 1)

    assert (plain - origin).abs().median() > 3e-5
    assert (stepped - shared.theta).abs().max() > 1e-5, "the gate must have held something back"
    torch.testing.assert_close(shared.theta - feedback.values, stepped, rtol=1e-6, atol=2e-8)
    assert (stepped - plain).norm() / (plain - origin).norm() < 0.05, "Adam's moments have a byte each"


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_preview_foretells_the_step_and_changes_nothing(base, mode, is_local):
    settings, shared = start(base, mode, local_momentum=is_local)
    replica, feedback = Replica(cloned(base)), ErrorFeedback(shared.layout, settings)
    assert shared.weights_hash() == weights_hash(base)
    for _ in range(3):
        sums = all_reduce([contribute(feedback, shared)], shared, mode)
        before = shared.weights_hash(), shared.state_hash()
        preview = shared.preview(sums, 8, before[0])
        assert (shared.weights_hash(), shared.state_hash()) == before
        shared.apply(sums, 8)
        replica.apply(preview.patch)
        assert (preview.weights_hash, preview.state_hash) == (shared.weights_hash(), shared.state_hash()) != before
        assert replica.hash == preview.weights_hash


def test_packed_sums_do_not_depend_on_order(base):
    settings, shared = start(base, "packed")
    contributions = [contribute(ErrorFeedback(shared.layout, settings), shared) for _ in range(4)]
    assert all_reduce(contributions, shared, "packed") == all_reduce(contributions[::-1], shared, "packed")


def test_the_mean_counts_steps_not_trainers():
    settings = settings_with(exchange="exact", inner_steps=8)
    assert [outer_rule(settings, steps).scale for steps in (2, 8, 12, 16)] == [1, 1, 1 / 1.5, 0.5]


@pytest.mark.parametrize(("rate", "quantum"), [(1e-6, 2.0**-20), (2e-5, 2.0**-16), (2.0**-10, 2.0**-10)])
def test_the_quantum_is_the_power_of_two_at_or_below_the_learning_rate(rate, quantum):
    assert gate_rule(settings_with(learning_rate=rate, local_momentum=False)).quantum == quantum
    assert gate_rule(settings_with(learning_rate=rate / 7 * 1.001)).quantum == quantum  # local momentum's gain is 7
