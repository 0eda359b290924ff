"""The CPU backend of the decode kernels: gives each thread a share of the rows."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pulse_kernels.inference import cpu_numba
from pulse_kernels.openmp import parallel_for
from pulse_kernels.types import Attention

MIN_ELEMENTS_PER_THREAD = 1 << 17  # about 0.1 ms of work


def draw(logits: Tensor, rows: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(rows), torch.empty_like(temperatures)
    table = logits.float().contiguous().numpy()
    columns = [column.numpy() for column in (rows, temperatures, keys, positions, *results)]
    _share_rows(lambda some: cpu_numba.draw(table, *(column[some] for column in columns)), len(rows), table.shape[1])
    return results


def paged_attention(queries: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, rule: Attention) -> Tensor:
    result = torch.zeros(queries.shape)
    bits = cache.view({torch.float32: torch.int32, torch.bfloat16: torch.int16}[cache.dtype]).numpy()
    columns = [column.numpy() for column in (queries.float(), slots, lengths, result)]
    constants = (0,) * queries.shape[2], np.float32(rule.scale), np.float32(rule.softcap), rule.window

    def run(some: slice) -> None:
        cpu_numba.paged_attention(bits, *constants, *(column[some] for column in columns))

    _share_rows(run, len(queries), min(slots.shape[1], rule.window) * queries[0].numel())
    return result.to(queries.dtype)


def _share_rows(run: Callable[[slice], None], rows: int, elements_per_row: int) -> None:
    shares = max(1, min(torch.get_num_threads(), rows, rows * elements_per_row // MIN_ELEMENTS_PER_THREAD))
    parallel_for(run, [slice(rows * share // shares, rows * (share + 1) // shares) for share in range(shares)])
