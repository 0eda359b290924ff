"""Linear layers for the few rows of a decode step, in FP32 on a CPU."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from pulse_kernels.inference import cpu_linear
from pulse_kernels.openmp import HAS_OPENMP

MAX_ROWS = 256  # up to here the kernel is about as fast as MKL with AVX2, or faster


def use_decode_products(model: torch.nn.Module) -> None:
    """Makes a model's linear layers use our kernel when they get few rows and need no gradient. It is tuned for x86."""
    if HAS_OPENMP and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.in_features % cpu_linear.LANES == 0:
                vars(layer)["forward"] = partial(_forward, layer)


def _forward(layer: torch.nn.Linear, states: Tensor) -> Tensor:
    weight, bias, width = layer.weight, layer.bias, layer.in_features
    if torch.is_grad_enabled() or not 0 < states.numel() <= MAX_ROWS * width or states.shape[-1] != width:
        return linear(states, weight, bias)
    rows = states.detach().contiguous().numpy().reshape(-1, width)
    result = torch.from_numpy(cpu_linear.linear(rows, weight.detach().numpy()).reshape(*states.shape[:-1], -1))
    return result if bias is None else result.add_(bias)
