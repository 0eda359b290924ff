"""The optimizer's Numba kernels. BF16 and FP32 tensors come as unsigned integers, so one loop serves both."""

from typing import Any

import numpy as np

from pulse_kernels.jit import Array, compiled, inlined
from pulse_kernels.openmp import Team, parallel_for
from pulse_kernels.types import FIRST_ROOT_CODE, ROOT_OFFSET, ROOT_SHIFT

Float = np.float32
Bits: Any = np.uint32  # Numba widens every integer result to 64 bits, which would halve the vectors

BLOCK = 1 << 15


@inlined
def _as_float(bits: int) -> Float:
    value: Float = Bits(bits).view(np.float32)
    return value


@inlined
def _as_bits(value: Float) -> Any:
    return np.float32(value).view(np.uint32)


@inlined
def _noise(position: int, key: int) -> Any:
    state = Bits(Bits(position) * Bits(0x9E3779B1) + Bits(key))
    state = Bits(Bits(state ^ (state >> Bits(16))) * Bits(0x7FEB352D))
    state = Bits(Bits(state ^ (state >> Bits(15))) * Bits(0x446CA68B))
    return Bits(state ^ (state >> Bits(16)))


@inlined
def _joined(weight: int, low: int, spare_bits: int) -> Any:
    bits = Bits(Bits(Bits(weight) << spare_bits) + Bits(low))
    return Bits(bits + Bits(Bits(bits & Bits(0x1FFFF)) == Bits(0x7FFF)))


@inlined
def _split(bits: int, spare_bits: int) -> tuple[Any, Any]:
    rounded = Bits(Bits(bits + Bits(0x7FFF) + ((bits >> Bits(16)) & Bits(1))) & Bits(0xFFFF0000))
    return rounded >> spare_bits, min(np.int32(bits - rounded), np.int32(0x7FFF))


@compiled
def _convert_block(block: int, master: Array, weights: Array, low_bits: Array, splits: bool) -> None:
    own, spare_bits = slice(block * BLOCK, (block + 1) * BLOCK), Bits(32 - 8 * weights.itemsize) & Bits(16)
    master, weights, low_bits = master[own], weights[own], low_bits[own]
    if splits:
        for index in range(len(master)):
            is_nan = np.isnan(_as_float(master[index]))  # whose bits could carry into zero
            weights[index], low_bits[index] = _split(Bits(0x7FC00000) if is_nan else master[index], spare_bits)
    else:
        for index in range(len(master)):
            master[index] = _joined(weights[index], low_bits[index], spare_bits)


@compiled
def _step_block(
    block: int, weights: Array, low_bits: Array, ratios: Array, roots: Array, gradient: Array, rule: Any, key: int
) -> None:
    gradient_scale, beta1, beta2, step_size, root_scale, epsilon, ratio_unit, rest1, rest2 = rule
    own, spare_bits = slice(block * BLOCK, (block + 1) * BLOCK), Bits(32 - 8 * weights.itemsize) & Bits(16)
    weights, low_bits, ratios, roots, gradient = weights[own], low_bits[own], ratios[own], roots[own], gradient[own]
    for index in range(len(weights)):
        slope = _as_float(Bits(gradient[index]) << spare_bits) * gradient_scale
        root = _as_float(Bits(roots[index] + FIRST_ROOT_CODE) << Bits(ROOT_SHIFT)) - Float(ROOT_OFFSET)
        mean = beta1 * (Float(ratios[index]) * ratio_unit * root) + rest1 * slope
        root = np.sqrt(beta2 * root * root + rest2 * slope * slope)

        master = _as_float(_joined(weights[index], low_bits[index], spare_bits))
        master -= step_size * mean / (root * root_scale + epsilon)
        weights[index], low_bits[index] = _split(_as_bits(master), spare_bits)

        noise, divisor = _noise(block * BLOCK + index, key), root * ratio_unit
        ratio = mean / (divisor if divisor > Float(2.0**-100) else Float(2.0**-100))
        ratio = np.floor(ratio + Float(np.int32(noise & Bits(0xFFF))) * Float(2.0**-12))
        ratios[index] = min(max(np.int32(ratio), np.int32(-127)), np.int32(127))
        code = Bits(_as_bits(root + Float(ROOT_OFFSET)) + (noise >> Bits(12))) >> Bits(ROOT_SHIFT)
        roots[index] = min(Bits(code - Bits(FIRST_ROOT_CODE)), Bits(255))


@compiled
def _accumulate_block(block: int, total: Array, part: Array, key: int, decay: Float) -> None:
    own, spare_bits = slice(block * BLOCK, (block + 1) * BLOCK), Bits(32 - 8 * part.itemsize) & Bits(16)
    total, part = total[own], part[own]
    for index in range(len(total)):
        exact = decay * _as_float(Bits(total[index]) << Bits(16)) + _as_float(Bits(part[index]) << spare_bits)
        bits = Bits(_as_bits(exact) + (_noise(block * BLOCK + index, key) >> Bits(16))) >> Bits(16)
        total[index] = Bits(0x7FC0) if np.isnan(exact) else Bits(bits)


_step_each_block, _accumulate_each_block = parallel_for(_step_block), parallel_for(_accumulate_block)
_convert_each_block = parallel_for(_convert_block)


@compiled
def convert(team: Team, blocks: int, arguments: tuple[Any, ...]) -> None:
    _convert_each_block(team, blocks, arguments)


@compiled
def adam_step(team: Team, blocks: int, arguments: tuple[Any, ...]) -> None:
    _step_each_block(team, blocks, arguments)


@compiled
def accumulate(team: Team, blocks: int, arguments: tuple[Any, ...]) -> None:
    _accumulate_each_block(team, blocks, arguments)
