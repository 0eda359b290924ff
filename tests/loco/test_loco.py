"""The mathematics of PULSELoCo."""

from collections import Counter

import pytest
import torch

from pulse_kernels import sparse_sum
from pulse_swarm import Replica, weights_hash
from pulse_swarm.loco import pulse_loco, shared_state
from pulse_swarm.loco.error_feedback import ErrorFeedback
from pulse_swarm.loco.rules import gate_rule, outer_rule
from pulse_swarm.loco.shards import BadShardError
from pulse_swarm.loco.shared_state import SharedState
from pulse_swarm.model.policy import Policy
from pulse_swarm.sync.tensors import InMemory
from pulse_swarm.train import grpo
from pulse_swarm.train.backend import train_step
from pulse_swarm.verify.sums import check_part
from support.groups import sampled_groups
from support.outer import all_reduce, outer_of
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


def contribute(feedback, shared, local=None):
    return list(feedback.compress(shared.theta, trained(shared.theta) if local is None else local))


def as_vector(shards, shared, settings):
    parts = [dense(entries, span.stop - span.start) for entries, span in zip(shards, shared.layout.shards, strict=True)]
    return torch.cat(parts).float() * (gate_rule(settings).quantum or 1)


def summed(contributions, shared):
    return [
        sparse_sum(parts, span.stop - span.start)
        for span, *parts in zip(shared.layout.shards, *contributions, strict=True)
    ]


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
    settings, shared = start(base, mode, local_momentum=True)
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
    sender, keeper = (outer_of(base, start(base, mode)[0]) for _ in range(2))
    local = trained(sender.theta)
    local_copies = [local_copy for _, local_copy in sender.compress(local, 8)]
    after_sending = sender.feedback.values.clone()
    keeper.accumulate(local)
    sender.theta.normal_()  # the run has moved on
    sender.add_back(local_copies, 1)
    assert torch.equal(sender.feedback.values, keeper.feedback.values)
    sender.add_back(local_copies, -1)
    assert torch.equal(sender.feedback.values, after_sending)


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
        shared.apply(summed(contributions, shared), [settings.swarm.inner_steps] * 3)
    assert moved.abs().max() > 1e-4
    torch.testing.assert_close((shared.theta - origin).double(), moved, rtol=0, atol=5e-8)
    torch.testing.assert_close(shared.momentum.double(), oracle.state[moved]["momentum_buffer"], rtol=0, atol=1e-10)


def test_local_momentum_is_the_same_outer_step_when_nothing_is_held_back(base):
    moved = []
    for is_local in (False, True):
        torch.manual_seed(1)
        settings, shared = start(base, "dense", local_momentum=is_local, inner_steps=16, critical_trainers=1.0)
        origin, feedbacks = (
            shared.theta.clone(),
            [with_fp32_momentum(ErrorFeedback(shared.layout, settings)) for _ in range(3)],
        )
        for _ in range(6):
            shared.apply(summed([contribute(feedback, shared) for feedback in feedbacks], shared), [16] * 3)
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
            for entries, span in zip(shards, shared.layout.shards, strict=True):
                check_part(entries, shared.theta[span], gate_rule(settings))
            shared.apply(shards, [2])
            lags[mode, is_local] += 1
    assert lags["packed", True] == lags["dense", False] < lags["packed", False] / 2


def test_one_trainer_by_default_follows_plain_adamw(tiny_model, tiny_weights):
    """The oracle is fed gradients at the weights that the trainer's forward pass sees: theta, rounded."""
    changes = {"inner_steps": 1, "learning_rate": 3e-5}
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
        shared.apply(summed([contribute(feedback, shared, backend.master)], shared), [1])

    assert (plain - origin).abs().median() > 3e-5
    assert (stepped - shared.theta).abs().max() > 1e-5, "the gate must have held something back"
    torch.testing.assert_close(shared.theta - feedback.values, stepped, rtol=1e-6, atol=2e-8)
    assert (stepped - plain).norm() / (plain - origin).norm() < 0.05, "Adam's moments have a byte each"


