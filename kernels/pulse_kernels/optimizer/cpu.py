"""The CPU backend of the optimizer's kernels: launches the Numba kernels."""

import numpy as np
import torch
from torch import Tensor

from pulse_kernels.jit import Array
from pulse_kernels.openmp import team
from pulse_kernels.optimizer import cpu_numba
from pulse_kernels.types import AdamStep


def adam_step(
    weights: Tensor, low_bits: Tensor, ratios: Tensor, roots: Tensor, gradient: Tensor, rule: AdamStep, key: int
) -> None:
    arrays = _bits(weights), low_bits.numpy(), ratios.numpy(), roots.numpy(), _bits(gradient)
    constants = tuple(map(np.float32, (*rule, 1 - rule.beta1, 1 - rule.beta2)))
    cpu_numba.adam_step(team(len(weights)), _blocks(weights), (*arrays, constants, key))


def accumulate(total: Tensor, part: Tensor, key: int, decay: float) -> None:
    cpu_numba.accumulate(team(len(total)), _blocks(total), (_bits(total), _bits(part), key, np.float32(decay)))


def convert(master: Tensor, weights: Tensor, low_bits: Tensor, splits: bool) -> None:
    cpu_numba.convert(team(len(master)), _blocks(master), (_bits(master), _bits(weights), low_bits.numpy(), splits))


def _bits(tensor: Tensor) -> Array:
    return tensor.view({torch.float32: torch.uint32, torch.bfloat16: torch.uint16}[tensor.dtype]).numpy()


def _blocks(tensor: Tensor) -> int:
    return -(-len(tensor) // cpu_numba.BLOCK)
