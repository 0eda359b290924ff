"""Each kernel against its PyTorch reference, bit for bit. Triton runs on a GPU, or else in its interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import pulse_kernels
from pulse_kernels import Gate, Nesterov, Sparse, cpu, reference
from pulse_kernels.cpu_numba import TILE
from pulse_kernels.entries import sketch, subtract
from pulse_kernels.splitmix import splitmix
from pulse_kernels.types import FLUSH_BELOW, MAX_QUANTA
from support.tensors import random_tensor, same_bits

SEVERAL_BLOCKS = 2 * cpu.BLOCK_ELEMENTS + 77
GPU = torch.cuda.is_available()

sizes = st.sampled_from([0, 1, 63, 64, 65, TILE - 1, TILE, TILE + 1]) | st.integers(0, 3 * TILE)
densities = st.sampled_from([0.0, 0.01, 0.5, 1.0])
seeds = st.integers(0, 2**32)
integer_types = st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.int64])
gates = st.builds(Gate, st.sampled_from([1e-5, 1e-2]), st.sampled_from([None, 2.0**-20, 2.0**-40]), st.booleans())


class Backend:
    """A backend under test: it takes CPU tensors, and runs the kernels on copies of them on its device."""

    def __init__(self, module, device, max_size=SEVERAL_BLOCKS):
        self._module, self._device, self.max_size = module, device, max_size

    def __getattr__(self, name):
        kernel = getattr(self._module, name)

        def run(*arguments):
            copies = [a.to(self._device) if isinstance(a, torch.Tensor | Sparse) else a for a in arguments]
            result = kernel(*copies)
            for argument, copy in zip(arguments, copies, strict=True):
                if isinstance(argument, torch.Tensor):
                    argument.copy_(copy)
            return result and result.to("cpu")

        return run


@pytest.fixture(scope="module", params=["numba", "triton"])
def backend(request):
    if request.param == "numba":
        return Backend(cpu, "cpu")
    gpu = pytest.importorskip("pulse_kernels.gpu", exc_type=ModuleNotFoundError)
    return Backend(gpu, "cuda") if GPU else Backend(gpu, "cpu", max_size=20_077)


def log_uniform(size, low, high):
    """Returns floats of either sign between two powers of ten, with some zeros of either sign."""
    return torch.randn(size) * 10 ** torch.empty(size).uniform_(low, high) * (torch.rand(size) > 0.05)


def entries(size, density, dtype):
    indices = (torch.rand(size) < density).nonzero().flatten()
    values = (
        torch.randint(-9, 9, indices.shape, dtype=dtype) if dtype == torch.int32 else log_uniform(len(indices), -40, 0)
    )
    return Sparse(indices, values)


def assert_same(ours, theirs):
    assert all(same_bits(left, right) for left, right in zip(ours, theirs, strict=True))


@given(sizes, densities, integer_types, seeds)
@example(SEVERAL_BLOCKS, 0.6, torch.int16, 0)
def test_diff_and_apply(backend, size, density, dtype, seed):
    torch.manual_seed(seed)
    size = min(size, backend.max_size)
    old = random_tensor([size], dtype)
    new = torch.where(torch.rand(size) < density, random_tensor([size], dtype), old)
    changes = backend.diff(old, new)
    assert_same(changes, reference.diff(old, new))

    ours, theirs = old.clone(), old.clone()
    undo = backend.apply(ours, changes)
    assert_same(undo, reference.apply(theirs, changes))
    assert_same([ours, theirs], [new, new])
    backend.apply(ours, undo)
    assert same_bits(ours, old)


@given(sizes, gates, seeds)
@example(SEVERAL_BLOCKS, Gate(1e-5, 2.0**-20), 0)
def test_gate(backend, size, rule, seed):
    torch.manual_seed(seed)
    size = min(size, backend.max_size)
    theta, residual = log_uniform(size, -6, 2), log_uniform(size, -9, -3)
    local = theta - log_uniform(size, -9, -1)
    ours, theirs = residual.clone(), residual.clone()
    assert_same([*backend.gate(theta, local, ours, rule), ours], [*reference.gate(theta, local, theirs, rule), theirs])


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
    ours = [log_uniform(size, -6, 2), log_uniform(size, -33, -3), torch.empty(size, dtype=torch.bfloat16)]
    theirs = [tensor.clone() for tensor in ours]
    for _ in range(2):
        total, rule = entries(size, density, dtype), Nesterov(2.0**-20 / 3, 0.7, momentum)
        cpu.outer_step(*ours, total, rule)
        reference.outer_step(*theirs, total, rule)
        assert_same(ours, theirs)


@given(sizes, densities, st.sampled_from([torch.int32, torch.float32]), seeds)
def test_the_sparse_step_is_the_outer_step_without_momentum(size, density, dtype, seed):
    torch.manual_seed(seed)
    theta, total, scale = log_uniform(size, -6, 2), entries(size, density, dtype), 2.0**-20 / 3
    expected, before, after = theta.clone(), theta.bfloat16(), torch.empty(size, dtype=torch.bfloat16)
    reference.outer_step(expected, torch.zeros(size), after, total, Nesterov(scale, 1, 0))
    places, old, new = subtract(theta.numpy(), 5, (total.indices + 5).numpy(), total.values.numpy(), np.float32(scale))
    assert same_bits(theta, expected)
    changes = reference.diff(before.view(torch.int16), after.view(torch.int16))
    assert (places.tolist(), new.tolist()) == (changes.indices.tolist(), changes.values.tolist())
    assert old.tolist() == before.view(torch.int16)[changes.indices].tolist()


@given(sizes, seeds)
def test_a_sketch_has_the_weights_of_splitmix(size, key):
    indices, values = entries(size, 0.5, torch.int32)
    weights = splitmix(torch.tensor(key), indices).view(torch.int16).view(-1, 4).long()
    expected = [*(values.long() @ weights).tolist(), int(values.square().sum())]
    assert list(sketch(indices.numpy(), values.numpy(), np.uint64(key))) == expected


def test_every_tie_rounds_to_even(backend):
    upper_halves = torch.arange(1, 0x7F7F, dtype=torch.int32) << 16
    theta = torch.cat([(upper_halves | low).view(torch.float32) for low in (0x7FFF, 0x8000, 0x8001)])
    theta = torch.cat([theta, -theta])
    sent = backend.gate(theta, theta.bfloat16().float(), torch.zeros_like(theta), Gate(reach=1.0))
    assert not len(sent.indices), "a move to the nearest BF16 weight is invisible"


def test_momentum_becomes_zero_without_passing_through_denormals():
    theta, momentum, weights = torch.ones(1), torch.ones(1), torch.ones(1, dtype=torch.bfloat16)
    for _ in range(700):
        pulse_kernels.outer_step(theta, momentum, weights, entries(0, 0, torch.int32), Nesterov(1, 0.7, 0.9))
        assert momentum.item() == 0 or momentum.item() >= FLUSH_BELOW
    assert momentum.item() == 0


def test_the_gate_keeps_invisible_entries_in_the_error_buffer_and_clamps_large_ones(backend):
    theta, residual = torch.ones(3), torch.zeros(3)
    sent = backend.gate(theta, theta - torch.tensor([2.0**-12, 2.0**-8, 0.5]), residual, Gate(reach=2.0**-7))
    assert (sent.indices.tolist(), sent.values.tolist()) == ([1, 2], [2.0**-8, 2.0**-6])
    assert residual.tolist() == [2.0**-12, 0, 0.5 - 2.0**-6]


def test_quanta_are_clamped_so_that_sums_fit_in_int32(backend):
    sent = backend.gate(torch.ones(1), torch.zeros(1), torch.zeros(1), Gate(reach=1, quantum=2.0**-40))
    assert sent.values.tolist() == [MAX_QUANTA]


def test_half_a_quantum_rounds_to_even(backend):
    halves = torch.arange(-9, 10) / 2
    sent = backend.gate(torch.zeros(19), -halves, torch.zeros(19), Gate(reach=9, quantum=1))
    assert sent.values.tolist() == [round(half) for half in halves.tolist() if round(half)]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_offsets_on_a_gpu_reach_beyond_31_bits():
    old = torch.zeros(2**31 + 5000, dtype=torch.uint8, device="cuda")
    new = old.clone()
    new[-1] = 1
    changes = pulse_kernels.diff(old, new)
    assert changes.indices.tolist() == [len(old) - 1]
    pulse_kernels.apply(old, changes)
    assert old[-1] == 1


def test_arguments_that_would_reach_outside_a_tensor_are_refused():
    target = torch.zeros(4, dtype=torch.int16)
    with pytest.raises(ValueError, match="outside"):
        pulse_kernels.apply(target, Sparse(torch.tensor([4]), target[:1]))
    with pytest.raises(ValueError, match="one length"):
        pulse_kernels.diff(target, target[:3])
