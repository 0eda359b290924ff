"""The decode kernels against their PyTorch reference. Triton runs on a GPU, or else in its interpreter."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from pulse_kernels.inference import Attention, cpu, gumbel_noise, reference, sample_keys

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # its interpreter's, of overflows and NaNs
GPU = torch.cuda.is_available()


@pytest.fixture(params=["reference", "numba", "triton"])
def run(request):
    """Runs a kernel of one backend on its device, with CPU tensors in and out."""
    if request.param == "triton":
        backend = pytest.importorskip("pulse_kernels.inference.gpu", exc_type=ModuleNotFoundError)
    else:
        backend = cpu if request.param == "numba" else reference
    device = "cuda" if GPU and backend is not cpu else "cpu"

    def run(kernel, *arguments):
        found = getattr(backend, kernel)(*(a.to(device) if torch.is_tensor(a) else a for a in arguments))
        return found.cpu() if torch.is_tensor(found) else [each.cpu() for each in found]

    return run


def draws(rows, temperatures):
    rows = torch.tensor(rows)
    keys, positions = sample_keys(2**63 - 1, torch.arange(len(rows))), torch.randint(5000, rows.shape)
    return rows, torch.tensor(temperatures).expand(len(rows)).contiguous(), keys, positions


def by_definition(logits, rows, temperatures, keys, positions):
    table = (logits[rows].double() / temperatures[:, None]).log_softmax(dim=1)
    tokens = (table + gumbel_noise(keys, positions, torch.arange(logits.shape[1]))).argmax(dim=1)
    return tokens, table[range(len(rows)), tokens].float()


def test_the_noise_is_splitmix64_as_documented():
    def fold(key, counter):
        state = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    uniform = torch.tensor([(fold(fold(fold(99, 5), 3), token) % 2**23 + 0.5) / 2**23 for token in range(50)])
    found = gumbel_noise(sample_keys(99, torch.tensor([5])), torch.tensor([3]), torch.arange(50))
    torch.testing.assert_close(found[0], -(-uniform.log()).log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("vocabulary", "spread", "mean"), [(1, 1, 0), (12, 1, 0), (2049, 0.1, 0), (5000, 4, -100)])
def test_draw(run, vocabulary, spread, mean, dtype):
    logits = (torch.randn(3, vocabulary + 7) * spread + mean).to(dtype)[:, :vocabulary]  # as an engine pads them
    arguments = logits, *draws([2, 2, 2, 0, 1, 1, 2, 0], [1.0, 1.0, 0.3, 0.01, 1.3, 1.3, 5.0, 0.7])
    (tokens, logprobs), expected = run("draw", *arguments), by_definition(*arguments)
    assert torch.equal(tokens, expected[0])
    torch.testing.assert_close(logprobs, expected[1], rtol=0, atol=5e-5)
    assert (logprobs <= 0).all()


def test_numba_skips_no_token_that_wins():
    arguments = torch.randn(4, 3000) * torch.tensor([[0.0], [1], [3], [9]]), *draws([0, 1, 2, 3] * 500, [1.0])
    assert torch.equal(cpu.draw(*arguments)[0], by_definition(*arguments)[0])


def test_a_masked_token_is_never_drawn(run):
    logits = torch.full((1, 4200), -math.inf)
    logits[0, [2100, 4199]] = -50.0
    tokens, logprobs = run("draw", logits, *draws([0] * 12, [1.0]))
    assert set(tokens.tolist()) == {2100, 4199}
    assert logprobs.tolist() == pytest.approx([-math.log(2)] * 12, abs=1e-5)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("where", [0, 2060, slice(None)])
def test_logits_that_are_not_finite_show_in_the_log_prob(run, fault, where):
    logits = torch.randn(2, 2100)
    logits[0, where] = fault
    tokens, logprobs = run("draw", logits, *draws([0, 1], [1.0]))
    assert logprobs.isfinite().tolist() == [False, True]
    assert 0 <= tokens[0] < 2100


def paged_inputs(heads, kv_heads, width, dtype=torch.float32):
    lengths, slots = torch.tensor([1, 33, 70]), torch.randint(90, (3, 70))
    return torch.randn(3, heads, width).to(dtype), torch.randn(90, 2, kv_heads, width).to(dtype), slots, lengths


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", [Attention(0.3), Attention(0.3, window=32), Attention(2.0, softcap=1.5, window=5)])
@pytest.mark.parametrize("shape", [(2, 2, 8), (6, 2, 20), (5, 1, 64)])
def test_paged_attention(run, shape, rule, dtype):
    queries, cache, slots, lengths = paged_inputs(*shape, dtype)
    expected = reference.paged_attention(queries.float(), cache.float(), slots, lengths, rule)
    found = run("paged_attention", queries, cache, slots, lengths, rule)
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.03)


def test_the_reference_attends_as_pytorch_does():
    queries, cache, slots, lengths = paged_inputs(6, 2, 20)
    found = reference.paged_attention(queries, cache, slots, lengths, Attention(0.3, window=40))
    for row, length in enumerate(lengths.tolist()):
        keys, values = cache[slots[row, :length][-40:]].permute(1, 2, 0, 3)
        expected = scaled_dot_product_attention(queries[row, :, None], keys, values, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(found[row], expected[:, 0])


def test_threads_share_the_rows(monkeypatch):
    arguments = *paged_inputs(6, 2, 20), Attention(0.3)
    alone = cpu.paged_attention(*arguments)
    monkeypatch.setattr("pulse_kernels.openmp.MIN_SHARED_ELEMENTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert torch.equal(cpu.paged_attention(*arguments), alone)
