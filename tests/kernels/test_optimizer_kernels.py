"""The inner optimizer's kernels against their reference, and against AdamW in FP32."""

import pytest
import torch

from pulse_kernels.optimizer import (
    AdamStep,
    cpu,
    decode_moments,
    encode_moments,
    join_into,
    join_master,
    reference,
    split_into,
    split_master,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
UNIT = 1.17 / 127
DTYPES = torch.bfloat16, torch.float32


@pytest.fixture(params=["numba", "triton"])
def backend(request):
    """A backend, and its device."""
    if request.param == "numba":
        return cpu, "cpu"
    triton = pytest.importorskip("pulse_kernels.optimizer.gpu", exc_type=ModuleNotFoundError)
    return triton, "cuda" if torch.cuda.is_available() else "cpu"


def rule_at(step, rate):
    return AdamStep(1.0, 0.9, 0.95, rate / (1 - 0.9**step), (1 - 0.95**step) ** -0.5, 1e-8, UNIT)


def fresh_state(master):
    return [*split_master(master), *(torch.zeros(len(master), dtype=dtype) for dtype in (torch.int8, torch.uint8))]


def test_a_split_keeps_all_bits_but_the_last_of_one_value_and_rounds_as_the_hash_does():
    bits = torch.arange(0x3C000000 - (1 << 17), 0x3C000000 + (1 << 17), dtype=torch.int32)
    master = torch.cat([bits.view(torch.float32), -bits.view(torch.float32), torch.tensor([0.0, -0.0, 1e-40])])
    weights, low_bits = split_master(master)
    joined = join_master(weights, low_bits)
    assert torch.equal(weights, master.bfloat16()) and torch.equal(weights, joined.bfloat16())
    error = joined.view(torch.int32) - master.view(torch.int32)
    assert torch.equal(error, ((master.view(torch.int32) & 0x1FFFF) == 0x7FFF).int())


@pytest.mark.parametrize("root", [0.0, 3e-9, 1.3e-5, 0.77, 14.0])
def test_stored_moments_are_unbiased(root):
    roots = torch.full((100_000,), root)
    mean, found = decode_moments(*encode_moments(roots * -0.123, roots, UNIT, key=5), UNIT)
    assert (mean.mean(), found.mean()) == pytest.approx((root * -0.123, root), rel=1e-3)
    assert ((found - root).abs() <= (root + 4e-9) / 8).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_adam_step_agrees_with_the_reference(backend, dtype):
    (kernels, device), size = backend, 40_001
    scales = 10 ** torch.empty(size).uniform_(-11, 2) * (torch.rand(size) > 0.1)
    weights, low_bits = split_master(torch.randn(size) / 20)
    low_bits[::7] = 0x7FFF
    state = [weights.to(dtype), low_bits, *encode_moments(torch.randn(size) * scales / 3, scales, UNIT, key=0)]
    gradient, rule = (torch.randn(size) * scales).to(dtype), rule_at(3, 1e-4)._replace(gradient_scale=0.5)
    found = [tensor.to(device, copy=True) for tensor in state]
    kernels.adam_step(*found, gradient.to(device), rule, 2**31 - 1)
    reference.adam_step(*state, gradient, rule, 2**31 - 1)

    found = [tensor.cpu() for tensor in found]
    torch.testing.assert_close(join_master(*found[:2]), join_master(*state[:2]), rtol=3e-7, atol=1e-10)
    assert torch.equal(found[0], join_master(*found[:2]).bfloat16().to(dtype))
    for ours, theirs in zip(found[2:], state[2:], strict=True):
        assert (ours.int() - theirs).abs().max() <= 1 and (ours != theirs).sum() < size / 1000


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_agrees_with_the_reference_and_keeps_what_is_not_finite(backend, dtype):
    (kernels, device), total, part = backend, torch.randn(40_001).bfloat16(), torch.randn(40_001).to(dtype)
    part[:2] = torch.tensor([torch.inf, -torch.inf])
    part.view(torch.int16)[4 if dtype == torch.float32 else 2 :][:2] = -1  # the NaN that has all bits set
    found = total.to(device, copy=True)
    kernels.accumulate(found, part.to(device), 7, 0.5)
    reference.accumulate(total, part, 7, 0.5)
    torch.testing.assert_close(found.cpu(), total, rtol=0, atol=0, equal_nan=True)
    assert str(total[:3].tolist()) == "[inf, -inf, nan]"


def test_parts_far_below_a_bf16_step_add_up():
    total, plain = torch.ones(1000).bfloat16(), torch.ones(1000).bfloat16()
    part = torch.full_like(total, 2.0**-11)
    for key in range(2048):
        cpu.accumulate(total, part, key, 1.0)
        plain += part
    assert (plain.float().mean(), total.float().mean()) == pytest.approx((1, 2), abs=0.02)


def test_updates_far_below_a_bf16_step_add_up_over_thousands_of_steps_as_in_adamw():
    """A step moves a weight by under 1/2,000 of its BF16 step, and the gradients are mostly noise."""
    size, rate = 2000, 2e-7
    start = torch.empty(size).uniform_(0.07, 0.12).bfloat16().float()
    state, exact = fresh_state(start), torch.zeros(size)
    oracle = torch.optim.AdamW([exact], lr=rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
    scales, signal = 10 ** torch.empty(size).uniform_(-7, -1), torch.randn(size).sign() / 2
    for step in range(1, 5001):
        exact.grad = ((signal + torch.randn(size)) * scales).bfloat16().float()
        cpu.adam_step(*state, exact.grad.bfloat16(), rule_at(step, rate), step)
        oracle.step()
    moved = join_master(*state[:2]) - start
    assert (moved - exact).norm() / exact.norm() < 0.03
    assert (state[0] != start).float().mean() > 0.95


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_master_weights_are_split_and_joined_in_place_as_the_reference_does(dtype):
    upper_halves = torch.arange(0x7F7F, dtype=torch.int32) << 16
    master = torch.cat([(upper_halves | low).view(torch.float32) for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)])
    master = torch.cat([master, -master])
    weights, low_bits, joined = (torch.empty_like(master, dtype=each) for each in (dtype, torch.int16, torch.float32))
    split_into(master, weights, low_bits)
    join_into(joined, weights, low_bits)
    expected = reference.split_master(master)
    assert torch.equal(weights.bfloat16().view(torch.int16), expected[0].view(torch.int16))
    assert torch.equal(low_bits, expected[1])
    assert torch.equal(joined.view(torch.int32), reference.join_master(*expected).view(torch.int32))
    split_into(torch.full_like(master, -1, dtype=torch.int32).view(torch.float32), weights, low_bits)
    assert weights.isnan().all()
