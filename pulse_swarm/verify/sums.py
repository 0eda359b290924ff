"""Checks that shards are what honest trainers could have sent or summed. Each raises `PeerError`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pulse_kernels import Gate, Sparse
from pulse_kernels.reference import bf16_ulp
from pulse_kernels.splitmix import splitmix
from pulse_kernels.types import MAX_QUANTA
from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.messages import LinearSketch

# How far a sum's sketch may be from its parts', in units of its norm times the largest weight that an entry gets.
# FP32 sums are rounded. Integer ones are exact, and so are their sketches short of 2^53.
ROUNDED_SLACK, EXACT_SLACK = 2.0**-12, 2.0**-40

_SKETCH_WEIGHT = 2**15
_PIECE_ENTRIES = 1 << 18


def check_part(entries: Sparse, theta: Tensor, rule: Gate) -> None:
    """Checks that each entry of one trainer's shard is within the honest bound, and would have passed the gate."""
    check_bound(entries, theta, rule, 1)
    if not rule.visible_only:
        return
    weights, sent = theta[entries.indices], entries.values.float()
    largest = (sent + sent.sign() / 2) * rule.quantum if rule.quantum else sent  # that can have been rounded to it
    is_visible = weights.bfloat16().view(torch.int16) != (weights - largest).bfloat16().view(torch.int16)
    is_clamped = (largest.abs() >= bf16_ulp(weights)) | (sent.abs() == MAX_QUANTA)
    if not ((is_visible | is_clamped) & (sent != 0)).all():
        raise PeerError("a shard that is denser than the gate allows: it has entries that change no BF16 weight")


def check_bound(entries: Sparse, theta: Tensor, rule: Gate, contributors: int) -> None:
    """Checks that no entry is larger than so many honest trainers' steps can add up to."""
    bound = bf16_ulp(theta[entries.indices]) + rule.reach
    if rule.quantum:
        bound = (bound * (1 / rule.quantum)).round().clamp(max=MAX_QUANTA)
    rounding = 1 + (contributors - 1) * 2.0**-22
    if (entries.values.double().abs() > bound.double() * (contributors * rounding)).any():
        raise PeerError("a shard with entries beyond what honest steps can move")


def sketch_of(entries: Sparse, challenge: str) -> LinearSketch:
    """Returns a linear sketch: four sums of the entries, each with 16-bit weights drawn from the challenge."""
    key, total = torch.tensor(int(challenge[:16], 16) >> 1), torch.zeros(4, dtype=torch.float64)
    for indices, values in zip(*(part.split(_PIECE_ENTRIES) for part in entries), strict=True):
        total += values.double() @ splitmix(key, indices).view(torch.int16).view(-1, 4).double()
    first, second, third, fourth = total.tolist()
    return first, second, third, fourth


def check_sketches(entries: Sparse, challenge: str, sketches: Sequence[LinearSketch]) -> None:
    """Checks that the entries are the sum of the parts that have these sketches."""
    slack = ROUNDED_SLACK if entries.values.is_floating_point() else EXACT_SLACK
    allowed = slack * _SKETCH_WEIGHT * float(entries.values.double().norm())
    lanes = zip(sketch_of(entries, challenge), zip(*sketches, strict=True), strict=True)
    if any(abs(found - math.fsum(parts)) > allowed for found, parts in lanes):
        raise PeerError("a sum that is not the sum of its parts")
