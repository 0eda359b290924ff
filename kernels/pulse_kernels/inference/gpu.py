"""The GPU backend of the decode kernels: launches the Triton kernels. Under TRITON_INTERPRET=1 it takes CPU tensors."""

import torch
import triton
from torch import Tensor

from pulse_kernels.inference import gpu_triton
from pulse_kernels.types import Attention


def draw(logits: Tensor, rows: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(rows), torch.empty_like(temperatures)
    table = logits if logits.stride(1) == 1 else logits.contiguous()
    with torch.cuda.device_of(logits):
        gpu_triton.draw[(len(rows),)](
            table, table.stride(0), table.shape[1], rows, temperatures, keys, positions, *results, num_warps=8
        )
    return results


def paged_attention(queries: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, rule: Attention) -> Tensor:
    (rows, heads, width), result = queries.shape, torch.empty_like(queries)
    constants = float(rule.scale), float(rule.softcap), rule.window, heads // cache.shape[2]
    with torch.cuda.device_of(queries):
        gpu_triton.paged_attention[(heads, rows)](
            queries, cache, slots, slots.stride(0), lengths, result, *constants, width, triton.next_power_of_2(width)
        )
    return result
