"""The Triton kernels of the GPU backend. Each program handles one tile, with 64-bit offsets.

They give the CPU's bits because they only add and multiply, are compiled without fused multiply-add, and round with
integer operations or exact additions. Triton's division is approximate, and its interpreter rounds to BF16 wrongly.
"""

import triton
import triton.language as tl

from pulse_kernels import types

OPTIONS = {"enable_fp_fusion": False}

TILE = tl.constexpr(1024)
_MAX_QUANTA = tl.constexpr(float(types.MAX_QUANTA))


@triton.jit
def diff(old, new, size, counts, indices, values, compacting: tl.constexpr):
    offsets = _offsets()
    inside = offsets < size
    after = tl.load(new + offsets, inside)
    changed = inside & (tl.load(old + offsets, inside) != after)
    _select(offsets, after, changed, counts, indices, values, compacting)


@triton.jit
def apply(target, indices, values, previous, entries):
    offsets = _offsets()
    inside = offsets < entries
    places = target + tl.load(indices + offsets, inside, 0)
    tl.store(previous + offsets, tl.load(places, inside), inside)
    tl.store(places, tl.load(values + offsets, inside), inside)


@triton.jit
def gate(
    theta,
    local,
    residual,
    reach,
    quantum,
    per_quantum,
    size,
    counts,
    indices,
    values,
    quantised: tl.constexpr,
    visible_only: tl.constexpr,
    compacting: tl.constexpr,
):
    offsets = _offsets()
    inside = offsets < size
    shared = tl.load(theta + offsets, inside, 0.0)
    update = (shared - tl.load(local + offsets, inside, 0.0)) + tl.load(residual + offsets, inside, 0.0)
    bound = (shared.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 0.0078125 + reach
    value = tl.minimum(tl.maximum(update, -bound), bound)
    sent = value
    if quantised:
        value = _nearest_quantum(value * per_quantum)
        sent = value * quantum
    chosen = inside & (sent != 0)
    if visible_only:
        chosen &= _bf16_bits(shared) != _bf16_bits(shared - update)
    _select(offsets, value, chosen, counts, indices, values, compacting)
    if compacting:
        tl.store(residual + offsets, tl.where(chosen, update - sent, update), inside)


@triton.jit
def _offsets():
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


@triton.jit
def _select(offsets, found, chosen, counts, indices, values, compacting: tl.constexpr):
    """Counts a tile's chosen entries or, when compacting, writes them in order from the running totals in `counts`."""
    ones = chosen.to(tl.int32)
    if compacting:
        places = tl.load(counts + tl.program_id(0)) + (tl.cumsum(ones, 0) - 1)
        tl.store(indices + places, offsets, chosen)
        tl.store(values + places, found.to(values.dtype.element_ty), chosen)
    else:
        tl.store(counts + tl.program_id(0) + 1, tl.sum(ones, 0).to(tl.int64))


@triton.jit
def _nearest_quantum(value):
    """Rounds to nearest, ties to even, by adding 2^23: from there up, FP32 has only whole numbers."""
    size = (tl.minimum(tl.abs(value), _MAX_QUANTA) + 8388608.0) - 8388608.0
    return tl.where(value < 0, -size, size)


@triton.jit
def _bf16_bits(value):
    bits = value.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
