"""The CPU backend of the decode kernels: launches the Numba kernels."""

import numpy as np
import torch
from torch import Tensor

from pulse_kernels.inference import cpu_numba
from pulse_kernels.openmp import team
from pulse_kernels.types import Attention


def draw(logits: Tensor, rows: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(rows), torch.empty_like(temperatures)
    table = logits.float().contiguous().numpy()
    columns = [column.numpy() for column in (rows, temperatures, keys, positions, *results)]
    threads = team(len(rows) * table.shape[1])
    cpu_numba.draw(threads, threads[1], (-(-len(rows) // threads[1]), table, *columns))
    return results


def paged_attention(queries: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, rule: Attention) -> Tensor:
    result = torch.zeros(queries.shape)
    bits = cache.view({torch.float32: torch.int32, torch.bfloat16: torch.int16}[cache.dtype]).numpy()
    columns = [column.numpy() for column in (queries.float(), slots, lengths, result)]
    constants = (0,) * queries.shape[2], np.float32(rule.scale), np.float32(rule.softcap), rule.window
    threads = team(min(slots.shape[1], rule.window) * queries.numel())
    cpu_numba.paged_attention(threads, len(queries), (bits, *constants, *columns))
    return result.to(queries.dtype)
