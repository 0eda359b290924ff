"""Each Numba kernel against its PyTorch reference, bit for bit."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import pulse_kernels
from pulse_kernels import Gate, Nesterov, Sparse, cpu, reference
from pulse_kernels.loops import TILE
from pulse_kernels.types import FLUSH_BELOW, MAX_QUANTA
from support.tensors import same_bits

SEVERAL_BLOCKS = 2 * cpu.BLOCK_ELEMENTS + 77

sizes = st.sampled_from([0, 1, 63, 64, 65, TILE - 1, TILE, TILE + 1]) | st.integers(0, 3 * TILE)
densities = st.sampled_from([0.0, 0.01, 0.5, 1.0])
seeds = st.integers(0, 2**32)
integer_types = st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64])
gates = st.builds(Gate, st.sampled_from([1e-5, 1e-2]), st.sampled_from([None, 2.0**-20, 2.0**-40]), st.booleans())


def random_bits(size, dtype):
    return (
        torch.randint(0, 256, (size, 8), dtype=torch.uint8)
        .view(dtype)[:, 0]
        .clone(memory_format=torch.contiguous_format)
    )


def spread(size, low, high):
    """Floats of either sign between two powers of ten, with some zeros of either sign."""
    return torch.randn(size) * 10 ** torch.empty(size).uniform_(low, high) * (torch.rand(size) > 0.05)


def entries(size, density, dtype):
    indices = (torch.rand(size) < density).nonzero().flatten()
    values = torch.randint(-9, 9, indices.shape, dtype=dtype) if dtype == torch.int32 else spread(len(indices), -40, 0)
    return Sparse(indices, values)


def assert_same(ours, theirs):
    assert all(same_bits(left, right) for left, right in zip(ours, theirs, strict=True))


@given(sizes, densities, integer_types, seeds)
@example(SEVERAL_BLOCKS, 0.6, torch.int16, 0)
def test_diff_and_apply(size, density, dtype, seed):
    torch.manual_seed(seed)
    old = random_bits(size, dtype)
    new = torch.where(torch.rand(size) < density, random_bits(size, dtype), old)
    changes = cpu.diff(old, new)
    assert_same(changes, reference.diff(old, new))

    ours, theirs = old.clone(), old.clone()
    undo = cpu.apply(ours, changes)
    assert_same(undo, reference.apply(theirs, changes))
    assert_same([ours, theirs], [new, new])
    cpu.apply(ours, undo)
    assert same_bits(ours, old)


@given(sizes, gates, seeds)
@example(SEVERAL_BLOCKS, Gate(1e-5, 2.0**-20), 0)
def test_gate(size, rule, seed):
    torch.manual_seed(seed)
    theta, residual = spread(size, -6, 2), spread(size, -9, -3)
    local = theta - spread(size, -9, -1)
    ours, theirs = residual.clone(), residual.clone()
    assert_same([*cpu.gate(theta, local, ours, rule), ours], [*reference.gate(theta, local, theirs, rule), theirs])


@given(sizes, densities, st.sampled_from([torch.int32, torch.float32]), st.integers(1, 5), seeds)
@example(SEVERAL_BLOCKS, 0.1, torch.float32, 3, 0)
def test_sparse_sum(size, density, dtype, count, seed):
    torch.manual_seed(seed)
    parts = [entries(size, density, dtype) for _ in range(count)]
    assert_same(cpu.sparse_sum(parts, size), reference.sparse_sum(parts, size))


@given(sizes, densities, st.sampled_from([torch.int32, torch.float32]), st.sampled_from([0.0, 0.9]), seeds)
@example(SEVERAL_BLOCKS, 0.1, torch.int32, 0.9, 0)
def test_outer_step(size, density, dtype, momentum, seed):
    torch.manual_seed(seed)
    ours = [spread(size, -6, 2), spread(size, -33, -3), torch.empty(size, dtype=torch.bfloat16)]
    theirs = [tensor.clone() for tensor in ours]
    for _ in range(2):
        total, rule = entries(size, density, dtype), Nesterov(2.0**-20 / 3, 0.7, momentum)
        cpu.outer_step(*ours, total, rule)
        reference.outer_step(*theirs, total, rule)
        assert_same(ours, theirs)


def test_every_tie_rounds_to_even():
    upper_halves = torch.arange(0x7F7F, dtype=torch.int32) << 16
    theta = torch.cat([(upper_halves | low).view(torch.float32) for low in (0x7FFF, 0x8000, 0x8001)])
    theta = torch.cat([theta, -theta])
    weights = torch.empty_like(theta, dtype=torch.bfloat16)
    cpu.outer_step(theta.clone(), torch.zeros_like(theta), weights, entries(0, 0, torch.int32), Nesterov(1, 1, 0))
    assert same_bits(weights, theta.bfloat16())


def test_momentum_becomes_zero_without_passing_through_denormals():
    theta, momentum, weights = torch.ones(1), torch.ones(1), torch.ones(1, dtype=torch.bfloat16)
    for _ in range(700):
        pulse_kernels.outer_step(theta, momentum, weights, entries(0, 0, torch.int32), Nesterov(1, 0.7, 0.9))
        assert momentum.item() == 0 or momentum.item() >= FLUSH_BELOW
    assert momentum.item() == 0


def test_the_gate_holds_back_the_invisible_and_clamps_the_huge():
    theta, residual = torch.ones(3), torch.zeros(3)
    sent = pulse_kernels.gate(theta, theta - torch.tensor([2.0**-12, 2.0**-8, 0.5]), residual, Gate(reach=2.0**-7))
    assert (sent.indices.tolist(), sent.values.tolist()) == ([1, 2], [2.0**-8, 2.0**-6])
    assert residual.tolist() == [2.0**-12, 0, 0.5 - 2.0**-6]


def test_quanta_stay_small_enough_to_add_up():
    sent = pulse_kernels.gate(torch.ones(1), torch.zeros(1), torch.zeros(1), Gate(reach=1, quantum=2.0**-40))
    assert sent.values.tolist() == [MAX_QUANTA]


def test_arguments_that_would_reach_outside_a_tensor_are_refused():
    target = torch.zeros(4, dtype=torch.int16)
    with pytest.raises(ValueError, match="outside"):
        pulse_kernels.apply(target, Sparse(torch.tensor([4]), target[:1]))
    with pytest.raises(ValueError, match="one length"):
        pulse_kernels.diff(target, target[:3])
