"""The optimizer's Triton kernels. BF16 and FP32 tensors come as integers, so they run on cards without BF16 too."""

import triton
import triton.language as tl

from pulse_kernels import types

TILE = tl.constexpr(1024)
_ROOT_OFFSET = tl.constexpr(types.ROOT_OFFSET)
_ROOT_SHIFT = tl.constexpr(types.ROOT_SHIFT)
_FIRST_ROOT_CODE = tl.constexpr(types.FIRST_ROOT_CODE)


@triton.jit(do_not_specialize=["key"])
def adam_step(
    weights,
    low_bits,
    ratios,
    roots,
    gradient,
    gradient_scale,
    beta1,
    beta2,
    step_size,
    root_scale,
    epsilon,
    ratio_unit,
    rest1,
    rest2,
    key,
    size,
):
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = offsets < size
    slope = _as_float(_load_bits(gradient + offsets, inside)) * gradient_scale
    root = _as_float((tl.load(roots + offsets, inside, 0).to(tl.int32) + _FIRST_ROOT_CODE) << _ROOT_SHIFT)
    root -= _ROOT_OFFSET
    mean = beta1 * (tl.load(ratios + offsets, inside, 0).to(tl.float32) * ratio_unit * root) + rest1 * slope
    root = tl.sqrt(beta2 * root * root + rest2 * slope * slope)

    bits = _load_bits(weights + offsets, inside) + tl.load(low_bits + offsets, inside, 0).to(tl.int32)
    bits += ((bits & 0x1FFFF) == 0x7FFF).to(tl.int32)
    bits = _as_bits(_as_float(bits) - step_size * mean / (root * root_scale + epsilon))
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    tl.store(weights + offsets, rounded >> (32 - weights.dtype.element_ty.primitive_bitwidth), inside)
    tl.store(low_bits + offsets, tl.minimum(bits - rounded, 0x7FFF), inside)

    noise = _noise(offsets, key)
    ratio = tl.floor(mean / tl.maximum(root * ratio_unit, 2.0**-100) + (noise & 0xFFF).to(tl.float32) * 2.0**-12)
    tl.store(ratios + offsets, tl.minimum(tl.maximum(ratio, -127.0), 127.0).to(tl.int32), inside)
    code = (_as_bits(root + _ROOT_OFFSET) + (noise >> 12).to(tl.int32)) >> _ROOT_SHIFT
    tl.store(roots + offsets, tl.minimum(code - _FIRST_ROOT_CODE, 255), inside)


@triton.jit(do_not_specialize=["key"])
def accumulate(total, part, decay, key, size):
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = offsets < size
    exact = decay * _as_float(_load_bits(total + offsets, inside)) + _as_float(_load_bits(part + offsets, inside))
    bits = (_as_bits(exact) + (_noise(offsets, key) >> 16).to(tl.int32)) >> 16
    tl.store(total + offsets, tl.where(exact != exact, 0x7FC0, bits), inside)


@triton.jit
def _load_bits(places, inside):
    """Loads BF16 or FP32 numbers as the bits of FP32 ones."""
    return tl.load(places, inside, 0).to(tl.int32) << (32 - places.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _noise(positions, key):
    state = (positions * 0x9E3779B1 + key).to(tl.uint32)
    state = (state ^ (state >> 16)) * 0x7FEB352D
    state = (state ^ (state >> 15)) * 0x446CA68B
    return state ^ (state >> 16)
