"""Checks that shards are what honest trainers could have sent or summed. Each raises `PeerError`."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pulse_kernels import Gate, Sparse
from pulse_kernels.entries import count_violations, sketch
from pulse_swarm.errors import PeerError
from pulse_swarm.protocol.messages import LinearSketch

# How far a sum's sketch may be from its parts', in units of its norm times the largest weight that an entry gets.
# FP32 sums are rounded. Integer ones are exact, and so are their sketches short of 2^53.
ROUNDED_SLACK, EXACT_SLACK = 2.0**-12, 2.0**-40

_SKETCH_WEIGHT = 2**15


def check_part(entries: Sparse, theta: Tensor, rule: Gate) -> None:
    """Checks that each entry of one trainer's shard is within the honest bound, and would have passed the gate."""
    if check_bound(entries, theta, rule, 1) and rule.visible_only:
        raise PeerError("a shard that is denser than the gate allows: it has entries that change no BF16 weight")


def check_bound(entries: Sparse, theta: Tensor, rule: Gate, contributors: int) -> int:
    """Checks that no entry is larger than so many honest trainers' can add up to. Returns how many are invisible."""
    bounds = contributors * (1 + (contributors - 1) * 2.0**-22)  # with the rounding of an FP32 sum
    arrays = theta.numpy(), entries.indices.numpy(), entries.values.numpy()
    too_large, invisible = count_violations(*arrays, np.float32(rule.reach), np.float32(rule.quantum or 0), bounds)
    if too_large:
        raise PeerError("a shard with entries beyond what honest steps can move")
    return invisible


def sketch_of(entries: Sparse, challenge: str) -> LinearSketch:
    """Returns a linear sketch: four sums of the entries, each with 16-bit weights drawn from the challenge."""
    return _sketch_and_squares(entries, challenge)[:4]


def check_sketches(entries: Sparse, challenge: str, sketches: Sequence[LinearSketch]) -> None:
    """Checks that the entries are the sum of the parts that have these sketches."""
    *own, squares = _sketch_and_squares(entries, challenge)
    slack = ROUNDED_SLACK if entries.values.is_floating_point() else EXACT_SLACK
    allowed = slack * _SKETCH_WEIGHT * math.sqrt(squares)
    lanes = zip(own, zip(*sketches, strict=True), strict=True)
    if any(abs(found - math.fsum(parts)) > allowed for found, parts in lanes):
        raise PeerError("a sum that is not the sum of its parts")


def _sketch_and_squares(entries: Sparse, challenge: str) -> tuple[float, float, float, float, float]:
    return sketch(entries.indices.numpy(), entries.values.numpy(), np.uint64(int(challenge[:16], 16) >> 1))
