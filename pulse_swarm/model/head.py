"""The output head in BF16 compute: BF16 operands, and logits that stay in FP32.

BF16 has steps of 0.5 near 100, which is where GPT-2's logits lie. Rounding them would move a log-prob by as much.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 1 << 20  # of the weight, widened at a time; on a CPU, what stays in the cache


def keep_logits_in_fp32(head: torch.nn.Module) -> None:
    """Makes a linear head return FP32. Any scaling or soft cap that the model applies next then runs in FP32 too."""
    if isinstance(head, torch.nn.Linear):
        vars(head)["forward"] = partial(_logits, head)


def _logits(head: torch.nn.Linear, states: Tensor) -> Tensor:
    operands = states.flatten(0, -2).bfloat16(), head.weight.bfloat16()
    with torch.autocast(states.device.type, enabled=False):
        logits: Tensor = _Product.apply(*operands)  # type: ignore[no-untyped-call]
    logits = logits.unflatten(0, states.shape[:-1])
    return logits if head.bias is None else logits + head.bias


class _Product(torch.autograd.Function):
    """`states @ weight.T` in FP32, from BF16. The backward pass is in BF16, as for any other layer."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(states, weight)
        if _has_fp32_output(states.device):
            return torch.mm(states, weight.T, out_dtype=torch.float32)
        wide, blocks = states.float(), weight.split(max(1, _BLOCK_ELEMENTS // weight.shape[1]))
        return torch.cat([wide @ block.float().T for block in blocks], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (states, weight), gradient = context.saved_tensors, gradient.bfloat16()
        return gradient @ weight, gradient.T @ states


@cache
def _has_fp32_output(device: torch.device) -> bool:
    """Whether the device's BF16 product can return its FP32 accumulator. CUDA's can, and the CPU's cannot."""
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
    try:
        torch.mm(ones, ones.T, out_dtype=torch.float32)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
