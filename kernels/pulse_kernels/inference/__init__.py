"""The kernels of a decode step, dispatched by device: attention over a paged KV cache, and the draw of a token.

`reference` defines each in PyTorch. `cpu` (Numba) and `gpu` (Triton) agree with it up to rounding. None waits for the
device, so none checks the indices that it is given.
"""

from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from pulse_kernels.inference import cpu, reference
from pulse_kernels.inference.noise import gumbel_noise, sample_keys
from pulse_kernels.triton_check import runs_triton
from pulse_kernels.types import Attention

__all__ = ["Attention", "draw", "gumbel_noise", "paged_attention", "sample_keys"]


def draw(logits: Tensor, rows: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tokens of n draws by Gumbel-max, and their FP32 log-probs at each draw's temperature.

    `logits` is [any, vocabulary], and the rest [n]. Draw i is from `logits[rows[i]]`, with the `gumbel_noise` of
    `keys[i]` and `positions[i]`. From a row with a NaN it gives a token of the vocabulary, and a log-prob of NaN.
    """
    columns = (column.contiguous() for column in (rows, temperatures, keys, positions))
    return _backend(logits).draw(logits.detach(), *columns)


def paged_attention(queries: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, rule: Attention) -> Tensor:
    """Returns the attention of each row's newest token over its sequence, in the shape and dtype of `queries`.

    `queries` is [rows, heads, width]. `cache` holds keys and values, [slots, 2, KV heads, width], and is contiguous.
    The tokens of row i are in `slots[i, :lengths[i]]`, and the rest of `slots[i]` is any valid slot.
    """
    return _backend(queries).paged_attention(queries.contiguous(), cache, slots, lengths, rule)


class _Backend(Protocol):
    def draw(
        self, logits: Tensor, rows: Tensor, temperatures: Tensor, keys: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def paged_attention(
        self, queries: Tensor, cache: Tensor, slots: Tensor, lengths: Tensor, rule: Attention
    ) -> Tensor: ...


def _backend(tensor: Tensor) -> _Backend:
    if tensor.is_cpu:
        return cpu
    return cast(_Backend, import_module("pulse_kernels.inference.gpu")) if runs_triton(tensor.device) else reference