@pytest.mark.parametrize("local_momentum", [None, False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_preview_foretells_the_step_and_changes_nothing(base, mode, local_momentum, monkeypatch):
    monkeypatch.setattr(shared_state, "BLOCK_ELEMENTS", 256)
    outer, replica = outer_of(base, start(base, mode, local_momentum=local_momentum)[0]), Replica(cloned(base))
    assert outer.weights_hash() == weights_hash(base)
    for _ in range(3):
        sums = all_reduce(outer, [outer.compress(trained(outer.theta), 8)], [8])
        before = outer.weights_hash(), outer.state_hash(), outer.weights_at(0)[:]
        preview = outer.preview(sums, [8], before[0])
        assert (outer.weights_hash(), outer.state_hash()) == before[:2]
        outer.apply(sums, [8])
        replica.apply(preview.patch)
        assert (preview.weights_hash, preview.state_hash) == (outer.weights_hash(), outer.state_hash()) != before[:2]
        assert replica.hash == preview.weights_hash
        assert torch.equal(outer.weights_at(1)[:], before[2])
        assert preview.changed == (outer.weights_at(0)[:] != before[2]).sum()


def test_packed_sums_do_not_depend_on_order(base):
    outer = outer_of(base, start(base, "packed")[0])
    contributions = [outer.compress(trained(outer.theta), 8) for _ in range(4)]
    assert all_reduce(outer, contributions, [8] * 4) == all_reduce(outer, contributions[::-1], [8] * 4)


def test_a_round_codes_each_shard_once(base, monkeypatch):
    one, other = (outer_of(base, start(base, "packed")[0]) for _ in range(2))
    theirs, calls = other.compress(trained(other.theta), 8), Counter()
    for name in ("encode_shard", "decode_shard"):
        coder = getattr(pulse_loco, name)
        monkeypatch.setattr(pulse_loco, name, lambda *given, c=coder: calls.update([c.__name__]) or c(*given))
    sums = all_reduce(one, [one.compress(trained(one.theta), 8), theirs], [8, 8])
    assert calls == {"encode_shard": 3 + 3, "decode_shard": 3}, "its own parts and the sums; the other's parts"
    for outer, decodes in ((one, 0), (other, 3)):
        calls.clear()
        for shard, total in enumerate(sums):
            outer.check_sum(shard, total, [8, 8], [])
        outer.preview(sums, [8, 8], outer.weights_hash())
        outer.apply(sums, [8, 8])
        assert calls.total() == decodes


def test_a_bit_that_flips_in_a_decoded_shard_does_not_reach_a_commit(base):
    one, other = (outer_of(base, start(base, "packed")[0]) for _ in range(2))
    sums = [each.shard for each in one.compress(trained(one.theta), 8)]
    one._decoded.get(0, sums[0]).values[0] ^= 4
    assert one.preview(sums, [8], one.weights_hash()) == other.preview(sums, [8], one.weights_hash())


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_trainer_that_overlaps_goes_on_from_the_very_weights_of_its_commit(base, mode):
    outer = outer_of(base, start(base, mode)[0])
    sent = outer.compress(trained(outer.theta), 8)
    outer.set_in_flight([each.local_copy for each in sent])
    origin, shifts = torch.cat([outer.origin[:1500], outer.origin[1500:]]), []
    outer.apply([each.shard for each in sent], [8], lambda _start, _stop, distances: shifts.append(distances))
    assert torch.equal(origin, outer.theta)
    assert torch.equal(torch.cat(shifts), torch.zeros_like(origin))


def test_the_honest_bound_follows_the_steps_that_a_trainer_signs_for(base):
    outer = outer_of(base, start(base, "packed")[0])
    sent = outer.compress(outer.theta - 80 * LEARNING_RATE, 80)
    assert outer.feedback.values.abs().max() < 80 * LEARNING_RATE / 2, "only what is invisible stays"
    outer.reduce(0, [sent[0].shard] * 2, [80, 80])
    with pytest.raises(BadShardError, match="beyond") as refusal:
        outer.reduce(0, [sent[0].shard] * 2, [80, 8])
    assert refusal.value.position == 1


@pytest.mark.parametrize(
    ("steps", "averaged", "by_default"),
    [
        ([2], 1, 1),
        ([2, 3], 1, 1),
        ([80], 1, 1),
        ([8, 4], 1.5, 1 + 0.5 / 16),
        ([80, 8, 8], 1.2, 1 + 0.2 / 16),
        ([8] * 8, 8, 1 + 7 / 16),
        ([8] * 161, 161, 11),
    ],
)
def test_the_sum_is_divided_only_for_steps_that_were_taken_side_by_side(steps, averaged, by_default):
    for changes, divisor in (({"local_momentum": False}, averaged), ({}, by_default)):
        assert outer_rule(settings_with(exchange="exact", **changes), steps).scale == pytest.approx(1 / divisor)


def test_stale_steps_bring_the_sum_nearer_to_the_mean_and_never_past_it():
    default, paper = (settings_with(exchange="exact", local_momentum=each) for each in (None, False))
    divisors = [1 / outer_rule(default, [8] * 8, stale).scale for stale in (0, 32, 64)]
    assert divisors == pytest.approx([1 + 7 / 16, 1 + 7 / 6.4, 1 + 7 / 4])
    assert (outer_rule(paper, [8] * 8, 64).scale, outer_rule(default, [8], 8).scale) == (1 / 8, 1)


@pytest.mark.parametrize(("rate", "quantum"), [(1e-6, 2.0**-20), (2e-5, 2.0**-16), (2.0**-10, 2.0**-10)])
def test_the_quantum_is_the_power_of_two_at_or_below_the_learning_rate(rate, quantum):
    for local_momentum, gain in ((None, 1), (False, 1), (True, 7 / 1.001)):
        assert gate_rule(settings_with(learning_rate=rate / gain, local_momentum=local_momentum)).quantum == quantum
