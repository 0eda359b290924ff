"""A machine on which Triton cannot build its launcher falls back to the reference kernels, and says why."""

from types import SimpleNamespace

import pytest
import torch

import pulse_kernels
from pulse_kernels import inference, triton_check

gpu = pytest.importorskip("pulse_kernels.gpu", exc_type=ModuleNotFoundError)
CUDA = torch.device("cuda")
ON_CUDA = SimpleNamespace(is_cpu=False, device=CUDA)


@pytest.fixture(autouse=True)
def probe_on_any_device(monkeypatch):
    """Without a GPU, the probe's kernel runs in Triton's interpreter."""
    probe, device = triton_check.problem_with_triton.__wrapped__, CUDA if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(triton_check, "problem_with_triton", lambda _: probe(device))


def test_triton_is_used_where_a_kernel_runs():
    assert triton_check.fallback_notice(CUDA) is None
    assert pulse_kernels._backend(ON_CUDA) is gpu
    assert inference._backend(ON_CUDA).__name__ == "pulse_kernels.inference.gpu"


def test_the_reference_stands_in_without_a_compiler(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")

    monkeypatch.setattr(gpu, "_launch", launch)
    assert triton_check.fallback_notice(CUDA).endswith("such as gcc: Failed to find C compiler.")
    assert triton_check.fallback_notice(torch.device("cpu")) is None
    assert pulse_kernels._backend(ON_CUDA) is pulse_kernels.reference
    assert inference._backend(ON_CUDA) is inference.reference
