"""The kernels in plain PyTorch: the definition that faster backends must match bit for bit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pulse_kernels.types import FLUSH_BELOW, MAX_QUANTA, Gate, Nesterov, Sparse


def diff(old: Tensor, new: Tensor) -> Sparse:
    return _select(new, old != new)


def apply(target: Tensor, changes: Sparse) -> Sparse:
    undo = Sparse(changes.indices, target[changes.indices])
    target[changes.indices] = changes.values
    return undo


def gate(theta: Tensor, local: Tensor, residual: Tensor, rule: Gate) -> Sparse:
    update = (theta - local) + residual
    bound = bf16_ulp(theta) + rule.reach
    sent = update.clamp(-bound, bound)
    if rule.visible_only:
        visible = theta.bfloat16().view(torch.int16) != (theta - update).bfloat16().view(torch.int16)
        sent = torch.where(visible, sent, 0.0)
    values = sent
    if rule.quantum is not None:
        quanta = (sent * (1 / rule.quantum)).round().clamp(-MAX_QUANTA, MAX_QUANTA)
        sent, values = quanta * rule.quantum, quanta.to(torch.int32)
    residual.copy_(torch.where(sent != 0, update - sent, update))
    return _select(values, sent != 0)


def sparse_sum(parts: Sequence[Sparse], size: int) -> Sparse:
    total = parts[0].values.new_zeros(size)
    for indices, values in parts:
        total[indices] += values
    return _select(total, total != 0)


def outer_step(theta: Tensor, momentum: Tensor, weights: Tensor, total: Sparse, rule: Nesterov) -> None:
    gradient = torch.zeros_like(theta)
    gradient[total.indices] = _flush(total.values.float() * rule.scale)
    momentum.copy_(_flush(momentum * rule.momentum + gradient))
    theta -= (momentum * rule.momentum + gradient) * rule.rate
    weights.copy_(theta)


def _select(values: Tensor, keep: Tensor) -> Sparse:
    indices = keep.nonzero().flatten()
    return Sparse(indices, values[indices])


def _flush(values: Tensor) -> Tensor:
    return torch.where(values.abs() < FLUSH_BELOW, 0.0, values)


def bf16_ulp(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32) * 2.0**-7
