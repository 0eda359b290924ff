"""Linear layers for the few rows of a decode step, in FP32 on a CPU.

MKL takes up to 2.6 times as long for `states @ weight.T` as for its transpose, and up to 1.8 times as long for an odd
number of rows as for the next multiple of 8. From 128 rows on, neither matters. Measured on an AMD EPYC with AVX2.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

MAX_ROWS = 128


def transpose_thin_products(model: torch.nn.Module) -> None:
    """Makes a model's linear layers compute the transposed product when they get few rows and need no gradient."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            vars(layer)["forward"] = partial(_forward, layer)


def _forward(layer: torch.nn.Linear, states: Tensor) -> Tensor:
    rows = states.numel() // layer.in_features
    if not 1 < rows < MAX_ROWS or torch.is_grad_enabled():
        return linear(states, layer.weight, layer.bias)
    flat = states.reshape(rows, -1)
    if missing := -rows % (4 if rows <= 4 else 8):
        flat = pad(flat, (0, 0, 0, missing))
    result = torch.mm(layer.weight, flat.T).T[:rows].contiguous().view(*states.shape[:-1], -1)
    return result if layer.bias is None else result.add_(layer.bias)
